"""Policies with several objectives, and the operators that step them."""

import ast
import importlib
import inspect

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rollflow import ConfigError, build_trainer
from rollflow.algorithms import TD3Trainer, td3
from rollflow.algorithms.td3 import TD3Policy
from rollflow.dataflow import metrics_context
from rollflow.execution import Every, TrainOneStep
from rollflow.policies import DQNPolicy, GradientPolicy, Objective, PPOPolicy, ops, pure
from rollflow.testing import make_batch
from rollflow.workers import WorkerSet
from tests.helpers import FRAMEWORKS, assert_same, flat, make_worker


class Chasing(GradientPolicy):
    """`a` goes towards 3 times `b`, and `b` towards the mean reward. Both pull on `shared`."""

    default_config = {"b_lr": 0.5, "lr": 0.1, "grad_clip": None, "model": {"fcnet_hiddens": []}}
    hyper_keys = ("b_lr",)

    def add_parts(self, rng):
        self.add_weights({"a.w": np.ones(1), "b.w": np.ones(1), "shared.w": np.zeros(1)})

    def objectives(self):
        return [
            Objective("first", self.first, ["a.", "shared."]),
            Objective("second", self.second, ["b.", "shared."], "b_lr"),
        ]

    @pure
    def first(self, model, dist_class, batch):
        a, b, shared = (self.tensors()[f"{name}.w"][0] for name in ("a", "b", "shared"))
        return (a - 3 * b) ** 2 + (shared - 1) ** 2

    @pure
    def second(self, model, dist_class, batch):
        a, b, shared = (self.tensors()[f"{name}.w"][0] for name in ("a", "b", "shared"))
        return ops.mean((b - batch["rewards"]) ** 2) + a * (shared + 2) ** 2, {"a": a}


def by_torch(order, rewards):
    a, b, shared = (torch.tensor(x, requires_grad=True) for x in (1.0, 1.0, 0.0))
    optimizers = {
        "first": torch.optim.Adam([a, shared], 0.1, eps=1e-5),
        "second": torch.optim.Adam([b, shared], 0.5, eps=1e-5),
    }
    for name in order:
        a.grad = b.grad = shared.grad = None
        if name == "first":
            ((a - 3 * b) ** 2 + (shared - 1) ** 2).backward()
        else:
            (((b - torch.tensor(rewards)) ** 2).mean() + a * (shared + 2) ** 2).backward()
        optimizers[name].step()
    return [x.item() for x in (a, b, shared)]


def own_weights(policy):
    return [policy.get_weights()[f"{name}.w"][0] for name in ("a", "b", "shared")]


def chasing(kind=Chasing, **config):
    return kind(Box(0, 9, (1,)), Discrete(2), {"seed": 0, **config})


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(("compile", "towers"), [(False, 0), (True, 0), (False, 2)])
def test_each_objective_acts_as_an_optimizer_of_its_own_weights(framework, compile, towers):
    config = {"framework": framework, "compile": compile, "num_gpus": towers, "_fake_gpus": True}
    policy, rewards = chasing(**config), [4.0, 5.0, 6.0, 9.0]
    order, batch = (
        np.random.default_rng(0).choice(["first", "second"], 12),
        make_batch(rewards=rewards),
    )
    for step, name in enumerate(order):
        if step == 6:
            state, policy = policy.get_state(), chasing(**config)
            policy.set_state(state)
        statistics = policy.learn_on_batch(batch, objective=name)["learner_stats"]
        assert {key for key in statistics if key.endswith("loss")} == {f"{name}_loss"}
    assert {"first_loss", "second_grad_gnorm"} < policy.learn_on_batch(batch)[
        "learner_stats"
    ].keys()
    expected = by_torch([*order, "first", "second"], rewards)
    assert own_weights(policy) == pytest.approx(expected, abs=1e-4)
    assert policy.learner.compilations == 2 * compile


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_objective_may_have_the_frameworks_optimizer_and_gradients_come_in_halves(framework):
    class WithSGD(Chasing):
        def objectives(self):
            if framework == "torch":
                optimizer = torch.optim.SGD([self.tensors()["b.w"]], 0.5)
            else:
                optimizer = importlib.import_module("keras").optimizers.SGD(0.5)
            return [
                Objective("first", self.first, ["a."]),
                Objective("second", self.second, ["b."], "b_lr", optimizer),
            ]

    policy = chasing(WithSGD, framework=framework, compile=False)
    gradients, _ = policy.compute_gradients(make_batch(rewards=[4.0]))
    assert_same(gradients, {"a.w": np.array([-4.0]), "b.w": np.array([-6.0])})
    policy.hyper["b_lr"] = 0.25
    policy.apply_gradients(gradients)
    assert own_weights(policy) == pytest.approx([1.1, 2.5, 0], abs=1e-5)


