import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollflow import ConfigError
from rollflow.execution import ChooseOpponents, SnapshotOnWinRate, WinRates
from rollflow.workers import AgainstOpponents, Episode, EpisodeSummary, WorkerSet
from tests.helpers import make_worker
from tests.leagues import Bidding

MAIN = "default_policy"


@pytest.fixture
def table():
    workers = WorkerSet(make_worker(Bidding, length=5, model={"fcnet_hiddens": [2]}))
    yield WinRates(workers, window=20)
    workers.stop()


def report(table, opponent, outcomes):
    games = [EpisodeSummary(0, 1, by_policy={MAIN: (x, 1), opponent: (-x, 1)}) for x in outcomes]
    for listener in table.workers.episode_listeners:
        listener(games)
    return table({"episodes_total": 0})


def test_win_rates_and_ratings_by_hand(table):
    table.workers.add_policy("old", policy=MAIN, frozen=True)
    league = report(table, "old", [1, 0])["league"]
    assert league["win_rates"] == {MAIN: {"old": 0.75}}
    assert table.win_rate("old", MAIN) == 0.25
    after_a_draw = 1002 + 4 * (0.5 - 1 / (1 + 10 ** (-2 / 400)))
    assert league["ratings"] == {MAIN: pytest.approx(after_a_draw), "old": 1000}
    table.workers.add_policy("newer", policy=MAIN, frozen=True)
    league = report(table, "old", [-1] * 20)["league"]
    assert league["ratings"]["newer"] == pytest.approx(after_a_draw)
    assert league["win_rates"] == {MAIN: {"old": 0}}
    assert math.isnan(table.win_rate(MAIN, "newer"))
    table.workers.remove_policy("old")
    assert report(table, "old", [1])["league"]["win_rates"] == {}


def test_the_table_counts_the_games_that_workers_play(table):
    ChooseOpponents(table, opponents=[SnapshotOnWinRate(table) and f"{MAIN}_v0"])
    table.workers.sample()
    returns = [game.policy_rewards[MAIN][0] for game in table.workers.take_episodes().latest]
    rates = table({"episodes_total": 2})["league"]["win_rates"]
    assert rates == {MAIN: {f"{MAIN}_v0": (sum(returns) / 2 + 1) / 2}}


def test_a_snapshot_needs_enough_wins_since_the_last(table):
    snapshot = SnapshotOnWinRate(table, win_rate=0.6, games=5, keep=2)
    rounds = [[1] * 4, [-1] * 2, [1] * 4, [1] * 4, [1]]
    ids = [
        snapshot(report(table, table.workers.snapshot_ids()[-1], r))
        and table.workers.snapshot_ids()
        for r in rounds
    ]
    assert [[name[-1] for name in each] for each in ids] == [
        ["0"],
        ["0"],
        ["0", "1"],
        ["0", "1"],
        ["1", "2"],
    ]


def test_opponents_that_win_are_drawn_more_often(table):
    for name in ("strong", "weak", "unmet"):
        table.workers.add_policy(name, policy=MAIN, frozen=True)
    choose = ChooseOpponents(table, at_a_time=2)
    report(table, "strong", [-1] * 8)
    result = report(table, "weak", [1] * 8)
    weights = {"strong": 0.9**2, "weak": 0.1**2, "unmet": 0.5**2}
    chances = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    assert choose.probabilities() == pytest.approx(chances)
    drawn, local = Counter(), table.workers.local_worker()
    for _ in range(4000):
        _, newest = local.policy_mapping_fn.opponents
        choose(result)
        assert local.policy_mapping_fn.opponents[0] == newest
        drawn[local.policy_mapping_fn.opponents[1]] += 1
    assert {name: n / 4000 for name, n in drawn.items()} == pytest.approx(chances, abs=0.03)


def test_misuse_is_named(table):
    with pytest.raises(TypeError, match="after WinRates"):
        SnapshotOnWinRate(table)({"episodes_total": 0})
    with pytest.raises(ConfigError, match="two teams"):
        ChooseOpponents(table, teams=["a", "b"])
    with pytest.raises(ConfigError, match="not negative"):
        ChooseOpponents(table, weighting=lambda rate: -1)


@given(st.integers(0, 2**62), st.permutations("abcd"))
def test_the_policy_plays_exactly_one_team_whichever_agent_is_asked_first(episode_id, order):
    mapping = AgainstOpponents("own", ["x", "y"], [["a", "b"], ["c", "d"]])
    episode = Episode(episode_id, 0, None)
    roles = {agent: mapping(agent, episode, None) for agent in order}
    assert roles["a"] == roles["b"] != roles["c"] == roles["d"]
    assert "own" in roles.values()
