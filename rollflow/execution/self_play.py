"""Operators for self-play. Each takes a result, and passes it on."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.seeding import derive_seed
from rollflow.execution.common import OnPolicies, check_is_a_result
from rollflow.sampling.episodes import EpisodeSummary
from rollflow.workers import AgainstOpponents, WorkerSet
from rollflow.workers.policy_specs import as_ids, check_is_known

Result = dict[str, Any]
_FIRST_RATING = 1000.0


class WinRates:
    """Keeps a table of who has beaten whom, with Elo ratings, and adds it to results as `league`.

    Of two policies in an episode, the one with the higher mean return has won. A draw counts as
    half. A win rate is over a pair's last `window` games. A game moves a rating by at most
    `k_factor`. A snapshot keeps the rating that its source had, which fixes the scale.
    """

    def __init__(self, workers: WorkerSet, window: int = 200, k_factor: float = 4.0) -> None:
        self.workers, self.window, self.k_factor = workers, check_count("window", window), k_factor
        self.ratings: dict[str, float] = {}
        self.latest: list[tuple[str, str, float]] = []
        """The last result's games, as the two policies and the first one's score."""
        self._scores: dict[tuple[str, str], deque[float]] = {}
        """For each pair of ids in sorted order, the first one's scores."""
        self._waiting: list[tuple[str, str, float]] = []
        workers.episode_listeners.append(self._take)
        workers.removal_listeners.append(self._forget)

    def _forget(self, policy_id: str) -> None:
        """Drops a policy's games at once, since another may take its id before the next result."""
        self.ratings.pop(policy_id, None)
        self._scores = {pair: x for pair, x in self._scores.items() if policy_id not in pair}
        self._waiting = [game for game in self._waiting if policy_id not in game[:2]]

    def _take(self, episodes: Sequence[EpisodeSummary]) -> None:
        for episode in episodes:
            means = sorted((name, total / n) for name, (total, n) in episode.policy_rewards.items())
            for (first, own), (second, other) in itertools.combinations(means, 2):
                self._waiting.append((first, second, 0.5 if own == other else float(own > other)))

    def games(self, policy_id: str, opponent: str) -> int:
        """Returns how many of the two policies' games are in the window."""
        return len(self._scores.get((min(policy_id, opponent), max(policy_id, opponent)), ()))

    def win_rate(self, policy_id: str, opponent: str) -> float:
        """Returns the first policy's mean score against the second, or NaN if they have not met."""
        if policy_id > opponent:
            return 1 - self.win_rate(opponent, policy_id)
        scores = self._scores.get((policy_id, opponent))
        return sum(scores) / len(scores) if scores else float("nan")

    def __call__(self, result: Result) -> Result:
        check_is_a_result("WinRates", result)
        self._follow_league()
        known, self._waiting, games = self.ratings, [], self._waiting
        self.latest = [game for game in games if game[0] in known and game[1] in known]
        for first, second, score in self.latest:
            self._scores.setdefault((first, second), deque(maxlen=self.window)).append(score)
            expected = 1 / (1 + 10 ** ((known[second] - known[first]) / 400))
            for name, sign in ((first, 1), (second, -1)):
                if name not in self._snapshots:
                    known[name] += sign * self.k_factor * (score - expected)
        rates: dict[str, dict[str, float]] = {}
        for pair in self._scores:
            for name, other in (pair, pair[::-1]):
                if name not in self._snapshots or other in self._snapshots:
                    rates.setdefault(name, {})[other] = self.win_rate(name, other)
        return result | {"league": {"size": len(known), "win_rates": rates, "ratings": dict(known)}}

    @property
    def _snapshots(self) -> Mapping[str, Any]:
        return self.workers.local_worker().league.snapshots

    def _follow_league(self) -> None:
        """Rates the policies that have been added, and forgets those that have been removed."""
        earlier = self.ratings
        sources = {name: snapshot.source for name, snapshot in self._snapshots.items()}
        self.ratings = {
            name: earlier.get(name, earlier.get(sources.get(name, name), _FIRST_RATING))
            for name in self.workers.policy_ids()
        }
        if earlier.keys() - self.ratings.keys():
            self._scores = {p: x for p, x in self._scores.items() if self.ratings.keys() >= set(p)}

    def get_state(self) -> dict[str, Any]:
        """Returns the scores and the ratings."""
        scores = [(*pair, np.array(each, np.float16)) for pair, each in self._scores.items()]
        return {"scores": scores, "ratings": dict(self.ratings), "waiting": list(self._waiting)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._scores = {(a, b): deque(each.tolist(), self.window) for a, b, each in state["scores"]}
        self.ratings, self._waiting, self.latest = (
            dict(state["ratings"]),
            list(state["waiting"]),
            [],
        )


class SnapshotOnWinRate:
    """Adds a frozen copy of a policy whenever its mean score in `games` games is above `win_rate`.

    Those are its latest games since the last snapshot. With `every`, one is also taken after that
    many results without one. If the policy has no opponent yet, the first is taken at once. They
    are named `<policy_id>_v0` and so on, and beyond `keep` of them the oldest is removed.
    """

    def __init__(
        self,
        table: WinRates,
        policy_id: str = DEFAULT_POLICY_ID,
        win_rate: float = 0.6,
        *,
        games: int = 200,
        every: int | None = None,
        keep: int | None = None,
    ) -> None:
        if not 0 <= win_rate < 1:
            raise ConfigError(f"win_rate must be at least 0 and below 1, not {win_rate!r}.")
        self._table, self._workers = table, OnPolicies(table.workers, [policy_id]).workers
        self.policy_id, self.win_rate = policy_id, win_rate
        self.every = every and check_count("every", every)
        self.keep = keep and check_count("keep", keep)
        self._scores: deque[float] = deque(maxlen=check_count("games", games))
        self._results = self._number = 0
        self._taken: list[str] = []
        if self._workers.policy_ids() == [policy_id]:
            self._snapshot()

    def __call__(self, result: Result) -> Result:
        check_is_a_result("SnapshotOnWinRate", result, after="league")
        self._results += 1
        for first, second, score in self._table.latest:
            if self.policy_id in (first, second):
                self._scores.append(score if first == self.policy_id else 1 - score)
        has_enough = len(self._scores) == self._scores.maxlen
        if (has_enough and np.mean(self._scores) > self.win_rate) or self._results == self.every:
            self._snapshot()
        return result | {"league": result["league"] | {"size": len(self._workers.policy_ids())}}

    def _snapshot(self) -> None:
        ids = self._workers.policy_ids()
        while (name := f"{self.policy_id}_v{self._number}") in ids:
            self._number += 1
        self._workers.add_policy(name, policy=self.policy_id, frozen=True)
        self._taken = [*(one for one in self._taken if one in ids), name]
        self._number, self._results = self._number + 1, 0
        self._scores.clear()
        while self.keep and len(self._taken) > self.keep:
            self._workers.remove_policy(self._taken.pop(0))

    def get_state(self) -> dict[str, Any]:
        """Returns the scores and results since the last snapshot, and the snapshots' ids."""
        counts = {"results": self._results, "number": self._number}
        return counts | {"scores": list(self._scores), "taken": list(self._taken)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._results, self._number = state["results"], state["number"]
        self._scores, self._taken = (
            deque(state["scores"], self._scores.maxlen),
            list(state["taken"]),
        )


class ChooseOpponents:
    """Draws a policy's opponents for the next iteration: prioritised fictitious self-play.

    The method is that of Vinyals et al. 2019. Each of `opponents`, by default all other policies,
    has the weight `weighting(win rate against it)`, by default `(1 - win rate)²`. One that it has
    not met counts as even. It plays the last `at_a_time` that were drawn, and one is drawn for each
    result, so that a worker loads few however large the league is. The policy plays one of `teams`,
    in which by default each agent is alone.
    """

    def __init__(
        self,
        table: WinRates,
        policy_id: str = DEFAULT_POLICY_ID,
        opponents: Collection[str] | None = None,
        *,
        weighting: Callable[[float], float] = lambda win_rate: (1 - win_rate) ** 2,
        at_a_time: int = 4,
        teams: Sequence[Sequence[Any]] | None = None,
    ) -> None:
        self._table, self._workers = table, OnPolicies(table.workers, [policy_id]).workers
        self.policy_id, self.opponents, self.weighting = policy_id, opponents, weighting
        for name in as_ids("opponents", opponents or ()):
            check_is_known(name, self._workers.policy_ids())
        self.at_a_time, local = check_count("at_a_time", at_a_time), self._workers.local_worker()
        self.teams = [list(team) for team in teams or ([a] for a in local.agent_ids or ())]
        if len(self.teams) < 2 or any(isinstance(team, str) for team in teams or ()):
            raise ConfigError(
                "Self-play needs two teams or more. List the agents in the environment's "
                "'possible_agents', or pass `teams` as lists of agent ids."
            )
        self._rng = np.random.default_rng(derive_seed(local.seed, "opponents"))
        self._drawn: list[str] = []
        self._choose()

    def probabilities(self) -> dict[str, float]:
        """Returns the chance of each opponent in a draw."""
        table, own, weights = self._table, self.policy_id, {}
        for name in self._workers.policy_ids():
            if name != own and (self.opponents is None or name in self.opponents):
                # With one more win and one more loss, so that a few games decide nothing for good.
                games = table.games(own, name)
                wins = games and games * table.win_rate(own, name)
                weights[name] = float(self.weighting((wins + 1) / (games + 2)))
        if not all(0 <= weight < np.inf for weight in weights.values()):
            raise ConfigError("`weighting` must give finite numbers that are not negative.")
        total = sum(weights.values())
        return {name: x / total if total else 1 / len(weights) for name, x in weights.items()}

    def _choose(self) -> None:
        chances = self.probabilities() or {self.policy_id: 1.0}
        ids, kept = list(chances), [name for name in self._drawn[1:] if chances.get(name)]
        kept = kept[: self.at_a_time - 1]
        new = self._rng.choice(len(ids), self.at_a_time - len(kept), p=[*chances.values()])
        drawn = self._drawn = [*kept, *(ids[n] for n in new)]
        seed = int(self._rng.integers(2**31))
        self._workers.set_policy_mapping_fn(
            AgainstOpponents(self.policy_id, drawn, self.teams, seed)
        )

    def __call__(self, result: Result) -> Result:
        check_is_a_result("ChooseOpponents", result, after="league")
        self._choose()
        return result

    def get_state(self) -> dict[str, Any]:
        """Returns its generator's state and its draws. The mapping is saved with the league."""
        return {"generator": self._rng.bit_generator.state, "drawn": list(self._drawn)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._rng.bit_generator.state, self._drawn = state["generator"], list(state["drawn"])
