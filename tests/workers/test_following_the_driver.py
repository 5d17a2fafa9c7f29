"""Workers act on what the driver's policies hold, and a policy that is not trained stands still."""

import numpy as np
import pytest

from rollflow.algorithms import PPOTrainer
from tests.helpers import assert_same
from tests.many_agents import Relay

LEAGUE = {
    "env": lambda _: Relay(),
    "seed": 0,
    "train_batch_size": 64,
    "sgd_minibatch_size": 16,
    "num_sgd_iter": 1,
    "observation_filter": "MeanStdFilter",
    "normalize_rewards": True,
    "model": {"fcnet_hiddens": [4]},
    "multiagent": {
        "policies": ["a", "b"],
        "policies_to_train": ["a"],
        "policy_mapping_fn": lambda agent_id: agent_id,
    },
}


def everywhere(trainer, name):
    return trainer.workers.foreach_worker(lambda worker: worker.get_policy(name).get_weights())


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_opponent_keeps_the_weights_and_the_filter_that_it_is_given(num_workers, ray_cluster):
    with PPOTrainer({**LEAGUE, "num_workers": num_workers}) as trainer:
        for give in (lambda w: trainer.set_weights({"b": w}), trainer.get_policy("b").set_weights):
            trainer.train()
            give(snapshot := trainer.get_policy("a").get_weights())
            trainer.train()
            assert_same(everywhere(trainer, "b"), [snapshot] * (num_workers + 1))
            rows = "normalizer.obs.rows"
            assert trainer.get_policy("a").get_weights()[rows] > snapshot[rows]


def test_the_next_batch_is_sampled_with_weights_and_scalars_set_on_the_driver(ray_cluster):
    config = {"env": "CartPole-v1", "num_workers": 1, "train_batch_size": 256, "num_sgd_iter": 1}
    with PPOTrainer(config) as trainer:
        trainer.train()
        policy = trainer.get_policy()
        weights = policy.get_weights()
        weights["policy.head.bias"] = np.array([3, -3], np.float32)
        policy.set_weights(weights)
        policy.hyper["lr"] = 0
        assert (
            abs(trainer.train()["info"]["learner"]["default_policy"]["learner_stats"]["kl"]) < 1e-5
        )
        assert trainer.workers.foreach_policy(lambda p, _: p.hyper.value("lr")) == [0, 0]
        policy.config["gamma"] = 0.5
        trainer.train()
        assert trainer.workers.foreach_policy(lambda p, _: p.config["gamma"]) == [0.5, 0.5]
