"""Each kind of model state, under each kind of plan, eager and compiled."""

import numpy as np
import pytest

from rollflow import algorithms, load_policy
from rollflow.policies import (
    A2CPolicy,
    DQNPolicy,
    PPOPolicy,
    SACPolicy,
    a2c_loss,
    dqn_loss,
    ops,
    ppo_loss,
    pure,
    sac_loss,
)

pytestmark = pytest.mark.slow

MODELS = [
    *(
        f"tests.stateful_models:{name}"
        for name in (
            "RunningStatistics",
            "Dropout",
            "Frozen",
            "ExtraState",
            "Buffers",
            "PlainTensors",
            "PythonValues",
        )
    ),
    "tests.stateful_keras_model:Layers",
]


def comparing(base, base_loss):
    """A policy that reports how far the learner's outputs are from those of its sampler."""

    class Comparing(base):
        def postprocess_fragment(self, batch):
            sampled = batch.get("action_dist_inputs")
            batch["sampled"] = self.compute_outputs(batch)[0] if sampled is None else sampled
            return super().postprocess_fragment(batch)

        @pure
        def loss(self, model, dist_class, batch):
            gap = ops.abs(model(batch)[0] - batch["sampled"])
            loss, statistics = base_loss(self, model, dist_class, batch)
            return loss, statistics | {"max_gap": gap}

    return Comparing


# The buffer holds the last fragment alone, since running statistics rightly move between those.
REPLAY = {"rollout_fragment_length": 16, "train_batch_size": 16, "buffer_size": 16}
REPLAY |= {"learning_starts": 16, "n_step": 1, "timesteps_per_iteration": 64}
ON_WORKERS = {"num_workers": 1, "num_envs_per_worker": 2, "rollout_fragment_length": 8}
ON_WORKERS |= {"timesteps_per_iteration": 256}
ALGORITHMS = {
    "PPO": (PPOPolicy, ppo_loss, {"train_batch_size": 64, "sgd_minibatch_size": 16}),
    "DQN": (DQNPolicy, dqn_loss, REPLAY),
    "SAC": (SACPolicy, sac_loss, {**REPLAY, "env": "Pendulum-v1"}),
    "A3C": (A2CPolicy, a2c_loss, ON_WORKERS),
    "EASGD": (A2CPolicy, a2c_loss, {**ON_WORKERS, "num_sgd_iter": 2, "broadcast_interval": 2}),
}


def outputs(policy):
    obs = np.random.default_rng(0).uniform(-1, 1, (5, *policy.observation_space.shape))
    return policy.compute_outputs({"obs": obs.astype(np.float32)})[0]


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.partition(":")[2])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_learner_sampler_and_saved_policy_agree(name, model, compile, tmp_path, ray_cluster):
    base, loss, config = ALGORITHMS[name]
    policy_class = comparing(base, loss)
    trainer_class = getattr(algorithms, f"{name}Trainer").with_updates(default_policy=policy_class)
    config = {"env": "CartPole-v1", "lr": 0, "compile": compile, **config}
    config |= {"framework": "tf2" if "keras" in model else "torch"}
    config |= {"model": {"custom_model": model, "fcnet_hiddens": [4]}}
    with trainer_class(config) as trainer:
        policy = trainer.get_policy()
        first = policy.get_weights()

        def gap():
            return trainer.train()["info"]["learner"]["default_policy"]["learner_stats"]["max_gap"]

        assert gap() < 1e-4
        compilations = trainer.workers.foreach_policy(lambda p, _: p.learner.compilations)
        assert any(compilations) == compile
        before = outputs(policy)
        policy.model.change()
        changed = outputs(policy)
        assert gap() < 1e-4
        if not np.allclose(before, changed) and "keras" not in model:
            for elsewhere in trainer.workers.foreach_policy(lambda p, _: outputs(p)):
                np.testing.assert_allclose(elsewhere, changed, atol=1e-5)

        loaded = load_policy(trainer.save(tmp_path), policy_class=policy_class)
        np.testing.assert_allclose(outputs(loaded), outputs(policy), atol=1e-5)
        for key, weight in loaded.get_weights().items():
            if key.endswith("running_var") and not key.startswith("target."):
                assert (weight != first[key]).all() == key.startswith("norm."), key
