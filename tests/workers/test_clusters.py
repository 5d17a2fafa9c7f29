"""Each starts a Ray of its own, so each runs in a process of its own."""

import json
import re
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil
import pytest

from tests.helpers import child_environment, run_python

pytestmark = pytest.mark.slow

# Two nodes on this machine, kept on loopback as `start_ray` keeps its own.
CLUSTER = """
    import json, os, pathlib, subprocess, sys
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_USAGE_STATS_REPORT_URL="off://")
    import ray
    from ray.cluster_utils import Cluster
    from rollflow.algorithms import DDPPOTrainer, IMPALATrainer, PPOTrainer
    from rollflow.core.ray_runtime import _daemons_kept_local, node_id

    def add_node(**options):
        with _daemons_kept_local():
            return cluster.add_node(num_cpus=1, include_dashboard=False, **options)

    with _daemons_kept_local():
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
        head = {"num_cpus": 1, "include_dashboard": False, "_system_config": quick}
        cluster = Cluster(initialize_head=True, head_node_args=head, enable_token_auth=True)
    second = add_node()
"""


@pytest.mark.parametrize("name", ["IMPALA", "PPO"])
def test_training_goes_on_when_a_node_is_lost_and_uses_the_next_that_joins(name):
    printed = run_python(
        CLUSTER
        + """
    from tests.workers.test_failures import counting

    ray.init(address=cluster.address, log_to_driver=False)
    print = lambda finding: sys.stdout.write(f"\\nfinding {finding}\\n")
    config = {"num_workers": 2, "recreate_failed_workers": True, "transport": "shared_memory"}
    with counting(globals()[sys.argv[1] + "Trainer"])(config, "CartPole-v1") as trainer:
        def train_until(healthy):
            while trainer.train()["num_healthy_workers"] != healthy:
                pass
            trainer.train()
            before = trainer.get_policy().rows
            for _ in range(3):
                trainer.train()
            print((trainer.get_policy().rows > before).sum())

        train_until(2)
        print(len(set(trainer.workers.foreach_worker(lambda _: node_id()))))
        print(sorted(link._shares_memory for link in trainer.workers._links.values()))
        cluster.remove_node(second, allow_graceful=False)
        train_until(1)
        add_node()
        train_until(2)
        trainer.workers.local_worker().settle()
        counters, rows = trainer.plan.shared_metrics.get().counters, trainer.get_policy().rows.sum()
        threads = trainer.workers.local_worker().learner_threads
        uncounted = sum(steps for thread in threads for steps, _ in thread.outqueue.queue)
        print(counters["num_steps_trained"] + uncounted == rows)
        print(0 <= counters["num_steps_sampled"] - rows < 2 * trainer.config["train_batch_size"])
    ray.shutdown()
    cluster.shutdown()
    """,
        name,
    )
    assert re.findall("^finding (.*)", printed, re.M) == [
        "2",
        "2",
        "[False, True]",
        "1",
        "2",
        "True",
        "True",
    ]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kills", [10, pytest.param(200, marks=pytest.mark.learning)])
@pytest.mark.parametrize(
    ("name", "helper"), [("IMPALA", "Aggregator"), ("Ape-X", "RestartingShard")]
)
def test_on_three_nodes_a_run_outlasts_kills_and_a_lost_node(name, helper, kills, tmp_path):
    source = """
    from tests.workers import chaos

    add_node()
    ray.init(address=cluster.address, log_to_driver=False)
    remove_node = lambda: cluster.remove_node(second, allow_graceful=False)
    seen = chaos.run(sys.argv[1], int(sys.argv[2]), remove_node, add_node)
    pathlib.Path("seen.json").write_text(json.dumps(seen))
    ray.shutdown()
    cluster.shutdown()
    """
    run_python(CLUSTER + source, name, kills, cwd=tmp_path)
    seen = json.loads((tmp_path / "seen.json").read_text())
    quarters = [round(np.median(part)) for part in np.array_split(seen.pop("megabytes"), 4)]
    print(f" {name}: {seen}, the driver's MB by quarter: {quarters}")
    assert seen["killed"] == {"RolloutWorker": 0.6 * kills, helper: 0.4 * kills}
    assert seen["left"] == []
    assert name == "IMPALA" or seen["rows_lost"] > 0
    if kills > 50:  # A driver's memory takes the first minutes to level off.
        assert quarters[3] < 1.1 * quarters[1]


