"""The config keys that policies read."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from rollflow.core.settings import (
    Auto,
    Config,
    Fraction,
    NonNegative,
    Positive,
    Resources,
    Section,
    Seed,
    SmallCount,
    refuse_unknown_keys,
)
from rollflow.learning.schedules import Schedule
from rollflow.models.config import ModelConfig


class PolicyConfig(Section):
    framework: Literal["torch", "tf2"] = "torch"
    """The backend. `tf` means `tf2`."""
    num_gpus: Resources = 0
    """GPUs to learn on, with a tower on each. Under Tune it may be a fraction of one."""
    num_gpus_per_worker: Resources = 0
    """The same for each remote worker's policy."""
    fake_gpus: bool = Field(False, alias="_fake_gpus")
    """Runs the towers on the CPU, through the same code."""
    shard_batches: bool = False
    """Each tower [holds only its share](devices.md#sharded-batches) of a batch, not all of it."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The type of the [hidden layers' products](devices.md#bfloat16) in learning on GPUs."""
    seed: Seed | None = None
    """Makes a synchronous run repeatable. Also seeds the global generators of each process."""
    compile: bool | Auto = "auto"
    """Whether to compile the learner. `auto` does so after a fixed number of
    [gradient steps](policies.md#the-compiled-learner)."""
    num_threads: SmallCount | Auto = "auto"
    """CPU threads for the model. `auto` is one for little work, else the backend's default."""
    model: dict[str, Any] = Field(default_factory=dict)
    """The network's settings."""
    observation_filter: Literal["NoFilter", "MeanStdFilter"] = "NoFilter"
    """`MeanStdFilter` standardises Box observations, other than images, and clips them to ±10."""
    normalize_rewards: bool = False
    """Divides rewards by the running standard deviation of the discounted return."""
    normalize_actions: bool = True
    """A model's continuous actions span -1 to 1, and are [rescaled](environments.md#actions) to the
    action space's bounds for the environment."""
    gamma: Fraction = 0.99
    """The discount."""
    lr: NonNegative = 1e-3
    """The learning rate."""
    lr_schedule: Schedule = None
    """A [schedule](policies.md#schedules). Each of a policy's `hyper_keys` takes one too, as in
    `clip_param_schedule`."""
    opt_type: Literal["adam", "rmsprop"] = "adam"
    """The built-in optimizer."""
    adam_epsilon: Positive = 1e-5
    """Added to the denominator of Adam's step."""
    rmsprop_decay: Annotated[Fraction, Field(lt=1)] = 0.99
    """How much of RMSProp's mean square is kept in a step."""
    rmsprop_epsilon: Positive = 1e-5
    """Added to the denominator of RMSProp's step."""
    grad_clip: Positive | None = 0.5
    """The largest norm of the whole gradient."""
    init_checkpoint: str | None = None
    """A checkpoint whose weights and filter a new run [starts from](fine-tuning.md), where their
    shapes fit."""
    init_policy_id: str | None = None
    """Which of its policies to take. By default the one with the same id, or the only one."""
    frozen_weights: list[str] = Field(default_factory=list)
    """How the names of the weights begin that training is to leave as they are."""
    freeze_filter: bool = False
    """Keeps the moments of `observation_filter` as they are."""

    @field_validator("init_checkpoint", mode="before")
    @classmethod
    def _a_path_as_text(cls, place: Any) -> Any:
        return os.fspath(place) if isinstance(place, os.PathLike) else place

    @field_validator("framework", mode="before")
    @classmethod
    def _one_tensorflow(cls, name: Any) -> Any:
        return "tf2" if name == "tf" else name

    @field_validator("num_gpus", "num_gpus_per_worker")
    @classmethod
    def _whole_gpus_or_a_share(cls, gpus: float) -> float:
        if gpus > 1 and gpus % 1:
            raise ValueError("should be a whole number, or a fraction below 1")
        return gpus if gpus % 1 else int(gpus)

    @classmethod
    def read(cls, config: Config, prefix: str = "") -> dict[str, Any]:
        settings = super().read(config, prefix)
        model: Mapping[str, Any] = settings["model"]
        refuse_unknown_keys(model, ModelConfig.fields_by_key(), f"{prefix}model.")
        return {**settings, "model": ModelConfig.read(model, f"{prefix}model.")}
