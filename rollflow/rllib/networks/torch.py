"""RLlib 1.x's PyTorch models and layers."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout, as_gymnasium_space
from rollflow.models.recurrent_network import previous_inputs, previous_size
from rollflow.rllib.networks.base import (
    ModelV2,
    Recurrent,
    ViewRequirement,
    add_time_dimension,
    dense_plan,
)
from rollflow.rllib.networks.vision import Vision

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "swish": nn.SiLU, "silu": nn.SiLU}


def get_activation_fn(name: Any = None, framework: str = "torch") -> Any:
    """Returns the class of a named activation, or None for `linear`. A class passes through."""
    if not isinstance(name, str) or name == "linear":
        return None if name == "linear" else name
    if name not in _ACTIVATIONS:
        raise ConfigError(f"Unknown activation {name!r}. There are {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def normc_initializer(std: float = 1.0) -> Callable[[Tensor], None]:
    """Returns a function that fills a weight with random rows whose norm is `std`."""

    def initialize(weight: Tensor) -> None:
        drawn = torch.randn_like(weight)
        weight.data.copy_(std * drawn / drawn.norm(dim=1, keepdim=True))

    return initialize


def _activated(layer: Any, initializer: Any, bias: float, activation: Any) -> list[nn.Module]:
    if initializer:
        (nn.init.xavier_uniform_ if initializer == "default" else initializer)(layer.weight)
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias)
    kind = get_activation_fn("relu" if activation == "default" else activation)
    return [layer, kind()] if kind else [layer]


class SlimFC(nn.Module):
    """A dense layer and its activation."""

    def __init__(
        self,
        in_size: int,
        out_size: int,
        initializer: Any = None,
        activation_fn: Any = None,
        use_bias: bool = True,
        bias_init: float = 0.0,
    ) -> None:
        super().__init__()
        linear = nn.Linear(int(in_size), int(out_size), use_bias)
        self._model = nn.Sequential(
            *_activated(linear, initializer or "default", bias_init, activation_fn)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._model(x)


class SlimConv2d(nn.Module):
    """A border of zeros, a convolution and its activation."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Any,
        stride: Any,
        padding: Any,
        initializer: Any = "default",
        activation_fn: Any = "default",
        bias_init: float = 0,
    ) -> None:
        super().__init__()
        conv = nn.Conv2d(in_channels, out_channels, kernel, stride)
        border = [nn.ZeroPad2d(padding)] if padding else []
        self._model = nn.Sequential(
            *border, *_activated(conv, initializer, bias_init, activation_fn)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._model(x)


def same_padding(in_size: Any, filter_size: Any, stride_size: Any) -> tuple[Any, Any]:
    """Returns the border that TensorFlow's `same` padding adds, and the size of the result."""
    pairs = ((x, x) if isinstance(x, int) else x for x in (in_size, filter_size, stride_size))
    border, size = list[int](), []
    for side, kernel, stride in zip(*pairs, strict=True):
        size.append(math.ceil(side / stride))
        total = (size[-1] - 1) * stride + kernel - side
        border = [total // 2, total - total // 2, *border]
    return tuple(border), tuple(size)


class TorchModelV2(ModelV2):
    """The base of a user's PyTorch model, which inherits from `nn.Module` as well."""

    def _is_training(self) -> bool:
        return torch.is_grad_enabled()

    def variables(self: Any, as_dict: bool = False) -> Any:
        """Returns its parameters, as a list or by name."""
        return dict(self.named_parameters()) if as_dict else list(self.parameters())

    def trainable_variables(self, as_dict: bool = False) -> Any:
        """Returns those that have a gradient."""
        trained = {n: p for n, p in self.variables(as_dict=True).items() if p.requires_grad}
        return trained if as_dict else list(trained.values())


class RecurrentNetwork(Recurrent, TorchModelV2):
    """The base of PyTorch models that define `forward_rnn` and `get_initial_state`."""


class _Module(TorchModelV2, nn.Module):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        nn.Module.__init__(self)
        super().__init__(*arguments, **keywords)


def _dense(widths: Sequence[int], activation: Any, initializer: Any = None) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(SlimFC(*pair, initializer, activation) for pair in pairs))


class FullyConnectedNetwork(_Module):
    """Dense layers on the flat observations, with outputs and a value."""

    def __init__(
        self, obs_space: Any, action_space: Any, num_outputs: Any, model_config: Config, name: str
    ) -> None:
        widths, of_critic, activation, outputs = dense_plan(model_config, num_outputs)
        size, hidden, head = (
            math.prod(obs_space.shape),
            normc_initializer(),
            normc_initializer(0.01),
        )
        last = [size, *widths][-1]
        super().__init__(obs_space, action_space, num_outputs or last, model_config, name)
        self._hidden_layers = _dense([size, *widths], activation, hidden)
        self._logits = SlimFC(last, outputs, head) if outputs else None
        has_log_std = outputs and model_config.get("free_log_std")
        self.log_std = nn.Parameter(torch.zeros(outputs)) if has_log_std else None
        self._value_branch_separate = None
        if not model_config.get("vf_share_layers"):
            self._value_branch_separate = _dense([size, *of_critic], activation, hidden)
            last = [size, *of_critic][-1]
        self._value_branch = SlimFC(last, 1, head)

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Tensor, list[Any]]:
        self._last_flat_in = input_dict["obs_flat"].float().flatten(1)
        self._features = self._hidden_layers(self._last_flat_in)
        outputs = self._logits(self._features) if self._logits else self._features
        if self.log_std is not None:
            outputs = torch.cat([outputs, self.log_std.expand_as(outputs)], 1)
        return outputs, state

    def value_function(self) -> Tensor:
        """Returns the values of its latest call."""
        own = self._value_branch_separate
        return self._value_branch(self._features if own is None else own(self._last_flat_in))[:, 0]


