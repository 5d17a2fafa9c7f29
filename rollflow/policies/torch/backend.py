"""PyTorch's side of the `Backend` protocol."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.core.nests import Nest, map_leaves
from rollflow.core.settings import Config
from rollflow.policies.backend import Arrays, Runner
from rollflow.policies.hyper import Hyper
from rollflow.policies.minibatches import tensor_dtype
from rollflow.policies.placement import Placement
from rollflow.policies.torch import added, devices
from rollflow.policies.torch.learner import TorchLearner, scalar_on
from rollflow.policies.torch.models import DefaultModel as DefaultModel
from rollflow.policies.torch.models import make_model as make_model
from rollflow.policies.torch.peers import Peers as Peers
from rollflow.policies.torch.recording import Recorder
from rollflow.policies.torch.towers import to_host

make_learner = TorchLearner
make_recorder = Recorder

add_weights = added.add_weights
added_weights = added.added_weights
run_with = added.run_with
make_blender = added.make_blender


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
    return map_leaves(lambda t: t.numpy(force=True) if isinstance(t, Tensor) else t, tensors)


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
    return [on_cpu, *(state.numpy() for state in torch.cuda.get_rng_state_all())]


def set_random_state(state: Any) -> None:
    on_cpu, *on_gpus = map(torch.tensor, state if isinstance(state, list) else [state])
    torch.set_rng_state(on_cpu)
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])


def get_weights(model: nn.Module) -> Arrays:
    return {name: to_host(tensor) for name, tensor in model.state_dict().items()}


def weight_shapes(model: nn.Module) -> Mapping[str, Any]:
    return model.state_dict()


def set_weights(model: nn.Module, weights: Mapping[str, np.ndarray]) -> None:
    own = model.state_dict()
    given = {name: torch.from_numpy(np.array(weights[name], order="C")) for name in own}
    for name, tensor in own.items():
        tensor.copy_(given[name])
