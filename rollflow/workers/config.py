"""The config keys that workers read."""

from typing import Any, Literal

from pydantic import Field, StrictBool

from rollflow.core.settings import Count, Positive, Section, Timeout


class SamplingConfig(Section):
    env_config: dict[str, Any] = Field(default_factory=dict)
    """Given to the environment's creator, or as keywords to a registered id."""
    batch_mode: Literal["truncate_episodes", "complete_episodes"] = "truncate_episodes"
    """`complete_episodes` holds an episode's rows back until it has ended."""
    clip_rewards: StrictBool | Positive | None = None
    """True keeps a reward's sign; a number clips to ± that. Unset, it is true for `ALE/` ids."""
    explore: bool = True
    """False samples the most likely action instead of drawing one."""
    callbacks: Any = None
    """A subclass of `Callbacks`, or `module:Class`."""
    extra_columns: list[Literal["infos", "prev_actions", "prev_rewards", "env_rewards"]] = Field(
        default_factory=list
    )
    """Columns that are sampled only when asked for."""


class RemoteConfig(Section):
    recreate_failed_workers: bool = False
    """Brings back a worker, aggregator or replay actor that fails, instead of raising."""
    worker_timeout_s: Timeout | None = 600
    """A remote worker that takes longer over one call has hung."""
    max_worker_failures: Count = 5
    """A worker that fails this often in a row, delivering nothing in between, ends the run."""
    transport: Literal["auto", "shared_memory", "object_store"] = "auto"
    """What carries fragments and weights within a node. `auto` is shared memory from 100 kB."""
