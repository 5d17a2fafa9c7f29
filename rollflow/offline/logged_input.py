"""Fragments from logged data, with the columns that sampled ones have."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollflow.batches import DEFAULT_POLICY_ID, Batch, MultiAgentBatch, SampleBatch, concat_samples
from rollflow.core.errors import ConfigError, suggest
from rollflow.core.nests import map_leaves
from rollflow.core.seeding import derive_seed
from rollflow.core.settings import Config
from rollflow.offline.config import SAMPLER, shares_of
from rollflow.offline.fitting import UnknownUnits, in_spaces, policy_columns
from rollflow.offline.reading import Dataset, Reader
from rollflow.offline.trajectories import DatasetError, Trajectory
from rollflow.policies import Policy
from rollflow.sampling.columns import ENV_REWARDS, wanted_previous, wants_infos
from rollflow.sampling.episode_ends import end_columns
from rollflow.sampling.rewards import RewardScaler, clipped_rewards

# Far from the ids of sampled episodes.
_FIRST_EPISODE_ID = 2**62
_MOST_MISFITS_IN_A_ROW = 1000


def policy_for(trajectory: Trajectory, policies: Mapping[str, Any]) -> str:
    """Returns the id of the policy that a trajectory is for. A lone policy takes all of them."""
    name = trajectory.policy_id or DEFAULT_POLICY_ID
    if name not in policies and list(policies) != [DEFAULT_POLICY_ID]:
        raise ConfigError(
            f"{trajectory.origin} is for the policy {name!r}. {suggest(name, policies)}"
        )
    return name if name in policies else DEFAULT_POLICY_ID


class LoggedFragments:
    """Cuts a dataset's episodes into fragments of `size` rows, which the policies postprocess.

    `source` may be a `Reader`. `settings` has the keys of `DataConfig`. It is reader number
    `share` of `shares`.
    """

    def __init__(
        self,
        worker: Any,
        source: Any,
        size: int,
        settings: Config,
        share: int = 0,
        shares: int = 1,
    ) -> None:
        self._worker, self._size = worker, size
        self._normalized = settings["actions_in_input_normalized"]
        self._reader: Any = source
        if not hasattr(source, "next"):
            dataset = Dataset(source, settings["input_skip_damaged"])
            self._reader = Reader(dataset, derive_seed(worker.seed, "input") or 0, share, shares)
        self._scaler = RewardScaler()
        self._episodes = 0
        self._policy_id: str | None = None
        self._left = SampleBatch()
        """The rest of the trajectory that is being handed out."""

    def next(self) -> Batch:
        parts: list[Batch] = []
        wanted = self._size
        while wanted > 0:
            if not self._left.count:
                self._policy_id, self._left = self._next_trajectory()
            count = wanted
            if SampleBatch.STATE_IN in self._left:  # A sequence stays whole.
                ends = self._left[SampleBatch.SEQ_LENS].cumsum()
                count = int(ends[min(ends.searchsorted(wanted), len(ends) - 1)])
            rows, self._left = self._left[:count], self._left[count:]
            wanted -= rows.count
            name = self._policy_id
            parts.append(rows if name is None else MultiAgentBatch({name: rows}, rows.count))
        return concat_samples(parts)

    def _next_trajectory(self) -> tuple[str | None, SampleBatch]:
        policies = self._worker.policy_map
        for _ in range(_MOST_MISFITS_IN_A_ROW):
            policy = policies[name := policy_for(trajectory := self._reader.next(), policies)]
            try:
                rows = in_spaces(policy, trajectory, self._normalized)
            except UnknownUnits:
                raise
            except ValueError as error:
                self._reader.dataset.on_damage(trajectory.origin, error)
                continue
            if has_many := trajectory.policy_id is not None or name != DEFAULT_POLICY_ID:
                rows[SampleBatch.AGENT_INDEX] = np.zeros(rows.count, np.int32)
            rows = policy.postprocess_trajectory(self._as_sampled(policy, rows), {}, None)
            return name if has_many else None, rows
        raise DatasetError(f"Nothing in {self._reader.dataset.name} fits the policy's spaces.")

    def _as_sampled(self, policy: Policy, rows: SampleBatch) -> SampleBatch:
        config, count, index = policy.config, rows.count, self._worker.worker_index
        columns = policy_columns(policy, rows)[1]
        logged_logp = rows.pop(SampleBatch.ACTION_LOGP, np.full(count, np.nan))
        if SampleBatch.ACTION_LOGP in columns:
            columns[SampleBatch.ACTION_LOGP] = logged_logp.astype(np.float32)
        if SampleBatch.STATE_IN in columns:
            steps, longest = np.arange(count), config["model"]["max_seq_len"]
            columns[SampleBatch.STATE_IN][steps % longest > 0] = None
            is_needed = ((steps + 1) % longest == 0) | (steps == count - 1)
            columns[SampleBatch.STATE_OUT][~is_needed | rows[SampleBatch.TERMINATEDS]] = None
        infos = rows.pop(SampleBatch.INFOS, None)
        if wants_infos(policy, config):
            columns[SampleBatch.INFOS] = (
                np.array([{} for _ in range(count)]) if infos is None else infos
            )
        if ENV_REWARDS in config["extra_columns"]:
            columns[ENV_REWARDS] = rows[SampleBatch.REWARDS]
        rewards = clipped_rewards(rows[SampleBatch.REWARDS], config)
        if policy.normalizers.scales_rewards:
            rewards = self._scaler.scale(policy, rewards, [(0, count)])
        policy.normalizers.record_observations(rows[SampleBatch.OBS])
        self._episodes += 1
        rows.update(
            columns,
            **end_columns(rows[SampleBatch.TERMINATEDS], rows[SampleBatch.TRUNCATEDS], -1),
            rewards=rewards.astype(np.float32),
            eps_id=np.full(count, _FIRST_EPISODE_ID + (index << 40) + self._episodes),
            env_id=np.zeros(count, np.int32),
            worker_index=np.full(count, index, np.int32),
            weights_version=np.full(count, policy.weights_version),
        )
        for name in wanted_previous(config, rows):
            rows[f"prev_{name}"] = map_leaves(lambda x: np.insert(x[:-1], 0, 0, axis=0), rows[name])
        return rows

    def close(self) -> None:
        self._reader.close()

    def get_state(self) -> dict[str, Any]:
        own = [self._episodes, self._policy_id, self._left.copy(), self._scaler.returns.get(0, 0.0)]
        return {"reader": self._reader.get_state(), "own": own}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on where the state was taken, unless that was in other data."""
        if self._reader.set_state(state["reader"]):
            self._episodes, self._policy_id, self._left, self._scaler.returns[0] = state["own"]


class Input:
    """Gives a worker's fragments from the sources of its `input`, each by its share."""

    def __init__(
        self, worker: Any, sample: Callable[[], Batch], size: int, settings: Config
    ) -> None:
        sources, self._chances = zip(*shares_of(settings["input"]), strict=True)
        index, readers = worker.worker_index, worker.config.get("num_workers") or 1
        share = (index - 1, readers) if 0 < index <= readers else (0, 1)
        self._sample = sample
        self._logged = {
            number: LoggedFragments(worker, source, size, settings, *share)
            for number, source in enumerate(sources)
            if source != SAMPLER
        }
        self._rng = np.random.default_rng(derive_seed(worker.seed, "sources", index))

    def next(self) -> Batch:
        number = int(self._rng.choice(len(self._chances), p=self._chances))
        return self._logged[number].next() if number in self._logged else self._sample()

    def close(self) -> None:
        for fragments in self._logged.values():
            fragments.close()

    def get_state(self) -> dict[str, Any]:
        logged = [fragments.get_state() for fragments in self._logged.values()]
        return {"logged": logged, "generator": self._rng.bit_generator.state}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = state["generator"]
        for fragments, saved in zip(self._logged.values(), state["logged"], strict=False):
            fragments.set_state(saved)
