"""The config keys with which workers read and write logged data."""

from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from rollflow.core.settings import Count, NonNegative, Section

SAMPLER = "sampler"

Place = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda x: str(x) if isinstance(x, PurePath) else x)
]


class DataConfig(Section):
    input: Place | Annotated[list[Place], Field(min_length=1)] | dict[Place, NonNegative] = SAMPLER
    """Where fragments come from: the environment, a [dataset](offline.md#datasets), a list of
    datasets, or a dictionary from any of those to its share."""
    actions_in_input_normalized: bool | None = None
    """Whether continuous actions in JSON span -1 to 1, as RLlib writes them by default, and not the
    environment's bounds."""
    input_skip_damaged: bool = False
    """Leaves out a damaged line or episode with a warning, instead of raising."""
    input_evaluation: list[Literal["is", "wis"]] = Field(default_factory=list)
    """[Estimates](offline.md#estimating-a-return) of the policy's return to add to each result."""
    input_evaluation_episodes: Count = 100
    """How many of the input's episodes those are made from."""
    observation_space: Any = None
    """With `input` and no `env`: the space of observations. A Minari dataset has its own."""
    action_space: Any = None
    """The same for actions."""
    output: Place | None = None
    """A folder for JSON files, or `minari:<id>`. The workers write all that they sample there."""
    output_max_file_size: Count = 2**26
    """The bytes after which a new JSON file is begun."""

    @model_validator(mode="after")
    def _goes_together(self) -> "DataConfig":
        if isinstance(self.input, dict) and not sum(self.input.values()):
            raise ValueError("Some share in 'input' must be above 0.")
        reads = any(source != SAMPLER for source, _ in shares_of(self.input))
        if self.input_evaluation and not reads:
            raise ValueError("'input_evaluation' needs a dataset as 'input'.")
        if self.output and SAMPLER not in [source for source, _ in shares_of(self.input)]:
            raise ValueError("'output' gets only what is sampled, and 'input' samples nothing.")
        return self


def shares_of(given: Any) -> list[tuple[Any, float]]:
    """Returns each source that a value of `input` names, with its share of the fragments."""
    if not isinstance(given, dict):
        return [(given, 1.0)]
    return [(source, share / sum(given.values())) for source, share in given.items() if share]
