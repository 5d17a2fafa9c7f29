"""What real GPUs must do. Most of it also runs on fake ones, among the slow tests."""

import pytest

from rollflow.learning import compile_schedule
from tests.gpu import cases
from tests.gpu.cases import TENSOR_CARTPOLE, skip_without
from tests.helpers import FRAMEWORKS, make_worker, run_python

REAL, FAKE = pytest.mark.gpu, pytest.mark.slow
TORCH_ONLY = pytest.mark.parametrize("framework", ["torch"])


def gpus_found(framework):
    skip_without(framework)
    if framework == "torch":
        import torch

        return torch.cuda.device_count()
    import tensorflow as tf

    return len(tf.config.list_physical_devices("GPU"))


def on(towers, framework, monkeypatch):
    """On PyTorch, towers share a GPU if there is only one."""
    if (found := gpus_found(framework)) < (1 if framework == "torch" else towers):
        pytest.skip(f"needs {towers} GPU(s) in {framework}")
    if found < towers:
        import torch

        from rollflow.backends.torch import devices, updater

        def for_towers(placement):
            return [torch.device("cuda:0" if placement.gpus else "cpu")] * placement.towers

        monkeypatch.setattr(devices, "for_towers", for_towers)
        monkeypatch.setattr(updater.TorchUpdater, "devices_for", staticmethod(for_towers))
    return {"framework": framework, "num_gpus": towers}


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    skip_without(request.param)
    return request.param


@pytest.fixture(
    params=[pytest.param(1, marks=REAL), pytest.param(2, marks=REAL), pytest.param(0, marks=FAKE)],
    ids=["1 tower", "2 towers", "fake"],
)
def where(request, framework, monkeypatch):
    if request.param:
        return on(request.param, framework, monkeypatch)
    return {"framework": framework, "num_gpus": 2 if framework == "tf2" else 1, "_fake_gpus": True}


@pytest.fixture
def no_notices(said):
    """A fallback would give the right result too, and hide that the fast path is broken."""
    yield
    assert not said


@pytest.mark.parametrize("compile", [False, "auto", True])
def test_gpus_give_the_cpus_update(where, compile, monkeypatch, no_notices):
    for kind in ("native", "cuda_graph", "tf2"):
        monkeypatch.setitem(compile_schedule.EAGER_STEPS, kind, 2)
    assert bool(cases.same_update_as_the_cpu(where, compile=compile)) == bool(compile)


def test_sharded_batches_give_the_cpus_update(where):
    cases.same_update_as_the_cpu(where, shuffle=False, shard_batches=True, compile=False)


@TORCH_ONLY
def test_bfloat16_gives_about_the_cpus_update(where):
    cases.same_update_as_the_cpu(where, 0.05, precision="bfloat16", compile=False)


@TORCH_ONLY
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_users_rnn_gives_the_cpus_update(where, kind):
    import torch

    from tests.stateful_models import with_an_rnn

    model = with_an_rnn(getattr(torch.nn, kind), flattens=True)
    cases.same_update_as_the_cpu(where, 1e-4, model=model, compile=False)


@TORCH_ONLY
@pytest.mark.parametrize("model", [{"fcnet_hiddens": [256, 256]}, {"use_attention": True}])
def test_acting_on_numpy_environments_gives_the_cpus_batches(where, model, no_notices):
    cases.same_batches_as_the_cpu(where, model=model)


@TORCH_ONLY
@pytest.mark.parametrize(
    ("compile", "model"), [(False, {}), ("auto", {}), (True, {}), ("auto", {"use_lstm": True})]
)
def test_acting_on_tensors_gives_the_cpus_batches(where, compile, model, no_notices):
    from tests.envs.tensor_envs import RepeatingCartPole

    cases.same_batches_as_the_cpu(where | {"compile": compile}, env=RepeatingCartPole, model=model)


def test_ppo_learns_and_its_policy_opens_on_the_cpu(where, tmp_path):
    cases.ppo_learns(where, "CartPole-v1", tmp_path)


@TORCH_ONLY
def test_ppo_and_dqn_learn_from_tensors(where, tmp_path, no_notices):
    cases.ppo_learns(where, TENSOR_CARTPOLE, tmp_path / "ppo")
    cases.dqn_learns_from_tensors(where, tmp_path / "dqn")


@REAL
@pytest.mark.parametrize("towers", [1, 2])
def test_with_tensors_the_host_waits_once_a_fragment(towers, monkeypatch):
    monkeypatch.setitem(compile_schedule.EAGER_STEPS, "cuda_graph", 2)
    worker = make_worker(TENSOR_CARTPOLE, **on(towers, "torch", monkeypatch))

    def train():
        worker.get_policy().load_batch_into_buffer(worker.sample())
        worker.get_policy().learn_epochs(3, 16)

    assert [cases.waits_during(train) for _ in range(4)][2:] == [1, 1]


@REAL
def test_after_a_failed_capture_the_function_runs_and_the_generator_draws(monkeypatch, said):
    on(1, "torch", monkeypatch)
    import torch

    from rollflow.backends.torch.cuda_graphs import CudaGraphs

    ones = torch.ones(3, device="cuda:0")
    call = CudaGraphs(lambda x: [x * x.sum().item() + 0 * torch.rand_like(x)], ones.device)
    assert [call(ones)[0].tolist() for _ in range(3)] == [[3, 3, 3]] * 3
    assert len(said) == 1


@REAL
def test_two_trials_share_one_gpu(tmp_path, monkeypatch):
    skip_without("ray")
    on(1, "torch", monkeypatch)
    run_python(f"from tests.gpu import cases; cases.trials_share_a_gpu({str(tmp_path)!r})")


@REAL
def test_ddppo_learns_over_nccl():
    skip_without("ray")
    if gpus_found("torch") < 2:
        pytest.skip("needs 2 GPUs")
    run_python("from tests.gpu import cases; cases.ddppo_learns(2)")


@FAKE
def test_ddppo_learns_on_fake_gpus(request):
    skip_without("ray")
    request.getfixturevalue("ray_cluster")
    cases.ddppo_learns(2, fake=True)
