"""CUDA graphs, imitated on the CPU: a replay repeats the captured operators on the same memory."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollflow.backends.torch import compat, fx_graphs, inference, recording, updater
from rollflow.envs.torch import TensorCartPole
from rollflow.learning import compile_schedule
from rollflow.policies import DQNPolicy
from tests.envs.tensor_envs import SteppedCartPole, TensorPendulum
from tests.envs.test_tensor_envs import IMPURE, LSTM, assert_alike, check_runs_eagerly
from tests.helpers import flat, make_worker, relative_error
from tests.policies.test_models import Small, observing, pixels


class Graph(TorchDispatchMode):
    replays = 0
    refuses = False

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if Graph.refuses:
            raise RuntimeError("operation not permitted when stream is capturing")
        if compat.written_arguments(function):
            self.overwritten.append((args[0], args[0].clone()))
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, before in reversed(self.overwritten):  # A capture runs nothing.
            tensor.copy_(before)

    def replay(self):
        Graph.replays += 1
        for function, args, kwargs, result in self.calls:
            again = function(*args, **kwargs)
            for kept, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if kept is not None and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    """From when this is called, fake GPUs take the paths of real ones wherever a graph is made."""

    def begin():
        monkeypatch.setattr(Graph, "replays", 0)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", lambda graph, **options: graph)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        for name in ("Stream", "stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, getattr(torch.cpu, name))
        for module in (fx_graphs, inference, recording):
            monkeypatch.setattr(module, "is_accelerator", lambda device: True)
        monkeypatch.setattr(updater, "suits_c", lambda model: False)
        monkeypatch.setattr(compat, "compile_graph", lambda graph, examples: graph)
        monkeypatch.setitem(compile_schedule.EAGER_STEPS, "torch", 2)

    return begin


def trained(**config):
    worker = make_worker(_fake_gpus=True, **config)
    policy, infos = worker.get_policy(), []
    start = flat(policy.get_weights())
    for number in range(4):
        policy.load_batch_into_buffer(worker.sample(), number % 2)
        infos.append(policy.learn_epochs(2, 16, number % 2))
        policy.hyper["lr"] = 1e-3 / (number + 2)
        if number == 2:
            policy.set_state(policy.get_state())  # The optimizer's tensors are new ones.
    return flat(policy.get_weights()) - start, infos


@pytest.mark.parametrize(
    "config", [{"num_gpus": 1}, {"num_gpus": 2}, {"num_gpus": 1, "policy": DQNPolicy}]
)
def test_replayed_updates_are_the_eager_ones(config, graphs, said):
    expected, known = trained(compile=False, **config)
    graphs()
    change, infos = trained(**config)
    assert Graph.replays > 20
    assert relative_error(change, expected) < 1e-3
    for info, wanted in zip(infos, known, strict=True):
        assert info["learner_stats"] == pytest.approx(wanted["learner_stats"], 1e-3, 1e-5)
        assert info.get("td_error", 0) == pytest.approx(wanted.get("td_error", 0), 1e-3, 1e-5)
    assert not said


@pytest.mark.parametrize(
    "config",
    [
        {"env": TensorCartPole, "observation_filter": "MeanStdFilter"},
        {"env": TensorCartPole, "policy": DQNPolicy, "epsilon_timesteps": 100},
        {"env": TensorPendulum},
        {"env": TensorPendulum, "model": LSTM},
        {"env": SteppedCartPole},
        {"env": observing(pixels(8, 8, 3)), "model": {"fcnet_hiddens": [8]}},
        {"model": {"custom_model": Small}},
    ],
)
def test_replayed_actions_are_the_eager_ones_as_the_weights_change(config, graphs, said):
    def sampled(**more):
        worker, batches = make_worker(num_gpus=1, _fake_gpus=True, **config, **more), []
        policy = worker.get_policy()
        for number in range(3):
            batches.append(worker.sample())
            policy.set_weights({name: 1.5 * w for name, w in policy.get_weights().items()})
            policy.normalizers.merge(policy.normalizers.take_pending())
            worker.set_global_vars({"timestep": 40 * number})
        return batches

    expected = sampled(compile=False)
    graphs()
    for batch, wanted in zip(sampled(), expected, strict=True):
        assert_alike(batch, wanted)
    assert Graph.replays > 70
    assert not said


@pytest.mark.parametrize(("move", "reason"), IMPURE)
def test_a_step_that_is_not_pure_is_not_frozen_in_a_graph(move, reason, graphs, said):
    graphs()
    check_runs_eagerly(move, reason, said, num_gpus=1, _fake_gpus=True)


def test_a_failed_capture_costs_one_notice_and_no_result(graphs, monkeypatch, said):
    expected, _ = trained(compile=False, num_gpus=1)
    graphs()
    monkeypatch.setattr(Graph, "refuses", True)
    assert relative_error(trained(num_gpus=1)[0], expected) < 1e-3
    [notice] = said
    assert "without a CUDA graph" in notice


def test_without_inductor_the_graph_is_replayed_as_it_is(graphs, monkeypatch, said):
    graphs()
    monkeypatch.setattr(compat, "compile_graph", lambda *_: __import__("no_triton"))
    trained(num_gpus=1)
    assert Graph.replays > 20
    [notice] = said
    assert "kernels are not fused" in notice


@pytest.mark.slow
def test_inductor_compiles_a_step_that_only_changes_its_inputs(monkeypatch, said):
    eager = make_worker(TensorCartPole, compile=False)
    monkeypatch.setattr(inference, "is_accelerator", lambda device: True)
    compiled, compile_graph = [], compat.compile_graph
    monkeypatch.setattr(compat, "compile_graph", lambda *x: compiled.append(x) or compile_graph(*x))
    worker = make_worker(TensorCartPole, compile=True)
    for _ in range(2):
        assert_alike(worker.sample(), eager.sample())
    assert len(compiled) == 1
    assert not said
