"""The config keys that workers read."""

from typing import Any, Literal

from pydantic import Field, StrictBool

from rollflow.core.settings import Positive, Section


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
    extra_columns: list[Literal["infos", "prev_actions", "prev_rewards"]] = Field(
        default_factory=list
    )
    """Columns that are sampled only when asked for."""
