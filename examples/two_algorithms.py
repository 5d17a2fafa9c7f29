"""PPO and DQN train different agents of one environment, in one plan made of their dataflows."""

import gymnasium

from rollflow import PolicySpec, build_trainer
from rollflow.algorithms import dqn, ppo
from rollflow.envs import MultiAgentEnv
from rollflow.execution import Concurrently, StandardMetricsReporting
from rollflow.policies import DQNPolicy, PPOPolicy


class TwoPoles(MultiAgentEnv):
    """Each agent balances a pole of its own, and leaves when that falls."""

    possible_agents = ("ppo", "dqn")

    def __init__(self):
        self.poles = {agent: gymnasium.make("CartPole-v1") for agent in self.possible_agents}
        self.observation_space = self.poles["ppo"].observation_space
        self.action_space = self.poles["ppo"].action_space

    def reset(self, *, seed=None, options=None):
        return {agent: pole.reset(seed=seed)[0] for agent, pole in self.poles.items()}, {}

    def step(self, actions):
        steps = {agent: self.poles[agent].step(action) for agent, action in actions.items()}
        obs, rewards, fell, timed_out = ({a: s[i] for a, s in steps.items()} for i in range(4))
        timed_out["__all__"] = all(fell[agent] or timed_out[agent] for agent in steps)
        return obs, rewards, fell, timed_out, {}


def execution_plan(workers, config):
    on_policy = ppo.dataflow(workers, config, ["ppo"])
    for_dqn = {**config, "train_batch_size": 64, "updates_per_replay": 48, "learning_starts": 500}
    off_policy = dqn.dataflow(workers, for_dqn, ["dqn"])
    both = Concurrently(
        [on_policy.scope("ppo"), off_policy.scope("dqn")], round_robin_weights=[1, 2]
    )
    return StandardMetricsReporting(both, workers, config)


Both = build_trainer("Both", default_policy=PPOPolicy, execution_plan=execution_plan)

if __name__ == "__main__":
    config = {
        "env": TwoPoles,
        "seed": 0,
        "train_batch_size": 512,
        "rollout_fragment_length": 32,
        "timesteps_per_iteration": 2048,
        "metrics_num_episodes_for_smoothing": 20,
        "multiagent": {
            "policies": {"ppo": PolicySpec(PPOPolicy), "dqn": PolicySpec(DQNPolicy)},
            "policy_mapping_fn": lambda agent_id: agent_id,
        },
    }
    with Both(config) as trainer:
        for _ in range(7):
            print(returns := trainer.train()["policy_reward_mean"])
    print(f"Mean return: {min(returns.values()):.0f} for the worse of the two")