def test_the_command_line_joins_a_cluster_and_leaves_it_running(tmp_path):
    printed = run_python(
        CLUSTER
        + """
    flags = ["--run", "a3c", "--env", "CartPole-v1", "--stop", '{"training_iteration": 1}']
    command = [sys.executable, "-m", "rollflow", "train", *flags, "--address", cluster.address]
    subprocess.run([*command, "--out", "run"], check=True)
    ray.init(address=cluster.address)
    actors = ray._private.state.actors().values()
    print(len({actor["Address"]["NodeID"] for actor in actors}), {a["State"] for a in actors})
    ray.shutdown()
    cluster.shutdown()
    """,
        cwd=tmp_path,
    )
    assert printed.endswith("2 {'DEAD'}\n")


def test_a_worker_that_fits_no_single_node_is_refused():
    printed = run_python(
        CLUSTER
        + """
    import pytest
    from rollflow import ConfigError

    ray.init(address=cluster.address)
    config = {"env": "CartPole-v1", "num_workers": 1, "num_cpus_per_worker": 2}
    for start in (PPOTrainer, PPOTrainer.default_resource_request):
        with pytest.raises(ConfigError) as refusal:
            start(config)
        print(refusal.value)
    ray.shutdown()
    cluster.shutdown()
    """
    )
    assert printed.count("would wait for ever on a Ray with 2 nodes of 1 CPU.") == 2


# Ray's own autoscaler, whose provider starts up to two more nodes of 1 CPU on this machine.
AUTOSCALING = """
    import json, logging, os, pathlib, socket, sys
    version, head_id = sys.argv[1], "f" * 51 + "0" * 5
    os.environ.update(RAY_enable_autoscaler_v2=str(int(version == "2")), RAY_FAKE_CLUSTER="1")
    os.environ.update(RAY_CLOUD_INSTANCE_ID=head_id, RAY_OVERRIDE_NODE_ID_FOR_TESTING=head_id)
    os.environ.update(AUTOSCALER_UPDATE_INTERVAL_S="1", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import psutil, pytest, ray
    from ray.cluster_utils import Cluster
    from rollflow import ConfigError
    from rollflow.algorithms import PPOTrainer
    from rollflow.core.ray_runtime import _daemons_kept_local, node_id
    from rollflow.workers import cluster as room

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    provider = {"head_node_id": head_id, "gcs_address": f"127.0.0.1:{port}"}
    module = "ray.autoscaler._private.fake_multi_node.node_provider"
    provider["module"] = f"{module}.FakeMultiNodeProvider"
    provider["type"] = "external" if version == "2" else "fake_multinode"
    switches = "use_node_id_as_ip disable_node_updaters disable_launch_config_check launch_multiple"
    kind = {"resources": {"CPU": 1, "object_store_memory": 10**8}, "node_config": {}}
    kinds = {"ray.head.default": kind | {"max_workers": 0}, "small": kind | {"max_workers": 2}}
    commands = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
    settings = {f"{name}_commands": [] for name in commands.split()} | {
        "cluster_name": "test", "provider": provider | dict.fromkeys(switches.split(), True),
        "available_node_types": kinds, "head_node_type": "ray.head.default", "max_workers": 2,
        "idle_timeout_minutes": 5, "auth": {}, "file_mounts": {}, "cluster_synced_files": [],
    }
    pathlib.Path("cluster.yaml").write_text(json.dumps(settings))
    head = {"num_cpus": 1, "include_dashboard": False, "gcs_server_port": port}
    head["autoscaling_config"] = os.path.abspath("cluster.yaml")
    with _daemons_kept_local():
        cluster = Cluster(initialize_head=True, head_node_args=head, enable_token_auth=True)
    ray.init(address=cluster.address, log_to_driver=False)
    logging.getLogger("rollflow").addHandler(logging.StreamHandler(sys.stdout))
    try:
        with PPOTrainer({"num_workers": 3}, "CartPole-v1") as trainer:
            nodes = set(trainer.workers.foreach_worker(lambda _: node_id()))
            print(f"Trained on {len(nodes)} nodes: {trainer.train()['num_healthy_workers']}")
        room._AUTOSCALER_PATIENCE_S = 5
        with pytest.raises(ConfigError) as refusal:
            PPOTrainer({"num_workers": 1, "num_cpus_per_worker": 2}, "CartPole-v1")
        print(refusal.value)
    finally:
        started = psutil.Process().children(recursive=True)
        ray.shutdown()
        cluster.shutdown()
        for process in filter(psutil.Process.is_running, started):  # The autoscaler's nodes.
            process.kill()
"""


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_waits_for_an_autoscaler_unless_no_node_could_fit_it(version, tmp_path):
    printed = run_python(AUTOSCALING, version, cwd=tmp_path)
    assert "3 workers with 1 CPU each must wait for the cluster to add nodes" in printed
    assert "Trained on 3 nodes: 3" in printed
    assert "for ever on a Ray with 3 nodes of 1 CPU. Its autoscaler adds no node" in printed


