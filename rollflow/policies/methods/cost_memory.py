"""What a cost critic remembers of an episode, when the policy has a memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.batches.columns import concat_columns, take_rows
from rollflow.learning.sequences import stacked_states
from rollflow.models.layers import Weights, vector_network
from rollflow.models.recurrent_network import SideMemory
from rollflow.tensors.ops import Tensor

PREFIX = "cost_memory"
COST_STATE = "cost_state"
_MOST_OPEN_EPISODES = 100_000


class CostMemory:
    """A GRU and a head, whose output is added to the cost critic's. It starts by adding nothing.

    Acting does not need it, so it runs on whole fragments, and carries its state between them.
    """

    def __init__(self, policy: Any, rng: np.random.Generator) -> None:
        layouts = policy.observation_layout, policy.action_layout
        self._gru = SideMemory(PREFIX, *layouts, policy.config["model"])
        self._head = vector_network(f"{PREFIX}.out", self._gru.width, 1, [self._gru.width])
        self.initial_weights = self._gru.initial_weights(rng) | self._head.initial_weights(rng)
        self.initial_weights[f"{PREFIX}.out.head.weight"] *= 0
        self._carried: dict[tuple[int, int], np.ndarray] = {}
        """The state of each unfinished episode, by `eps_id` and `agent_index`."""

    def in_a_loss(self, weights: Weights, model: Any) -> Tensor:
        """Returns what it adds to each row of a minibatch."""
        states = self._gru(weights, model.grid, model.num_sequences, model.first_rows(COST_STATE))
        return self._head(weights, model.rows_of(states))[:, 0]

    def follow(self, policy: Any, batch: SampleBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns its state before each row of a fragment, and what it adds there and after it."""
        ends = np.flatnonzero(batch.segment_ends())
        count, lengths = len(ends), np.diff(ends, prepend=-1)
        steps = np.arange(lengths.max() + 1)
        is_real = steps < lengths[:, None]
        after_the_end = batch.count + np.arange(count)[:, None]
        grid = np.where(is_real, (ends + 1 - lengths)[:, None] + steps, after_the_end)
        agents = batch.get(SampleBatch.AGENT_INDEX, np.zeros(batch.count, int))
        keys = list(
            zip(batch[SampleBatch.EPS_ID][ends].tolist(), agents[ends].tolist(), strict=True)
        )
        blank = np.zeros(self._gru.width, np.float32)
        first = np.stack([self._carried.pop(key, blank) for key in keys])

        def run(weights: Weights, inputs: Mapping[str, Any], state: Tensor) -> Any:
            states = self._gru(weights, inputs, count, state)
            return states, self._head(weights, states)

        inputs = take_rows(_inputs_and_next(policy, batch, ends), grid.ravel())
        states, added = (x.reshape(*grid.shape, -1) for x in policy.run_parts(run, inputs, first))
        for segment in np.flatnonzero(~batch[SampleBatch.DONES][ends]):
            self._carried[keys[segment]] = states[segment, lengths[segment] - 1].copy()
        while len(self._carried) > _MOST_OPEN_EPISODES:
            del self._carried[next(iter(self._carried))]
        before = np.concatenate([first[:, None], states[:, :-1]], 1)[is_real]
        return before, added[is_real, 0], added[:, 1:, 0][is_real[:, :-1]]

    def get_state(self) -> list[Any]:
        return [[*key, state] for key, state in self._carried.items()]

    def set_state(self, state: list[Any]) -> None:
        self._carried = {(episode, agent): own for episode, agent, own in state}


def _inputs_and_next(policy: Any, batch: SampleBatch, ends: np.ndarray) -> dict[str, Any]:
    """Returns the memory's inputs at each row, and then those after each segment."""
    recurrence = policy.model_runner.recurrence
    stored = batch[SampleBatch.STATE_OUT][ends]
    states = stacked_states([recurrence.initial if one is None else one for one in stored])
    following = recurrence.split(batch.next_obs_at(ends), states)[0]
    inputs = concat_columns([{name: batch[name] for name in following}, following])
    return inputs | {SampleBatch.OBS: policy.normalizers.normalize(inputs[SampleBatch.OBS])}
