"""PyTorch's side of the `Backend` protocol."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.backends.backend import Runner
from rollflow.backends.torch import devices, extra_weights, state
from rollflow.backends.torch.models import DefaultModel as DefaultModel
from rollflow.backends.torch.models import make_model as make_model
from rollflow.backends.torch.peers import Peers as Peers
from rollflow.backends.torch.recording import make_recorder as make_recorder
from rollflow.backends.torch.updater import TorchUpdater, scalar_on
from rollflow.core.nests import Nest, map_leaves
from rollflow.core.settings import Config
from rollflow.learning.hyper import Hyper
from rollflow.learning.minibatches import tensor_dtype
from rollflow.learning.placement import Placement

make_updater = TorchUpdater

add_weights = extra_weights.add_weights
added_weights = extra_weights.added_weights
run_with = extra_weights.run_with
make_polyak_update = extra_weights.make_polyak_update
get_weights = state.get_weights
weight_shapes = state.weight_shapes
set_weights = state.set_weights
as_weights = state.as_weights
has_buffers = state.has_buffers
get_buffers = state.get_buffers
get_trainable = state.get_trainable
set_trainable = state.set_trainable
attribute_holders = state.attribute_holders
attribute_slots = state.attribute_slots
is_plain_tensor = state.is_plain_tensor
is_stateless_module = state.is_stateless_module
assigned = state.assigned
eval_mode = state.eval_mode
training_mode = state.training_mode


def start(config: Config, model_is_small: bool) -> None:
    devices.for_towers(Placement.for_policy(config))


def make_hyper(placement: Placement) -> Hyper:
    make_scalar = functools.partial(scalar_on, devices.for_towers(placement)[0])
    return Hyper(make_scalar, lambda scalar, value: scalar.fill_(value))


def to_tensors(arrays: Nest, model: nn.Module) -> Nest:
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    # Copies, so that a model which works in place cannot change a stored observation.
    return map_leaves(
        lambda array: torch.from_numpy(np.array(array, tensor_dtype(array.dtype))).to(device),
        arrays,
    )


def to_arrays(tensors: Nest) -> Nest:
    return map_leaves(lambda t: state.to_array(t) if isinstance(t, Tensor) else t, tensors)


def acting(model: nn.Module) -> Any:
    return torch.no_grad()


def make_runner(model: nn.Module, may_trace: bool, run: Callable[..., Any]) -> Runner:
    return functools.partial(_run, run, model)


@torch.no_grad()
def _run(run: Callable[..., Any], model: nn.Module, given: Nest) -> tuple[Any, ...]:
    return tuple(map(to_arrays, run(model, to_tensors(given, model))))


def seed_generator(seed: int | None) -> None:
    if seed is not None:
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


def get_random_state() -> Any:
    """The CPU's, or a list with each GPU's after it."""
    on_cpu = torch.get_rng_state().numpy()
    if not torch.cuda.is_initialized():
        return on_cpu
    return [on_cpu, *(one.numpy() for one in torch.cuda.get_rng_state_all())]


def set_random_state(saved: Any) -> None:
    on_cpu, *on_gpus = map(torch.tensor, saved if isinstance(saved, list) else [saved])
    torch.set_rng_state(on_cpu)
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])
