import numpy as np
import pytest
import torch

from examples.centralized_critic import KEYS, CentralCriticModel, CentralCriticTrainer, TwoLocks

MODES = ["truncate_episodes", "complete_episodes"]


class TimeLimited(TwoLocks):
    def step(self, actions):
        obs, rewards, over, _, infos = super().step(actions)
        return obs, rewards, {}, over, infos


def trainer_for(env, **config):
    model = {"custom_model": CentralCriticModel}
    sizes = {"train_batch_size": 30, "num_envs_per_worker": 2, "num_sgd_iter": 1}
    return CentralCriticTrainer({"env": env, "seed": 0, "model": model, **sizes, **config})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env", [TwoLocks, TimeLimited])
def test_a_cut_trajectory_bootstraps_from_both_agents_last_observations(env, mode):
    with trainer_for(env, batch_mode=mode, gamma=0.5) as trainer:
        model = trainer.get_policy().model
        segments = trainer.workers.local_worker().sample()["default_policy"].split_by_segment()
    for own, partner in zip(segments[::2], segments[1::2], strict=True):
        seen = torch.tensor(np.hstack([own["new_obs"][-1], partner["new_obs"][-1]]))
        with torch.no_grad():
            values = model.critic(torch.hstack([seen.expand(KEYS, -1), torch.eye(KEYS)]))[:, 0]
            value = float(model.actor(seen[KEYS:]).softmax(0) @ values)
        wanted = own["rewards"][-1] + 0.5 * value * (not own["terminateds"][-1])
        assert own["value_targets"][-1] == pytest.approx(wanted, abs=1e-6)


def test_sampled_values_are_the_learners_with_a_filter():
    with trainer_for(TwoLocks, observation_filter="MeanStdFilter", compile=False) as trainer:
        trainer.train()
        rows = trainer.workers.local_worker().sample()["default_policy"]
        rows["value_targets"] = rows["vf_preds"]
        statistics = trainer.get_policy().learn_on_batch(rows)["learner_stats"]
    assert statistics["vf_loss"] < 1e-12
