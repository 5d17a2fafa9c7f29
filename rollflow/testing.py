"""Stand-ins for testing operators and plans: no Ray, no PyTorch, and milliseconds to run."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import DEFAULT_POLICY_ID, Batch, MultiAgentBatch, SampleBatch
from rollflow.batches.columns import take_rows
from rollflow.core.errors import ConfigError, check_choice, check_count
from rollflow.dataflow import metrics_context
from rollflow.envs import CountingEnv
from rollflow.policies import Policy
from rollflow.policies.actor_critic import add_advantages
from rollflow.workers import RolloutWorker, WorkerSet

__all__ = [
    "StandInPolicy",
    "StandInWorker",
    "make_batch",
    "make_multi_agent_batch",
    "metrics_context",
    "stand_in_workers",
]

_episode_ids = itertools.count()


def make_batch(
    rows: int | None = None,
    *,
    episodes: Sequence[int] | None = None,
    endings: Sequence[str] | None = None,
    **columns: Any,
) -> SampleBatch:
    """Returns an episode of `rows` steps (4, or as many as `columns` have), with the usual columns.

    Observations count the steps, rewards are 1, and it terminates at its end. `columns` replace
    or add to those. No two episodes share an `eps_id`, even from different calls.

    `episodes` gives the lengths of several episodes instead. `endings` says how each one ends:
    `"terminated"`, `"truncated"`, or `"cut"` where the fragment ends before the episode does.
    """
    if episodes is not None or endings is not None:
        if rows is not None or episodes is None:
            raise ConfigError("Give either rows, or episodes and perhaps their endings.")
        return _make_episodes(episodes, endings or ["terminated"] * len(episodes), columns)
    given = SampleBatch(columns)
    rows = (given.count if columns else 4) if rows is None else rows
    steps = np.arange(rows)
    truncateds = given.get(SampleBatch.TRUNCATEDS, np.zeros(rows)).astype(bool)
    ended = given.get(SampleBatch.DONES, steps == rows - 1).astype(bool)
    terminateds = given.get(SampleBatch.TERMINATEDS, ended & ~truncateds).astype(bool)
    dones = terminateds | truncateds
    zeros = (SampleBatch.VF_PREDS, SampleBatch.NEXT_VF_PREDS, SampleBatch.ADVANTAGES)
    obs = np.arange(rows + 1, dtype=np.float32)[:, None]
    if SampleBatch.OBS in given:  # The last observation is followed by itself.
        obs = take_rows(given[SampleBatch.OBS], np.minimum(np.arange(rows + 1), rows - 1))
    episode_ids = list(itertools.islice(_episode_ids, int(dones.sum()) + 1))
    usual = {
        SampleBatch.OBS: take_rows(obs, steps),
        SampleBatch.NEXT_OBS: take_rows(obs, steps + 1),
        SampleBatch.ACTIONS: np.zeros(rows, np.int64),
        SampleBatch.REWARDS: np.ones(rows, np.float32),
        SampleBatch.SEGMENT_END: dones | (steps == rows - 1),
        SampleBatch.EPS_ID: np.array(episode_ids, np.int64)[np.cumsum(dones) - dones],
        SampleBatch.ACTION_LOGP: np.full(rows, np.log(0.5), np.float32),
        SampleBatch.ACTION_DIST_INPUTS: np.zeros((rows, 2), np.float32),
        **{name: np.zeros(rows, np.float32) for name in (*zeros, SampleBatch.VALUE_TARGETS)},
    }
    flags = {"terminateds": terminateds, "truncateds": truncateds, "dones": dones}
    return SampleBatch({**usual, **given, **flags})


def _make_episodes(
    lengths: Sequence[int], endings: Sequence[str], columns: Mapping[str, Any]
) -> SampleBatch:
    if len(endings) != len(lengths):
        raise ConfigError(f"There are {len(lengths)} episodes, but {len(endings)} endings.")
    lengths = [check_count("An episode's length", length) for length in lengths]
    given, parts = SampleBatch(columns), []
    if columns and given.count != sum(lengths):
        raise ConfigError(f"The episodes have {sum(lengths)} rows, but the columns {given.count}.")
    for end, length, ending in zip(np.cumsum(lengths), lengths, endings, strict=True):
        check_choice("An ending", ending, ("terminated", "truncated", "cut"))
        rows = np.arange(end - length, end)
        flags = {
            f"{way}s": (rows == end - 1) & (ending == way) for way in ("terminated", "truncated")
        }
        own = {name: take_rows(given[name], rows) for name in columns}
        parts.append(make_batch(length, **flags | own))
    return SampleBatch.concat_samples(parts)


def make_multi_agent_batch(**by_policy: int | SampleBatch) -> MultiAgentBatch:
    """Returns a batch for several policies, each given as its batch or its number of rows.

    The longest gives the count of environment steps.
    """
    batches = {name: make_batch(b) if isinstance(b, int) else b for name, b in by_policy.items()}
    return MultiAgentBatch(batches, max((batch.count for batch in batches.values()), default=0))


class StandInPolicy(Policy):
    """A policy that always acts 0, and records what it is asked to do.

    Its one weight, `w`, goes up by 1 with each update. Its gradient is a batch's mean reward.
    `statistics` is what an update reports.
    """

    supports_towers = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.w = 0.0
        self.statistics: dict[str, Any] = {"total_loss": 0.0, "kl": 0.0}
        self.learned: list[SampleBatch] = []
        self.kls: list[float] = []
        self.target_updates = 0
        self.hyper["lr"] = self.config["lr"]

    def compute_actions(
        self, obs: Any, state: Sequence[Any] | None = None, explore: bool = True
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        """Returns action 0 for each observation, no state, and values of 0."""
        return np.zeros(len(obs), np.int64), [], {SampleBatch.VF_PREDS: self.compute_values(obs)}

    def compute_values(self, obs: Any) -> np.ndarray:
        """Returns 0 for each observation."""
        return np.zeros(len(obs), np.float32)

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        """Returns the batch with advantages and value targets."""
        return add_advantages(self, batch)

    def learn_on_batch(self, batch: SampleBatch) -> dict[str, Any]:
        """Appends the batch to `learned`, adds 1 to `w`, and returns `statistics`."""
        self.learned.append(batch)
        self.w += 1
        return {"learner_stats": dict(self.statistics), "custom_metrics": {}}

    def compute_gradients(self, batch: SampleBatch) -> tuple[Any, dict[str, Any]]:
        """Returns the batch's mean reward as the gradient of `w`, and `statistics`."""
        info = {"learner_stats": dict(self.statistics), "custom_metrics": {}}
        return {"w": np.array(batch[SampleBatch.REWARDS].mean())}, info

    def apply_gradients(self, gradients: Any) -> None:
        """Subtracts the gradient from `w`."""
        self.w -= float(gradients["w"])
        self.weights_version += 1

    def get_weights(self) -> dict[str, np.ndarray]:
        """Returns `w`, by name."""
        return {"w": np.array(self.w, float)}

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Sets `w` from what `get_weights` returned."""
        self.w = float(weights["w"])

    def update_target(self) -> None:
        """Adds 1 to `target_updates`."""
        self.target_updates += 1

    def update_kl(self, sampled_kl: float) -> None:
        """Appends the divergence to `kls`."""
        self.kls.append(sampled_kl)


class StandInWorker(RolloutWorker):
    """A worker that samples copies of `batches` in turn, or else `rows` steps of a `CountingEnv`.

    It has a `StandInPolicy` for each of `policy_ids`.
    """

    def __init__(
        self,
        batches: Iterable[Batch] | None = None,
        rows: int = 6,
        policy_ids: Sequence[str] = (DEFAULT_POLICY_ID,),
        worker_index: int = 0,
    ) -> None:
        super().__init__(
            env_creator=CountingEnv,
            policy_spec=StandInPolicy,
            rollout_fragment_length=rows,
            worker_index=worker_index,
        )
        first = self.get_policy()
        spaces = first.observation_space, first.action_space
        self.policy_map.clear()
        self.policy_map.update({name: StandInPolicy(*spaces, self.config) for name in policy_ids})
        self.policies_to_train = list(policy_ids)
        self._rows = rows
        self._batches = None if batches is None else itertools.cycle(batches)

    def sample(self) -> Any:
        """Returns the next batch."""
        self.become_global_worker()
        if self._batches is not None:
            return next(self._batches).copy()
        if list(self.policy_map) == [DEFAULT_POLICY_ID]:
            return super().sample()
        return make_multi_agent_batch(**dict.fromkeys(self.policy_map, self._rows))


def stand_in_workers(
    num_remote: int = 0,
    batches: Iterable[Batch] | None = None,
    rows: int = 6,
    policy_ids: Sequence[str] = (DEFAULT_POLICY_ID,),
) -> WorkerSet:
    """Returns a real `WorkerSet` of `StandInWorker`s, which take the other arguments.

    Its `num_remote` "remote" workers run in this process.
    """
    batches = None if batches is None else list(batches)
    local, *remote = (StandInWorker(batches, rows, policy_ids, i) for i in range(num_remote + 1))
    return WorkerSet.from_existing(local, remote)
