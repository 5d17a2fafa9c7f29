"""RLlib 1.x's `SampleBatch`, and the functions that postprocess one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollflow import batches
from rollflow.batches.returns import discounted_sums
from rollflow.policies.actor_critic import values_after


class _AnyBatch(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, batches.SampleBatch)


class SampleBatch(batches.SampleBatch, metaclass=_AnyBatch):
    """Rollflow's batch with RLlib's further names. Any batch counts as an instance of it."""

    CUR_OBS = "obs"
    ACTION_PROB = "action_prob"
    UNROLL_ID = "unroll_id"
    T = "t"
    OBS_EMBEDS = "obs_embeds"
    is_training = False

    def __init__(self, mapping: Any = (), /, **more: Any) -> None:
        self.is_training = bool(more.pop("_is_training", False))
        super().__init__(mapping, **more)
        if self.DONES in self.keys() and self.TERMINATEDS not in self.keys():
            self[self.TERMINATEDS] = np.asarray(self[self.DONES], bool)

    def set_get_interceptor(self, function: Any) -> None:
        """Takes only None, since a loss gets tensors by other means."""
        if function is not None:
            raise TypeError("A batch has no interceptors. Convert the columns that you read.")

    def columns(self, keys: list[str]) -> list[Any]:
        """Returns these columns."""
        return [self[key] for key in keys]

    def get_single_step_input_dict(
        self, view_requirements: Any, index: str = "last"
    ) -> dict[str, Any]:
        """Returns what a model takes for the step after the last row."""
        given = {self.OBS: self.next_obs_at(np.array([self.count - 1]))}
        after = self[self.STATE_OUT][-1] if self.STATE_OUT in self else None
        return given | {f"state_in_{n}": part[None] for n, part in enumerate(after or ())}


def with_rllibs_names(batch: Any) -> Any:
    """Gives a batch, or those in a `MultiAgentBatch`, the layer's class in place. Returns it."""
    for rows in batches.per_policy(batch).values():
        if type(rows) is batches.SampleBatch:
            rows.__class__ = SampleBatch
    return batch


class SampleBatchBuilder:
    """Collects rows one at a time, and makes a batch of them."""

    def __init__(self) -> None:
        self._rows: list[Mapping[str, Any]] = []

    @property
    def count(self) -> int:
        """The rows so far."""
        return len(self._rows)

    def add_values(self, **values: Any) -> None:
        """Adds one row."""
        self._rows.append(values)

    def add_batch(self, batch: SampleBatch) -> None:
        """Adds every row of a batch."""
        self._rows += batch.rows()

    def build_and_reset(self) -> SampleBatch:
        """Returns the rows as a batch, and starts again."""
        rows, self._rows = self._rows, []
        return SampleBatch({name: np.array([row[name] for row in rows]) for name in rows[0]})


class Postprocessing:
    """The names of the columns that postprocessing adds."""

    ADVANTAGES = SampleBatch.ADVANTAGES
    VALUE_TARGETS = SampleBatch.VALUE_TARGETS


def discount_cumsum(x: np.ndarray, gamma: float) -> np.ndarray:
    """Returns, for each entry, the discounted sum of it and all later ones."""
    return discounted_sums(np.asarray(x, np.float64), np.full(len(x), gamma))


def _add_advantages(
    batch: Any, next_values: Any, gamma: float, lambda_: float, use_gae: bool, use_critic: bool
) -> Any:
    rewards, goes_on = batch[SampleBatch.REWARDS].astype(np.float64), ~batch.segment_ends()
    values = batch[SampleBatch.VF_PREDS] if use_critic or use_gae else np.zeros(batch.count)
    next_values = np.where(goes_on, np.roll(values, -1), next_values)
    decay = gamma * (lambda_ if use_gae else 1.0) * goes_on
    advantages = discounted_sums(rewards + gamma * next_values - values, decay)
    batch[SampleBatch.ADVANTAGES] = advantages.astype(np.float32)
    targets = advantages + values if use_critic or use_gae else values
    batch[SampleBatch.VALUE_TARGETS] = targets.astype(np.float32)
    return batch


def compute_advantages(
    rollout: Any,
    last_r: float,
    gamma: float = 0.9,
    lambda_: float = 1.0,
    use_gae: bool = True,
    use_critic: bool = True,
) -> Any:
    """Adds `advantages` and `value_targets` to one trajectory, after which `last_r` is to come."""
    return _add_advantages(rollout, float(np.ravel(last_r)[0]), gamma, lambda_, use_gae, use_critic)


def compute_gae_for_sample_batch(
    policy: Any, sample_batch: Any, other_agent_batches: Any = None, episode: Any = None
) -> Any:
    """Adds them by the policy's config and critic, to a batch of any number of trajectories."""
    config, has_values = policy.config, SampleBatch.VF_PREDS in sample_batch
    use_critic = has_values and config.get("use_critic", True)
    use_gae = use_critic and config.get("use_gae", True)
    after: Any = 0.0
    if use_critic:
        after = values_after(policy, sample_batch, sample_batch[SampleBatch.VF_PREDS])
        sample_batch[SampleBatch.NEXT_VF_PREDS] = after
    lambda_ = config.get("lambda", 1.0)
    return _add_advantages(sample_batch, after, config["gamma"], lambda_, use_gae, use_critic)


def add_rllibs_columns(trajectory: Any, episode: Any) -> Any:
    """Adds the columns that RLlib's workers store and ours do not, for a user's postprocessing."""
    if SampleBatch.T in trajectory or episode is None:
        return with_rllibs_names(trajectory)
    agents = trajectory.get(SampleBatch.AGENT_INDEX)
    steps, agent = episode.notes.setdefault("steps", {}), 0 if agents is None else int(agents[0])
    first = steps.get(agent, 0)
    steps[agent] = first + trajectory.count
    trajectory[SampleBatch.T] = np.arange(first, steps[agent])
    unroll = hash((int(episode.episode_id), agent, first)) % 2**62
    trajectory[SampleBatch.UNROLL_ID] = np.full(trajectory.count, unroll)
    if SampleBatch.ACTION_LOGP in trajectory:
        trajectory[SampleBatch.ACTION_PROB] = np.exp(trajectory[SampleBatch.ACTION_LOGP])
    return with_rllibs_names(trajectory)
