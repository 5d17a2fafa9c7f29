import ipaddress
import json
from pathlib import Path

from tests.helpers import run_python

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


def test_a_run_with_workers_stays_on_loopback_and_keeps_the_users_home(tmp_path, monkeypatch):
    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    (home := tmp_path / "home").mkdir()
    printed = run_python(
        """
        import json, os, psutil
        from rollflow.algorithms import PPOTrainer

        before = dict(os.environ)
        with PPOTrainer({"env": "CartPole-v1", "num_workers": 2}) as trainer:
            trainer.train()
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            sockets = [s for p in processes if p.status() != "zombie" for s in p.net_connections()]
            print(json.dumps({
                "listening": [s.laddr.ip for s in sockets if s.status == "LISTEN"],
                "connected": [s.raddr.ip for s in sockets if s.raddr],
                "homes": trainer.workers.foreach_worker(lambda _: os.environ["HOME"]),
                "changed": [name for name in before if os.environ.get(name) != before[name]],
            }))
        """,
        PYTHONPATH=tmp_path,
        SOCKET_LOG=str(tmp_path / "sockets"),
        HOME=str(home),
    )
    seen = json.loads(printed.splitlines()[-1])
    for hosts in (seen["listening"], seen["connected"], (tmp_path / "sockets").read_text().split()):
        assert hosts
        assert [host for host in hosts if not is_loopback(host)] == []
    assert list(map(Path, seen["homes"])) == [home] * 3
    assert seen["changed"] == []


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