class VisionNetwork(Vision, _Module):
    """Convolutions over an image, with outputs and a value."""


class QModel(_Module):
    """The base of DQN's models. It adds `q_hiddens` and the heads after a model's own outputs."""

    def __init__(
        self,
        obs_space: Any,
        action_space: Any,
        num_outputs: int,
        model_config: Config,
        name: str,
        *,
        q_hiddens: Sequence[int] = (256,),
        dueling: bool = False,
        q_outputs: int | None = None,
        **_: Any,
    ) -> None:
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        widths, outputs = [num_outputs, *q_hiddens], q_outputs or action_space.n
        self.advantage_module = _dense(widths, "relu")
        if q_hiddens or outputs != num_outputs:
            self.advantage_module.append(SlimFC(widths[-1], outputs))
        if dueling:
            self.value_module = _dense(widths, "relu").append(SlimFC(widths[-1], 1))

    def get_q_value_distributions(self, model_out: Tensor) -> tuple[Tensor, ...]:
        """Returns the actions' scores, and two placeholders."""
        scores = self.advantage_module(model_out)
        return scores, *[torch.ones_like(scores)[..., None]] * 2

    def get_state_value(self, model_out: Tensor) -> Tensor:
        """Returns the values, as [rows, 1]."""
        return self.value_module(model_out)


class Around(_Module):
    """The base of models that work on the outputs of another, whose attributes they show."""

    def __init__(self, wrapped: Any, num_outputs: int) -> None:
        spaces = wrapped.obs_space, wrapped.action_space
        super().__init__(*spaces, num_outputs, wrapped.model_config, wrapped.name)
        self.wrapped, self.view_requirements = wrapped, wrapped.view_requirements

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "wrapped":
                raise
            return getattr(self.wrapped, name)

    def custom_loss(self, policy_loss: Any, loss_inputs: Any) -> Any:
        return self.wrapped.custom_loss(policy_loss, loss_inputs)

    def metrics(self) -> dict[str, Any]:
        return self.wrapped.metrics()


class QOutputs(Around):
    """Gives a `QModel`'s scores as its outputs, and its state's value as its own."""

    def get_initial_state(self) -> list[Any]:
        return self.wrapped.get_initial_state()

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Tensor, list[Any]]:
        self._hidden, state = self.wrapped(input_dict, state, seq_lens)
        return self.wrapped.get_q_value_distributions(self._hidden)[0], state

    def value_function(self) -> Tensor | None:
        has_value = hasattr(self.wrapped, "value_module")
        return self.wrapped.get_state_value(self._hidden)[:, 0] if has_value else None


class LSTMWrapper(Around):
    """An LSTM and new heads after a model's outputs."""

    def __init__(self, wrapped: Any, num_outputs: int) -> None:
        super().__init__(wrapped, num_outputs)
        config = self.model_config
        self._actions = SpaceLayout(as_gymnasium_space(self.action_space), "actions")
        for part in ("action", "reward"):
            if config[f"lstm_use_prev_{part}"]:
                self.view_requirements[f"prev_{part}s"] = ViewRequirement(f"{part}s", shift=-1)
        size = wrapped.num_outputs + previous_size(self._actions, config)
        self.cell_size = config["lstm_cell_size"]
        self.lstm = nn.LSTM(size, self.cell_size, batch_first=True)
        self._logits_branch = SlimFC(self.cell_size, num_outputs)
        self._value_branch = SlimFC(self.cell_size, 1)

    def get_initial_state(self) -> list[Any]:
        return [torch.zeros(self.cell_size)] * 2

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Tensor, list[Any]]:
        outputs, _ = self.wrapped.forward(input_dict, [], None)
        previous = previous_inputs(self._actions, self.model_config, input_dict)
        inputs = add_time_dimension(torch.cat([outputs, *previous], 1), seq_lens=seq_lens)
        hidden, after = self.lstm(inputs, tuple(part[None] for part in state))
        self._features = hidden.flatten(0, 1)
        return self._logits_branch(self._features), [part[0] for part in after]

    def value_function(self) -> Tensor:
        return self._value_branch(self._features)[:, 0]


def for_a_policy(model: Any) -> Any:
    """Returns the model as Rollflow's backend takes it."""
    return model
