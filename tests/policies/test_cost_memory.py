import numpy as np
import pytest

from rollflow import SampleBatch
from rollflow.envs import DelayedFineEnv
from rollflow.policies import CPPOPolicy
from tests.helpers import FRAMEWORKS, make_worker

MODEL = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3, "fcnet_hiddens": [4]}
MODEL |= {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}


def remembering(length, **config):
    worker = make_worker(
        DelayedFineEnv, CPPOPolicy, length, 1, model=MODEL, compile=False, **config
    )
    head = {"cost_memory.out.head.weight": np.full((1, 4), 9.0)}
    worker.get_policy().set_weights(worker.get_policy().get_weights() | head)
    return worker


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_cost_critic_remembers_across_fragments_and_its_loss_sees_the_same(framework):
    whole, worker = (remembering(n, framework=framework) for n in (40, 4))
    expected, fragments = whole.sample(), []
    for number in range(10):
        if number == 5:
            state, worker = worker.get_state(), remembering(4, framework=framework)
            worker.set_learned_state(state), worker.set_sampling_state(state)
        fragments.append(worker.sample())
    batch = SampleBatch.concat_samples(fragments)
    for name in ("cost_vf_preds", "next_cost_vf_preds"):
        assert batch[name] == pytest.approx(expected[name], abs=1e-5)
    without = worker.get_policy().compute_cost_values(batch["obs"])
    assert abs(batch["cost_vf_preds"] - without).max() > 0.1
    batch["cost_value_targets"] = batch["cost_vf_preds"] + 1
    gradients, info = worker.get_policy().compute_gradients(batch)
    assert info["learner_stats"]["cost_vf_loss"] == pytest.approx(1, abs=1e-4)
    assert gradients["cost_memory.gru.hidden.weight"].any()


def test_a_critic_that_was_saved_without_a_memory_gives_the_same_values_with_one():
    old = make_worker(DelayedFineEnv, CPPOPolicy, 9, 1, model=MODEL, cost_critic_memory=False)
    (new := remembering(9)).get_policy().set_state(old.get_policy().get_state())
    assert new.sample()["cost_vf_preds"] == pytest.approx(old.sample()["cost_vf_preds"])