def test_a_plan_alternates_counts_a_batch_once_and_reports_both():
    workers = WorkerSet(make_worker(policy=Chasing, compile=False))
    first = TrainOneStep(workers, objective="first")
    second = Every(2, TrainOneStep(workers, objective="second"))
    with metrics_context() as metrics:
        infos = [second(first(make_batch(rewards=[4.0])))[1]["default_policy"] for _ in range(3)]
    assert ["second_loss" in info["learner_stats"] for info in infos] == [False, True, False]
    assert "second_loss" in metrics.info["learner"]["default_policy"]["learner_stats"]
    assert metrics.counters["num_steps_trained"] == 3
    expected = by_torch(["first", "first", "second", "first"], [4.0])
    assert own_weights(workers.local_worker().get_policy()) == pytest.approx(expected, abs=1e-4)


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="no objective 'frist'. Did you mean 'first'"):
        TrainOneStep(WorkerSet(make_worker(policy=Chasing)), objective="frist")
    with pytest.raises(ConfigError, match="PPOPolicy has no objective 'critic'"):
        TrainOneStep(WorkerSet(make_worker(policy=PPOPolicy)), objective="critic")
    with pytest.raises(ConfigError, match="two gradients"):
        chasing().compute_gradients(make_batch())
    for weights, rate, message in [
        (["c."], "lr", "An objective has 'c.', but no weight's name begins with that"),
        (["a."], "a_lr", "'a_lr', is not in hyper_keys"),
        (["policy."], "lr", "does not depend on any of the weights that it trains"),
    ]:
        members = {"objectives": lambda p, w=weights, r=rate: [Objective("only", p.first, w, r)]}
        with pytest.raises(ConfigError, match=message):
            chasing(type("Wrong", (Chasing,), members)).learn_on_batch(make_batch())


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_td3_leaves_its_actor_alone_between_its_steps(framework, compile):
    runs = []

    class Watched(TD3Policy):
        @pure
        def actor_loss(self, *arguments):
            runs.append(1)
            return super().actor_loss(*arguments)

    config = {"framework": framework, "compile": compile, "seed": 0, "policy_delay": 3}
    config |= {"learning_starts": 8, "train_batch_size": 8, "timesteps_per_iteration": 0}
    config["model"] = {"fcnet_hiddens": [8]}
    with TD3Trainer.with_updates(default_policy=Watched)(config, "Pendulum-v1") as trainer:
        policy, moved = trainer.get_policy(), []
        for step in range(1, 7):
            before, _, after = policy.get_weights(), trainer.train(), policy.get_weights()
            parts = "critics.", "policy.", "target."
            moved.append([(flat(before, part) != flat(after, part)).any() for part in parts])
            assert compile or len(runs) == step // 3
        assert moved == [[True, False, False], [True, False, False], [True, True, True]] * 2
        assert policy.learner.compilations == 2 * compile
        batch = trainer.workers.local_worker().sample()
        gradients, _ = policy.compute_gradients(batch, objective="critic")
        assert {name.partition(".")[0] for name in gradients} == {"critics"}


def test_td3_is_under_100_lines_of_public_names():
    source = inspect.getsource(td3)
    assert len([line for line in source.splitlines() if line.strip()]) < 100
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rollflow"):
            module = importlib.import_module(node.module)
            names = [alias.name for alias in node.names if alias.name != "dqn"]
            assert set(names) <= set(module.__all__)


def test_a_trainer_of_ones_own_on_a_replay_policy_has_one_environment():
    mine = build_trainer("Mine", default_policy=DQNPolicy, execution_plan=lambda w, c: iter(()))
    with mine({"env": "CartPole-v1"}) as trainer:
        assert trainer.config["num_envs_per_worker"] == 1
