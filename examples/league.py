"""A league: one policy learns tic-tac-toe against a growing number of its past selves."""

import pettingzoo

from rollflow import PolicySpec
from rollflow.algorithms import PPOTrainer, ppo
from rollflow.execution import (
    ChooseOpponents,
    SnapshotOnWinRate,
    StandardMetricsReporting,
    WinRates,
)
from rollflow.policies import RandomPolicy
from rollflow.workers import AgainstOpponents, RolloutWorker


def tic_tac_toe(env_config):
    # Its wrappers look for illegal moves, which the action mask rules out.
    return pettingzoo.make("aec", "classic/tictactoe-v3", screen_height=10).unwrapped


def execution_plan(workers, config):
    table = WinRates(workers)
    return (
        StandardMetricsReporting(ppo.dataflow(workers, config), workers, config)
        .for_each(table)
        .for_each(SnapshotOnWinRate(table, "learner", win_rate=0.55, games=400))
        .for_each(ChooseOpponents(table, "learner"))
    )


LeagueTrainer = PPOTrainer.with_updates("League", execution_plan=execution_plan)
CONFIG = {
    "env": tic_tac_toe,
    "multiagent": {"policies": ["learner"]},
    "num_envs_per_worker": 32,
    "train_batch_size": 1024,
    "lr": 3e-3,
    "entropy_coeff": 0.05,
    "gamma": 0.9,
    "num_sgd_iter": 6,
    "model": {"fcnet_hiddens": [128, 128], "fcnet_activation": "relu"},
}


def returns_against(policy, opponent=None, seed=0, moves=2000):
    """The return in each game against `opponent`, or a random player: 1, 0 for a draw, or -1.

    The policy takes its most likely moves. The opponent draws its own, so that games differ.
    """
    settings = {"model": policy.config["model"]}
    rival = PolicySpec(type(opponent), config=settings) if opponent else PolicySpec(RandomPolicy)
    worker = RolloutWorker(
        env_creator=tic_tac_toe,
        policy_spec={
            "own": PolicySpec(type(policy), config=settings | {"explore": False}),
            "rival": rival,
        },
        policy_mapping_fn=AgainstOpponents("own", ["rival"], [["player_1"], ["player_2"]], seed),
        rollout_fragment_length=moves // 8,
        num_envs=8,
        seed=seed,
    )
    worker.set_weights(
        {"own": policy.get_weights(), "rival": opponent.get_weights() if opponent else {}}
    )
    worker.sample()
    games = worker.take_episodes().latest
    worker.stop()
    return [game.policy_rewards["own"][0] for game in games]


if __name__ == "__main__":
    with LeagueTrainer(CONFIG | {"seed": 0}) as trainer:
        for _ in range(14):
            league = trainer.train()["league"]
        for name, rating in league["ratings"].items():
            print(f"{name}: {rating:.0f}")
        returns = returns_against(trainer.get_policy("learner"))
    print(f"Won {returns.count(1)}, drew {returns.count(0)}, lost {returns.count(-1)}")
    print(f"Mean return: {sum(returns) / len(returns):.2f}")
