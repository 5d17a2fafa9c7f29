"""Writes `tests/fixtures/rllib-1.13-losses.json`: weights, a batch, and RLlib's own loss on them.

make .peers/rllib1/.ready && .peers/rllib1/bin/python tests/rllib/record_losses.py
"""

import json
from pathlib import Path

import numpy as np
import torch
from gym.spaces import Box, Discrete
from ray.rllib.agents.registry import get_trainer_class
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import merge_dicts

ROWS = 16
CASES = {
    "PPO": ("PPO", {"entropy_coeff": 0.01}, False),
    "PPO on a Box": ("PPO", {"model": {"vf_share_layers": True}}, True),
    "A2C": ("A2C", {}, False),
    "PG": ("PG", {"_disable_preprocessor_api": False}, False),
    "IMPALA": ("IMPALA", {"rollout_fragment_length": 4, "num_gpus": 0}, False),
    "IMPALA on a Box": ("IMPALA", {"rollout_fragment_length": 8, "num_gpus": 0}, True),
    "DQN": ("DQN", {"hiddens": [4]}, False),
    "DQN, plain": ("DQN", {"hiddens": [4], "double_q": False, "dueling": False}, False),
}


def batch_for(rng, is_box):
    obs, dones = rng.normal(size=(ROWS + 1, 3)), np.isin(np.arange(ROWS), [1, 7, 12])
    columns = {name: rng.normal(size=ROWS) for name in ("rewards", "advantages", "vf_preds")}
    return dict(
        columns,
        obs=obs[:-1],
        new_obs=obs[1:],
        dones=dones,
        actions=rng.normal(size=(ROWS, 2)) if is_box else rng.integers(3, size=ROWS),
        action_logp=-rng.uniform(0.5, 3, ROWS),
        action_dist_inputs=0.3 * rng.normal(size=(ROWS, 4 if is_box else 3)),
        value_targets=4 * rng.normal(size=ROWS),
        weights=rng.uniform(0.1, 1, ROWS),
    )


def record(algorithm, changes, is_box):
    changes = merge_dicts({"framework": "torch", "model": {"fcnet_hiddens": [5]}}, changes)
    trainer, rng = get_trainer_class(algorithm), np.random.default_rng(0)
    config = merge_dicts(trainer.get_default_config(), changes)
    kind = trainer.get_default_policy_class(None, config)
    policy = kind(Box(-9, 9, (3,)), Box(-1, 1, (2,)) if is_box else Discrete(3), config)
    weights = {}
    for prefix, model in (("", policy.model), ("target.", getattr(policy, "target_model", None))):
        for name, weight in model.named_parameters() if model else ():
            weights[prefix + name] = rng.normal(0, 0.4, weight.shape).round(3)
            weight.data.copy_(torch.tensor(weights[prefix + name]))
    batch = batch_for(rng, is_box)
    batch = {name: x.round(3) if x.dtype == float else x for name, x in batch.items()}
    loss = policy._loss(
        policy, policy.model, policy.dist_class, policy._lazy_tensor_dict(SampleBatch(batch))
    )
    return {
        "algorithm": algorithm,
        "config": changes,
        "weights": {name: weight.tolist() for name, weight in weights.items()},
        "batch": {name: column.tolist() for name, column in batch.items()},
        "loss": loss.item(),
    }


if __name__ == "__main__":
    path = Path(__file__).parents[1] / "fixtures" / "rllib-1.13-losses.json"
    path.write_text(json.dumps({name: record(*case) for name, case in CASES.items()}) + "\n")
