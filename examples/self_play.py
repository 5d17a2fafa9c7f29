"""Self-play: one policy learns tic-tac-toe against frozen copies of its past selves."""

import random

import pettingzoo

from rollflow import PolicySpec
from rollflow.algorithms import PPOTrainer
from rollflow.policies import RandomPolicy
from rollflow.workers import RolloutWorker

RECENT = ["past_0", "past_1"]
# The untrained policy stays in the pool, or the learner forgets how to answer odd moves.
PAST = ["first", *RECENT]


def tic_tac_toe(env_config):
    # Its wrappers look for illegal moves, which the action mask rules out.
    return pettingzoo.make("aec", "classic/tictactoe-v3", screen_height=10).unwrapped


def against(opponents):
    """A mapping in which the learner moves first in half of the games."""

    def mapping(agent_id, episode):
        seat = episode.user_data.setdefault("learner", random.choice(["player_1", "player_2"]))
        return "learner" if agent_id == seat else random.choice(opponents)

    return mapping


def train(seed, iterations):
    config = {
        "env": tic_tac_toe,
        "seed": seed,
        "num_envs_per_worker": 64,
        "train_batch_size": 1024,
        "lr": 3e-3,
        "entropy_coeff": 0.05,
        "gamma": 0.9,
        "num_sgd_iter": 6,
        "num_threads": 1,
        "model": {"fcnet_hiddens": [128, 128], "fcnet_activation": "relu"},
        "multiagent": {
            "policies": ["learner", *PAST],
            "policy_mapping_fn": against(PAST),
            "policies_to_train": ["learner"],
        },
    }
    with PPOTrainer(config) as trainer:
        for iteration in range(iterations):
            trainer.train()
            if iteration % 4 == 3:  # The older recent one makes way for the learner as it is now.
                oldest = RECENT[iteration // 4 % len(RECENT)]
                trainer.set_weights({oldest: trainer.get_policy("learner").get_weights()})
        return trainer.get_policy("learner")


def returns_against_random(learner, seed, moves=2000):
    """The learner's return in each game: 1 for a win, 0 for a draw and -1 for a loss."""
    worker = RolloutWorker(
        env_creator=tic_tac_toe,
        policy_spec={
            "learner": PolicySpec(type(learner), config={"model": learner.config["model"]}),
            "random": PolicySpec(RandomPolicy),
        },
        policy_mapping_fn=against(["random"]),
        rollout_fragment_length=moves // 8,
        num_envs=8,
        seed=seed,
        explore=False,
    )
    worker.set_weights({"learner": learner.get_weights()})
    worker.sample()
    games = worker.take_episodes().latest
    worker.stop()
    return [game.policy_rewards["learner"][0] for game in games]


if __name__ == "__main__":
    returns = returns_against_random(train(seed=0, iterations=14), seed=0)
    print(f"Won {returns.count(1)}, drew {returns.count(0)}, lost {returns.count(-1)}")
    print(f"Mean return: {sum(returns) / len(returns):.2f}")
