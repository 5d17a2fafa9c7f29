"""Each stock learner and the tensor sampler, traced on PyTorch's fake CUDA tensors.

That shows a tensor on the wrong device, a wait for the host or a wrong decomposition.
"""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from rollflow import algorithms
from rollflow.backends.torch import inference, ops
from rollflow.backends.torch.compiled import tracing
from rollflow.backends.torch.compiler import GraphStep
from rollflow.backends.torch.fx_graphs import FxGraph
from rollflow.backends.torch.updater import TorchUpdater
from rollflow.backends.torch.weights import call_with
from rollflow.envs import SparseGridEnv, SpeedLimitEnv
from rollflow.envs.torch import TensorCartPole
from rollflow.policies import DQNPolicy, PPOPolicy
from tests.helpers import make_worker
from tests.policies.test_models import Small, observing, pixels

GPU = torch.device("cuda:0")
NEEDS = {
    "CPPOPolicy": {"env": SpeedLimitEnv},
    "LookaheadPolicy": {"env": SparseGridEnv},
    **{name: {"env": "Pendulum-v1"} for name in ("SACPolicy", "TD3Policy", "CQLPolicy")},
}
TRAINERS = [getattr(algorithms, name) for name in algorithms.__all__ if name.endswith("Trainer")]
POLICIES = sorted({trainer.default_policy for trainer in TRAINERS}, key=str)


class KnownConstants(dict):
    """On a GPU, the eager steps before a trace have uploaded them."""

    def get(self, key):
        return torch.zeros(key[1], device=key[0])


def traced_on_a_fake_gpu(function, tensors):
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=GPU) for t in tensors
        ]
    with tracing(torch.device("cpu")):
        return FxGraph(function, fakes)


@pytest.fixture
def graphs(monkeypatch):
    """The graph of each step that a learner would compile."""
    found = []

    def trace(updater, job):
        inputs, hyper = job.inputs(), job.tower.hyper

        def step(*tensors):
            with hyper.reading(dict(zip(hyper, tensors[len(inputs) :], strict=True)), tracing=True):
                return GraphStep.__new__(GraphStep)._traced(job, *tensors[: len(inputs)])

        if not any(owner is updater for owner, _ in found):
            job.function(job.updated, [*job.tower.weights.values()], job.minibatch())
            inputs = job.inputs()
            found.append((updater, traced_on_a_fake_gpu(step, [*inputs, *hyper.values()])))

    monkeypatch.setattr(TorchUpdater, "_compiled_step", trace)
    monkeypatch.setattr(ops, "_constants", KnownConstants())
    return found


@pytest.mark.parametrize(
    "config",
    [
        *[{"policy": policy, **NEEDS.get(policy.__name__, {})} for policy in POLICIES],
        {"policy": algorithms.LookaheadTrainer.default_policy},
        {"env": "Pendulum-v1", "opt_type": "rmsprop", "vf_lr": 1e-3, "vf_clip_param": 1},
        {"env": observing(pixels(8, 8, 3))},
        {"model": {"custom_model": Small}},
        {"model": {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}},
        {"model": {"use_gru": True}},
        {"model": {"use_attention": True}},
        {"policy": DQNPolicy, "num_atoms": 5, "noisy": True},
    ],
    ids=lambda config: "-".join(getattr(x, "__name__", str(x))[:20] for x in config.values()),
)
def test_each_learner_traces_with_every_tensor_on_the_gpu(config, graphs):
    worker = make_worker(length=3, compile=True, **config)
    worker.learn_on_batch(worker.sample())
    objectives = len(worker.get_policy()._objectives)
    assert [graph.devices() for _, graph in graphs] == [{GPU}] * objectives


@pytest.mark.parametrize(
    "curiosity",
    [
        *({"type": kind} for kind in ("icm", "micm", "disagreement")),
        {"type": "ndigo", "prediction_steps": 2, "belief_steps": 2},
        {"type": "rnd", "dual": True},
    ],
    ids=lambda curiosity: curiosity["type"],
)
def test_each_curiosity_model_traces_with_every_tensor_on_the_gpu(curiosity, graphs):
    config = {"curiosity": curiosity, "train_batch_size": 32, "num_sgd_iter": 1, "compile": True}
    with algorithms.PPOTrainer(config, "CartPole-v1") as trainer:
        trainer.train()
    assert [graph.devices() for _, graph in graphs] == [{GPU}, {GPU}]


@pytest.mark.parametrize("policy", [PPOPolicy, DQNPolicy])
def test_a_pure_environments_step_traces_with_every_tensor_on_the_gpu(policy, monkeypatch):
    worker, found = make_worker(TensorCartPole, policy, observation_filter="MeanStdFilter"), []
    model = worker.get_policy().model
    weights = dict(model.named_parameters())

    def trace(calls, key, function, inputs, *options):
        def step(*tensors):
            own = dict(zip(weights, tensors[len(inputs) :], strict=True))
            return call_with(model, own, lambda: function(*tensors[: len(inputs)]))[0]

        found.append(traced_on_a_fake_gpu(step, [*inputs, *weights.values()]))

    monkeypatch.setattr(inference.CompiledCalls, "get", trace)
    worker.sample()
    assert [graph.devices() for graph in found] == [{GPU}]


def test_a_tensor_that_is_left_on_the_cpu_shows(graphs):
    class Careless(PPOPolicy):
        def stats(self, batch):
            return {"shifted": batch["advantages"] + torch.ones(batch.count)}

    worker = make_worker(policy=Careless, compile=True)
    with pytest.raises(RuntimeError, match="(?i)cuda:0.*cpu|cpu.*cuda:0"):
        worker.learn_on_batch(worker.sample())
