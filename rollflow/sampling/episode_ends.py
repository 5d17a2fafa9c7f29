"""How the end of an episode is stored: its flags, and the observation to bootstrap from.

`envs/vector.py` and `envs/multi_agent.py` read the ends from each kind of environment.
"""

from collections.abc import Sequence

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.arrays import Array, copy_of
from rollflow.core.errors import ConfigError
from rollflow.envs.vector import Leaves, Steps
from rollflow.sampling.agents import Agent


def end_columns(
    terminateds: Array, truncateds: Array, last_rows: np.ndarray | int
) -> dict[str, Array]:
    """Returns the flags. A segment ends with its episode, and at `last_rows` of the last axis."""
    dones = terminateds | truncateds
    segment_ends = copy_of(dones)
    segment_ends[..., last_rows] = True
    return {
        SampleBatch.TERMINATEDS: terminateds,
        SampleBatch.TRUNCATEDS: truncateds,
        SampleBatch.DONES: dones,
        SampleBatch.SEGMENT_END: segment_ends,
    }


class EpisodeEnds:
    """Where episodes with one agent end within a fragment, as [envs, steps] arrays."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._terminateds = np.zeros(shape, bool)
        self._truncateds = np.zeros(shape, bool)
        self._ended: list[int] = []
        self._last_obs: list[Leaves] = []
        self.valid = np.ones(shape, bool)
        """False where a vector environment spent the step on a reset."""
        self.unseen: list[tuple[int, int]] = []
        """The environment and step of each truncation that came without a last observation."""

    def store(self, step: int, steps: Steps) -> None:
        """Records a step in which some episodes ended."""
        self._terminateds[:, step] = steps.terminateds
        self._truncateds[:, step] = steps.truncateds
        self._ended += steps.ended
        self._last_obs.append(steps.last_obs)
        self.unseen += [(env, step) for env in steps.unseen]

    def columns(self) -> dict[str, np.ndarray]:
        return end_columns(self._terminateds, self._truncateds, -1)

    def final_obs(self, current: Leaves) -> tuple[np.ndarray, Leaves]:
        """Returns each segment's environment, and the observation after its last row.

        `current` is what the environments show after the fragment's last step.
        """
        if not self._last_obs:
            envs = self.valid[:, -1].nonzero()[0]
            return envs, [leaf[envs] for leaf in current]
        dones = self._terminateds | self._truncateds
        segment_ends = dones.copy()
        segment_ends[:, -1] |= self.valid[:, -1]
        envs, is_done = segment_ends.nonzero()[0], dones[segment_ends]
        final = [leaf[envs] for leaf in current]
        by_env = np.argsort(self._ended, kind="stable")
        for leaf, steps in zip(final, zip(*self._last_obs, strict=True), strict=True):
            leaf[is_done] = np.concatenate(steps)[by_env]
        return envs, final


def agent_end_columns(agents: Sequence[Agent], last_rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the flags of a batch in which each agent has one segment, ending at `last_rows`."""
    terminateds, truncateds = np.zeros((2, last_rows[-1] + 1), bool)
    terminateds[last_rows] = [agent.terminated for agent in agents]
    truncateds[last_rows] = [agent.truncated for agent in agents]
    return end_columns(terminateds, truncateds, last_rows)


def close_last_row(agent: Agent) -> None:
    """Ends an agent that has left its episode. No reward can be credited to it afterwards."""
    assert agent.ending is not None
    (agent.terminated, agent.truncated, obs, info), agent.ending = agent.ending, None
    if obs is not None or agent.terminated:
        agent.observe(agent.obs if obs is None else obs, info)
    elif agent.is_open and (agent.rewards[-1] or any(map(np.any, agent.sums.values()))):
        raise ConfigError(
            f"The agent {agent.agent_id!r} was truncated without a last observation, so what "
            "it earned since its last move has no state to bootstrap from. Give every agent "
            "an observation at a time limit, or else terminate it."
        )
    # Otherwise the row, which holds no reward, stays open and is never handed out. The one
    # before it leads to a known state, and ends the segment.
