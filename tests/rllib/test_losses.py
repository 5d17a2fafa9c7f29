"""From the same weights and batch, the layer's losses are those that RLlib 1.13's policies gave."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from rollflow.rllib.agents.registry import get_trainer_class
from rollflow.rllib.policy.sample_batch import SampleBatch

from rollflow.rllib.policies.off_policy import _squashed, _stretched

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/rllib-1.13-losses.json").read_text())
OUR_NAMES = {
    "_logits._model.0": "policy.head",
    "_value_branch._model.0": "value.head",
    "_value_branch_separate.0._model.0": "value.hidden.0",
    "advantage_module.dueling_A_0._model.0": "policy.stream.0",
    "advantage_module.A._model.0": "policy.head",
    "value_module.dueling_V_0._model.0": "value.stream.0",
    "value_module.V._model.0": "value.head",
}


def renamed(theirs, ours):
    trunk = "shared" if "shared.hidden.0.bias" in ours else "policy"
    weights = {}
    # DQN's own value head comes after the trunk's unused one.
    for name, weight in sorted(theirs.items(), key=lambda pair: "value_module" in pair[0]):
        for old, new in {**OUR_NAMES, "_hidden_layers.0._model.0": f"{trunk}.hidden.0"}.items():
            name = name.replace(old, new)
        weights[name] = np.float32(weight)
    return {name: weights[name] for name in ours}


@pytest.mark.parametrize("framework", ["torch", "tf"])
@pytest.mark.parametrize("name", RECORDED)
def test_a_loss_equals_rllibs(name, framework):
    case = RECORDED[name]
    trainer = get_trainer_class(case["algorithm"])
    actions = Box(-1, 1, (2,)) if "Box" in name else Discrete(3)
    policy = trainer.policies[framework == "tf"](Box(-9, 9, (3,)), actions, case["config"])
    policy.set_weights(renamed(case["weights"], policy.get_weights()))
    batch = SampleBatch({key: np.array(column) for key, column in case["batch"].items()})
    loss = policy.compute_gradients(batch)[1]["learner_stats"]["total_loss"]
    assert loss == pytest.approx(case["loss"], rel=1e-5)


def test_r2d2s_rescaling_is_undone_in_single_precision():
    values = np.float32([-3000, -2.5, -1e-2, 0, 0.3, 17, 3000])
    assert _squashed(np.float32([3]), 1e-3) == pytest.approx(1.003)
    np.testing.assert_allclose(_stretched(_squashed(values, 1e-3), 1e-3), values, 1e-5, 1e-6)
