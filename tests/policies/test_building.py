import functools

import numpy as np
import pytest
import torch

from rollflow import ConfigError
from rollflow.algorithms import PPOTrainer
from rollflow.envs import CountingEnv
from rollflow.policies import (
    Distribution,
    PPOPolicy,
    add_advantages,
    build_policy_class,
    ppo_loss,
    pure,
    register_distribution,
)
from rollflow.policies.methods.dqn import DQNPolicy
from tests.helpers import assert_same, make_worker
from tests.policies.test_models import Small


def reinforce(policy, model, dist_class, train_batch):
    logits, _ = model(train_batch)
    policy.last_logp = dist_class(logits, model).logp(train_batch["actions"])
    return -torch.mean(policy.last_logp * train_batch["returns"])


def add_returns(policy, batch, other_agent_batches, episode):
    batch["returns"] = np.cumsum(batch["rewards"][::-1])[::-1] * policy.scale
    episode.custom_metrics["first_return"] = batch["returns"][0]
    return batch


class Scaled:
    def __init__(self, config):
        self.scale = config["scale"]


def test_every_part_of_build_policy_class():
    events = []
    Mine = build_policy_class(
        "Mine",
        "torch",
        loss_fn=reinforce,
        postprocess_fn=add_returns,
        stats_fn=lambda policy, batch: {"logp": policy.last_logp.mean().item()},
        optimizer_fn=lambda policy, config: torch.optim.SGD(
            policy.model.parameters(), config["lr"]
        ),
        make_model=lambda policy, obs, actions, config: Small(obs, actions, 2, config["model"], 5),
        extra_action_out_fn=lambda policy, inputs, state, model, dist: {"hidden": model.hidden},
        before_init=lambda policy, obs, actions, config: Scaled.__init__(policy, config),
        after_init=lambda policy, *_: events.append(type(policy.model)),
        mixins=[Scaled],
        get_default_config=lambda: {"scale": 10},
    )
    worker = make_worker(CountingEnv, Mine, length=3, num_envs=1)
    batch = worker.sample()
    assert (batch["returns"].tolist(), batch["hidden"].shape) == ([60, 50, 30], (3, 5))
    assert worker.take_episodes().latest[0].custom_metrics == {"first_return": 60}
    statistics = worker.learn_on_batch(batch)["default_policy"]["learner_stats"]
    assert statistics["logp"] == pytest.approx(batch["action_logp"].mean())
    assert worker.get_policy().get_state()["learner"]["optimizer"]["kind"] == "torch.optim.SGD"
    assert (events, Mine.__module__, issubclass(Mine, Scaled)) == ([Small], __name__, True)


def test_with_updates_adds_a_scheduled_scalar_and_custom_metrics():
    def weighted(policy, *arguments, factor):
        loss, _ = ppo_loss(policy, *arguments)
        extra = factor * policy.hyper["weight"]
        return loss, {"custom_metrics": {"extra": extra}}

    Mine = PPOPolicy.with_updates(
        loss_fn=pure(functools.partial(weighted, factor=2)),
        get_default_config=lambda: {"weight": 1.0, "lr": 0.25},
        hyper_keys=["weight"],
    )
    config = {"weight_schedule": [[0, 1], [256, 3]], "train_batch_size": 256, "num_sgd_iter": 1}
    with PPOTrainer.with_updates(default_policy=Mine)(config, "CartPole-v1") as trainer:
        infos = [trainer.train()["info"]["learner"]["default_policy"] for _ in range(2)]
    assert [info["custom_metrics"] for info in infos] == [{"extra": 2}, {"extra": 6}]
    assert infos[0]["learner_stats"]["cur_lr"] == 0.25


class Shadowed(PPOPolicy.with_updates(postprocess_fn=add_returns)):
    def postprocess_fragment(self, batch):
        return batch


class Beta(Distribution):
    def __init__(self, inputs, model):
        super().__init__(inputs, model)
        self.beta = torch.distributions.Beta(
            *(1 + torch.nn.functional.softplus(inputs)).chunk(2, 1)
        )

    @staticmethod
    def required_model_output_shape(action_space, model_config):
        return 2 * action_space.shape[0]

    def sample(self):
        return self.beta.sample()

    def deterministic_sample(self):
        return self.beta.mean

    def logp(self, actions):
        return self.beta.log_prob(actions).sum(1)

    def entropy(self):
        return self.beta.entropy().sum(1)

    def kl(self, other):
        return torch.distributions.kl_divergence(self.beta, other.beta).sum(1)


def test_a_distribution_in_plain_pytorch():
    register_distribution("beta", Beta)
    worker = make_worker("Pendulum-v1", model={"custom_action_dist": "beta"})
    batch, policy = worker.sample(), worker.get_policy()
    assert 0 < batch["actions"].min() < batch["actions"].max() < 1
    assert "policy.log_std" not in policy.get_weights()
    assert abs(policy.learn_on_batch(batch)["learner_stats"]["kl"]) < 1e-5
    # The mean of 0.5 is halfway from the middle of Pendulum's range to its end at 2.
    assert policy.compute_single_action(np.zeros(3), explore=False)[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PPOPolicy.with_updates(los_fn=reinforce), "Did you mean 'loss_fn'"),
        (lambda: PPOPolicy.with_updates(loss_fn=lambda policy, batch: 0), r"\(policy, model, dist"),
        (lambda: build_policy_class("X", "jax", loss_fn=reinforce), "'framework' cannot be 'jax'"),
        (
            lambda: make_worker(policy=PPOPolicy.with_updates(hyper_keys=["beta"])),
            "needs a default",
        ),
        (lambda: make_worker(policy=Shadowed), "postprocess_fragment would never run"),
        (lambda: make_worker(model={"custom_action_dist": Distribution}), "must define"),
    ],
)
def test_a_part_that_cannot_work_is_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_ppos_plan_takes_a_policy_that_knows_nothing_of_ppo():
    def loss(policy, model, dist_class, batch):
        return -(
            dist_class(model(batch)[0], model).logp(batch["actions"]) * batch["advantages"]
        ).mean()

    Plain = build_policy_class("Plain", "torch", loss_fn=loss, postprocess_fn=add_advantages)
    config = {"num_sgd_iter": 1, "train_batch_size": 64}
    with PPOTrainer.with_updates(default_policy=Plain)(config, "CartPole-v1") as trainer:
        assert trainer.train()["info"]["num_steps_trained"] == 64


def test_add_advantages_runs_on_whole_fragments_even_over_a_base_that_does_not():
    Mine = PPOPolicy.with_updates(postprocess_fn=add_returns).with_updates(
        postprocess_fn=add_advantages
    )
    worker = make_worker(policy=Mine)
    assert_same(dict(worker.sample()), dict(make_worker().sample()))
    assert worker._sampler.collector.observer is None


def test_a_subclass_may_use_common_names_but_not_replace_its_model():
    class Mine(DQNPolicy):
        def after_init(self):
            self.target, self.objective, self.runner = self.copy_of_model(), "return", None

    class Replacing(DQNPolicy):
        def after_init(self):
            self.model = self.copy_of_model()

    worker = make_worker(policy=Mine)
    assert worker.get_policy().learn_on_batch(worker.sample())["learner_stats"]["total_loss"] > 0
    with pytest.raises(ConfigError, match="make_model"):
        make_worker(policy=Replacing)
