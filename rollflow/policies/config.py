"""The config keys that policies read."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rollflow.core.settings import (
    Auto,
    Config,
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Section,
    refuse_unknown_keys,
)
from rollflow.policies.schedules import Schedule


def _as_conv_layer(layer: Any) -> Any:
    if not isinstance(layer, list | tuple) or len(layer) != 3:
        raise ValueError("should be a list of [channels, kernel, stride] layers")
    channels, kernel, stride = layer
    return channels, kernel if isinstance(kernel, list | tuple) else (kernel, kernel), stride


ConvLayer = Annotated[tuple[Count, tuple[Count, Count], Count], BeforeValidator(_as_conv_layer)]


class ModelConfig(Section):
    fcnet_hiddens: list[Count] | Auto = "auto"
    """Widths of the dense layers. `auto` is [64, 64], or [512] after convolutions."""
    fcnet_activation: Literal["auto", "tanh", "relu", "elu", "silu", "swish", "linear"] = "auto"
    """`auto` is tanh, or ReLU after convolutions."""
    vf_share_layers: bool | Auto = "auto"
    """Whether policy and value share all but their heads. `auto`: only with convolutions."""
    conv_filters: list[ConvLayer] | Auto | None = "auto"
    """[channels, kernel, stride] of each unpadded layer, for images. `[]` flattens them."""
    log_std_init: Number = 0.0
    """The first log standard deviation of continuous actions."""
    custom_model: Any = None
    """A model class, a name given to `register_model`, or `module:Class`."""
    custom_model_config: dict[str, Any] = Field(default_factory=dict)
    """Settings of your own for `custom_model`."""
    custom_action_dist: Any = None
    """A distribution class, a name given to `register_distribution`, or `module:Class`."""
    use_lstm: bool = False
    """Puts an LSTM after the dense layers."""
    use_gru: bool = False
    """The same with a GRU."""
    use_attention: bool = False
    """The same with a gated Transformer-XL."""
    lstm_cell_size: Count = 64
    """The width of the LSTM or the GRU."""
    max_seq_len: Count = 16
    """The most steps that a gradient flows back through. Memory itself lasts the whole episode."""
    lstm_use_prev_action: bool = False
    """Gives any memory the last action too."""
    lstm_use_prev_reward: bool = False
    """Gives any memory the last reward too."""
    attention_dim: Count = 32
    """The transformer's width."""
    attention_num_heads: Count = 2
    """How many heads share that width."""
    attention_num_transformer_units: Count = 1
    """Its layers."""
    attention_memory: Count = 16
    """How many earlier steps each layer attends to."""
    attention_init_gru_gate_bias: Number = 2.0
    """The larger, the closer each layer starts to passing its input through."""

    @model_validator(mode="after")
    def _one_memory(self) -> Self:
        memories = [key for key in ("use_lstm", "use_gru", "use_attention") if getattr(self, key)]
        if len(memories) > 1:
            raise ValueError(f"'model.{memories[0]}' and 'model.{memories[1]}' cannot both be set.")
        if memories and self.custom_model is not None:
            raise ValueError(
                f"'model.{memories[0]}' is for the default model. Give a 'custom_model' a memory "
                "of its own, and get_initial_state()."
            )
        return self


class PolicyConfig(Section):
    framework: Literal["torch", "tf2"] = "torch"
    """The backend. `tf` means `tf2`."""
    num_gpus: NonNegative = 0
    """GPUs to learn on, with a tower on each. Under Tune it may be a fraction of one."""
    num_gpus_per_worker: NonNegative = 0
    """The same for each remote worker's policy."""
    fake_gpus: bool = Field(False, alias="_fake_gpus")
    """Runs the towers on the CPU, through the same code."""
    seed: CountOrZero | None = None
    """Makes a synchronous run repeatable. Also seeds the global generators of each process."""
    compile: bool | Auto = "auto"
    """Whether to compile the learner. `auto` does so after 10,000 gradient steps, or on
    TensorFlow 100."""
    num_threads: Count | Auto = "auto"
    """CPU threads for learning. `auto` is one for a small model, else the backend's default."""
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
