"""Several policies' experience, and the one place where one agent and many are told apart."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rollflow.batches.rllib import is_rllibs, rows_from_rllib
from rollflow.batches.sample_batch import SampleBatch, concat_sample_batches
from rollflow.core.errors import check_count, describe

DEFAULT_POLICY_ID = "default_policy"


class MultiAgentBatch:
    """A `SampleBatch` per policy. `count` is environment steps, in which many agents may act."""

    def __init__(self, policy_batches: Mapping[str, SampleBatch], env_steps: int) -> None:
        self.policy_batches = dict(policy_batches)
        for policy_id, batch in policy_batches.items():
            if isinstance(batch, SampleBatch):
                continue
            if not is_rllibs(batch, "SampleBatch"):
                raise TypeError(f"Policy {policy_id!r} needs a SampleBatch, not {describe(batch)}.")
            self.policy_batches[policy_id] = rows_from_rllib(batch)
        self.count = check_count("env_steps", env_steps, least=0)

    def env_steps(self) -> int:
        return self.count

    def agent_steps(self) -> int:
        return sum(batch.count for batch in self.policy_batches.values())

    def size_bytes(self) -> int:
        return sum(batch.size_bytes() for batch in self.policy_batches.values())

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, policy_id: str) -> SampleBatch:
        return self.policy_batches[policy_id]

    def __contains__(self, policy_id: object) -> bool:
        return policy_id in self.policy_batches

    def __repr__(self) -> str:
        return f"MultiAgentBatch({self.policy_batches}, env_steps={self.count})"

    def copy(self, shallow: bool = False) -> MultiAgentBatch:
        copies = {name: batch.copy(shallow) for name, batch in self.policy_batches.items()}
        return MultiAgentBatch(copies, self.count)

    def as_multi_agent(self) -> MultiAgentBatch:
        return self

    def compress(
        self, names: Iterable[str] = (SampleBatch.OBS, SampleBatch.NEXT_OBS)
    ) -> MultiAgentBatch:
        names = list(names)
        for batch in self.policy_batches.values():
            batch.compress(names)
        return self

    def decompress_if_needed(self) -> MultiAgentBatch:
        for batch in self.policy_batches.values():
            batch.decompress_if_needed()
        return self

    @staticmethod
    def concat_samples(samples: Sequence[Batch]) -> MultiAgentBatch:
        by_policy: dict[str, list[SampleBatch]] = {}
        for sample in samples:
            for policy_id, batch in per_policy(sample).items():
                by_policy.setdefault(policy_id, []).append(batch)
        joined = {policy_id: concat_sample_batches(parts) for policy_id, parts in by_policy.items()}
        return MultiAgentBatch(joined, sum(sample.count for sample in samples))


Batch = SampleBatch | MultiAgentBatch


def is_batch(item: Any) -> bool:
    """Ours or RLlib's."""
    return (
        isinstance(item, Batch)
        or is_rllibs(item, "SampleBatch")
        or is_rllibs(item, "MultiAgentBatch")
    )


def check_sample_batch_type(batch: Any) -> None:
    if not is_batch(batch):
        raise TypeError(f"Wanted a SampleBatch or a MultiAgentBatch, but got {describe(batch)}.")


def from_rllib(batch: Any) -> Batch:
    """One of RLlib's batches as ours, over the same arrays. One of ours comes back as it is."""
    if isinstance(batch, Batch):
        return batch
    check_sample_batch_type(batch)
    if is_rllibs(batch, "SampleBatch"):
        return rows_from_rllib(batch)
    return MultiAgentBatch(batch.policy_batches, batch.count)


def per_policy(batch: Batch) -> dict[str, SampleBatch]:
    """Each policy's rows. A `SampleBatch` belongs to the default policy."""
    if isinstance(batch := from_rllib(batch), SampleBatch):
        return {DEFAULT_POLICY_ID: batch}
    return batch.policy_batches


def with_policy_batches(batch: Batch, policy_batches: Mapping[str, SampleBatch]) -> Batch:
    """The reverse of `per_policy`: the same kind of batch, over the same steps, with these rows."""
    if not hasattr(batch, "policy_batches") and policy_batches.keys() == {DEFAULT_POLICY_ID}:
        return policy_batches[DEFAULT_POLICY_ID]
    return MultiAgentBatch(policy_batches, batch.count)


def concat_samples(samples: Sequence[Batch]) -> Batch:
    """The batches' rows, one after another."""
    samples = [from_rllib(sample) for sample in samples]
    single = [sample for sample in samples if isinstance(sample, SampleBatch)]
    if len(single) == len(samples):
        return concat_sample_batches(single)
    return MultiAgentBatch.concat_samples(samples)