LEFTOVERS = """
    import gc, os, pathlib, sys, threading, time
    import psutil, ray
    from rollflow.algorithms import IMPALATrainer

    config = {"transport": "shared_memory", "recreate_failed_workers": True, "num_workers": 1}
    config |= {"num_gpus": 2, "_fake_gpus": True, "timesteps_per_iteration": 1024}

    def segments():
        files = [str(file.resolve()) for file in pathlib.Path("/proc/self/fd").iterdir()]
        lines = files + pathlib.Path("/proc/self/maps").read_text().splitlines()
        return sum("memfd:rollflow" in line for line in lines)
"""


@pytest.mark.parametrize("times", [1, 10])
def test_starts_and_stops_leave_no_thread_actor_process_or_segment(times):
    printed = run_python(
        LEFTOVERS
        + """
    pids = []
    for _ in range(int(sys.argv[1])):
        with IMPALATrainer(config, "CartPole-v1") as trainer:
            trainer.train()
            pids += trainer.workers.foreach_worker(lambda _: os.getpid())[1:]
            assert segments() and "rollflow-loader-0" in str(threading.enumerate())
        del trainer
    gc.collect()
    psutil.wait_procs([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], timeout=20)
    ours = [t.name for t in threading.enumerate() if t.name.startswith(("rollflow", "tower"))]
    states = {actor["State"] for actor in ray._private.state.actors().values()}
    print(ours, states, list(filter(psutil.pid_exists, pids)), segments())
    """,
        times,
    )
    assert printed.endswith("[] {'DEAD'} [] 0\n")


# Ray's two agents take a minute to give up on the processes that have gone.
@pytest.mark.parametrize("agents_too", [False, True])
def test_a_killed_driver_leaves_no_process_or_segment(agents_too):
    source = (
        LEFTOVERS
        + """
    trainer = IMPALATrainer(config, "CartPole-v1")
    while trainer.train():
        print(segments(), flush=True)
    """
    )
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=child_environment()) as driver:
        assert int(driver.stdout.readline()) > 0
        family = psutil.Process(driver.pid).children(recursive=True)
        assert any("RolloutWorker" in " ".join(process.cmdline()) for process in family)
        family = [p for p in family if agents_too or "Agent" not in " ".join(p.cmdline())]
        driver.kill()

    def living():
        return [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]

    deadline = time.monotonic() + 90
    while living() and time.monotonic() < deadline:
        time.sleep(0.2)
    # A segment has no name, so it lasts only as long as a process that has it open.
    assert living() == []
