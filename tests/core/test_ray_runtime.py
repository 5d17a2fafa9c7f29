import ipaddress
import json
import ntpath
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rollflow.core.ray_runtime import _daemons_kept_local
from tests.helpers import child_environment, run_python

# Loaded into every Python process of the run. It also refuses, so a fault reaches no other host.
WATCHER = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host is not None:
        with open(os.environ["SOCKET_LOG"], "a") as log:
            print(host or "0.0.0.0", file=log)
        if host not in ("localhost", "127.0.0.1", "::1"):
            raise OSError("not a loopback address")

sys.addaudithook(watch)
"""


def is_loopback(host):
    if host == "localhost":
        return True
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


WATCHED = """
    import json, os, psutil
    from rollflow import Callbacks
    from rollflow.algorithms import PPOTrainer

    before, driver = dict(os.environ), os.getpid()

    class Looking(Callbacks):
        def on_train_result(self, *, trainer, result):
            processes = [psutil.Process(driver), *psutil.Process(driver).children(recursive=True)]
            sockets = [s for p in processes if p.status() != "zombie" for s in p.net_connections()]
            result["seen"] = json.dumps({
                "listening": [s.laddr.ip for s in sockets if s.status == "LISTEN"],
                "connected": [s.raddr.ip for s in sockets if s.raddr],
                "homes": trainer.workers.foreach_worker(lambda _: os.environ["HOME"]),
            })

    config = {"env": "CartPole-v1", "num_workers": 2, "callbacks": Looking}
"""
ALONE = """
    with PPOTrainer(config) as trainer:
        result = trainer.train()
"""
UNDER_TUNE = """
    from ray import tune

    config |= {"num_cpus_per_worker": 0.5}
    [trial] = tune.run(PPOTrainer, config=config, stop={"training_iteration": 1}).trials
    result = trial.last_result
"""
WITH_MANY_AGENTS = """
    from tests.many_agents import Relay, by_name

    config["env"] = lambda _: Relay()
    config["multiagent"] = {"policies": ["a", "b"], "policy_mapping_fn": by_name}
"""


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(ALONE, id="alone"),
        pytest.param(UNDER_TUNE, id="tune.run", marks=pytest.mark.slow),
        pytest.param(WITH_MANY_AGENTS + UNDER_TUNE, id="many agents", marks=pytest.mark.slow),
    ],
)
def test_a_run_with_workers_stays_on_loopback_and_keeps_the_users_home(run, tmp_path, monkeypatch):
    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    (home := tmp_path / "home").mkdir()
    report = """
    changed = [name for name in before if os.environ.get(name) != before[name]]
    print("\\nseen", json.dumps(json.loads(result["seen"]) | {"changed": changed}))
    """
    printed = run_python(
        WATCHED + run + report,
        PYTHONPATH=tmp_path,
        SOCKET_LOG=str(tmp_path / "sockets"),
        HOME=str(home),
    )
    seen = json.loads(printed.rpartition("\nseen ")[2].splitlines()[0])
    for hosts in (seen["listening"], seen["connected"], (tmp_path / "sockets").read_text().split()):
        assert hosts
        assert [host for host in hosts if not is_loopback(host)] == []
    assert list(map(Path, seen["homes"])) == [home] * 3
    assert seen["changed"] == []


def test_the_daemons_find_the_file_that_stops_metadata_queries_on_windows_too():
    with _daemons_kept_local():
        for paths in (os.path, ntpath):
            assert Path(paths.expanduser("~"), "ray_bootstrap_config.yaml").is_file()


@pytest.mark.slow
def test_under_uv_run_workers_use_this_python_and_no_folder_is_copied(tmp_path):
    source = """if True:
        import os, ray, rollflow, sys
        rollflow.start_ray()
        print([*ray.get_runtime_context().runtime_env.keys() & {"py_executable", "working_dir"}])
        print(ray.get(ray.remote(lambda: sys.executable).remote(), timeout=60) == sys.executable)
    """
    # Ray goes by its ancestors' command lines. This shell has uv's, and runs the file `run`.
    (tmp_path / "run").write_text('"$@"; exit $?')
    (tmp_path / "main.py").write_text(source)
    command = ["uv", "run", sys.executable, "main.py"]
    options = {"executable": "/bin/sh", "cwd": tmp_path, "env": child_environment(), "text": True}
    assert subprocess.check_output(command, **options).split() == ["[]", "True"]


def test_without_workers_nothing_starts(tmp_path):
    printed = run_python(
        """
        import psutil, ray, threading
        from rollflow.algorithms import PPOTrainer

        with PPOTrainer({"env": "CartPole-v1"}) as trainer:
            trainer.train()
            me = psutil.Process()
            print(ray.is_initialized(), me.children(), me.net_connections())
            print(threading.active_count())
        """,
        cwd=tmp_path,
        HOME=str(tmp_path),
        TMPDIR=str(tmp_path),
    )
    assert printed.split() == ["False", "[]", "[]", "1"]
    assert list(tmp_path.iterdir()) == []
