"""The keys under `model`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rollflow.core.nests import leaves
from rollflow.core.settings import Auto, Config, Number, Section, Size, SmallCount


def _as_conv_layer(layer: Any) -> Any:
    if not isinstance(layer, list | tuple) or len(layer) != 3:
        raise ValueError("should be a list of [channels, kernel, stride] layers")
    channels, kernel, stride = layer
    return channels, kernel if isinstance(kernel, list | tuple) else (kernel, kernel), stride


ConvLayer = Annotated[tuple[Size, tuple[Size, Size], Size], BeforeValidator(_as_conv_layer)]


class ModelConfig(Section):
    fcnet_hiddens: list[Size] | Auto = "auto"
    """Widths of the dense layers. `auto` is [64, 64], or [512] after convolutions."""
    fcnet_activation: Literal["auto", "tanh", "relu", "elu", "silu", "swish", "linear"] = "auto"
    """`auto` is tanh, or ReLU after convolutions."""
    vf_share_layers: bool | Auto = "auto"
    """Whether policy and value share all but their heads. `auto`: only with convolutions."""
    conv_filters: list[ConvLayer] | Auto | None = "auto"
    """[channels, kernel, stride] of each unpadded layer, for images. `[]` flattens them."""
    policy_obs: Annotated[list[str], Field(min_length=1)] | None = None
    """The keys of a `Dict` observation that actions may depend on. A critic sees all of them."""
    log_std_init: Annotated[Number, Field(ge=-40, le=40)] = 0.0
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
    lstm_cell_size: Size = 64
    """The width of the LSTM or the GRU."""
    max_seq_len: Size = 16
    """The most steps that a gradient flows back through. Memory itself lasts the whole episode."""
    lstm_use_prev_action: bool = False
    """Gives any memory the last action too."""
    lstm_use_prev_reward: bool = False
    """Gives any memory the last reward too."""
    attention_dim: Size = 32
    """The transformer's width."""
    attention_num_heads: SmallCount = 2
    """How many heads share that width."""
    attention_num_transformer_units: SmallCount = 1
    """Its layers."""
    attention_memory: Size = 16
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


def widest_key(settings: Config) -> str:
    """Returns the key under `model` that has the widest layer."""
    keys = "fcnet_hiddens", "conv_filters", "lstm_cell_size", "attention_dim"
    widths = {key: [n for n in leaves(settings[key]) if isinstance(n, int)] for key in keys}
    return max(keys, key=lambda key: max(widths[key], default=0))
