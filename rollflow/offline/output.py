"""Writing sampled batches as logged data."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollflow.batches import DEFAULT_POLICY_ID, Batch, SampleBatch, per_policy
from rollflow.core.errors import ConfigError
from rollflow.offline import minari_format
from rollflow.offline.fitting import log_stretch
from rollflow.offline.json_format import STEP, JsonWriter
from rollflow.offline.reading import located
from rollflow.policies import Policy
from rollflow.sampling.columns import ENV_REWARDS

_AS_THEY_ARE = (
    *(SampleBatch.OBS, SampleBatch.NEXT_OBS, SampleBatch.TERMINATEDS, SampleBatch.TRUNCATEDS),
    *(SampleBatch.EPS_ID, SampleBatch.AGENT_INDEX, SampleBatch.INFOS),
)
_MOST_OPEN_EPISODES = 100_000


def changes_rewards(config: Mapping[str, Any]) -> bool:
    """Whether a policy with this config learns from other rewards than the environment's."""
    return bool(config.get("clip_rewards") or config.get("normalize_rewards"))


class Output:
    """Writes batches of these policies to a folder of JSON files, or to `minari:<id>`.

    Actions, their densities and rewards are written in the environment's units.
    """

    def __init__(
        self, place: Any, policies: Mapping[str, Policy], worker_index: int, max_file_size: int
    ) -> None:
        self._policies, place = policies, located(place)
        self._steps: dict[Any, int] = {}
        """How many steps of each unfinished episode have been written."""
        self._writer: JsonWriter | minari_format.MinariWriter
        if not place.startswith(minari_format.PREFIX):
            self._writer = JsonWriter(Path(place), worker_index, max_file_size)
            return
        if len(policies) > 1:
            raise ConfigError("A Minari dataset has one policy's episodes. Write JSON instead.")
        [policy], name = policies.values(), place.removeprefix(minari_format.PREFIX)
        self._writer = minari_format.MinariWriter(
            name, policy.observation_space, policy.action_space
        )

    def write(self, batch: Batch, not_drawn: Callable[[int], bool] | None = None) -> None:
        """`not_drawn(eps_id)` says if a simulator chose actions, with no known probability."""
        each: dict[Any, SampleBatch] = {
            name: self._logged(name, rows, not_drawn)
            for name, rows in per_policy(batch).items()
            if rows
        }
        if each:
            is_lone = isinstance(batch, SampleBatch)
            self._writer.write({None: each[DEFAULT_POLICY_ID]} if is_lone else each, batch.count)

    def _logged(self, name: str, given: SampleBatch, not_drawn: Any) -> SampleBatch:
        policy, given = self._policies[name], given.to_numpy().decompress_if_needed()
        if changes_rewards(policy.config) and ENV_REWARDS not in given:
            raise ConfigError(
                f"The rewards of {name!r} have been clipped or scaled. To write the environment's, "
                f"add {ENV_REWARDS!r} to 'extra_columns'."
            )
        rows = SampleBatch({column: given[column] for column in _AS_THEY_ARE if column in given})
        layout, scaling = policy.action_layout, policy.action_scaling
        actions = layout.cast(scaling.rescaled(layout.flatten(given[SampleBatch.ACTIONS])))
        rows[SampleBatch.ACTIONS] = layout.unflatten(actions)
        if SampleBatch.ACTION_LOGP in given:
            logp = given[SampleBatch.ACTION_LOGP].astype(np.float64) - log_stretch(policy)
            if not_drawn is not None:
                logp[list(map(not_drawn, rows[SampleBatch.EPS_ID].tolist()))] = np.nan
            rows[SampleBatch.ACTION_LOGP] = logp
        rows[SampleBatch.REWARDS] = given.get(ENV_REWARDS, given[SampleBatch.REWARDS])
        rows[SampleBatch.SEGMENT_END] = ends = given.segment_ends()
        rows[STEP], start = np.zeros(rows.count, np.int64), 0
        agents, dones = rows.get(SampleBatch.AGENT_INDEX), rows[SampleBatch.DONES]
        for last in np.flatnonzero(ends).tolist():
            key = (
                name,
                rows[SampleBatch.EPS_ID].item(last),
                agents is not None and agents.item(last),
            )
            first = self._steps.pop(key, 0)
            rows[STEP][start : last + 1] = np.arange(first, after := first + last + 1 - start)
            self._steps |= {} if dones[last] else {key: after}
            start = last + 1
        while len(self._steps) > _MOST_OPEN_EPISODES:
            del self._steps[next(iter(self._steps))]
        return rows

    def close(self) -> None:
        self._writer.close()

    def get_state(self) -> list[Any]:
        return [[*key, steps] for key, steps in self._steps.items()]

    def set_state(self, state: list[Any]) -> None:
        self._steps = {tuple(key): steps for *key, steps in state}
