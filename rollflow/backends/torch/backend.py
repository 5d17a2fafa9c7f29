"""PyTorch's side of the `Backend` protocol."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rollflow.backends.backend import Runner
from rollflow.backends.torch import devices
from rollflow.backends.torch import state as state
from rollflow.backends.torch import weights as weights
from rollflow.backends.torch.inference import GraphRunner, run_eagerly
from rollflow.backends.torch.inference import to_tensors as to_tensors
from rollflow.backends.torch.models import DefaultModel as DefaultModel
from rollflow.backends.torch.models import make_model as make_model
from rollflow.backends.torch.native.forward import CompiledForward
from rollflow.backends.torch.peers import Peers as Peers
from rollflow.backends.torch.recording import make_recorder as make_recorder
from rollflow.backends.torch.rollouts import Rollout as Rollout
from rollflow.backends.torch.updater import TorchUpdater, scalar_on
from rollflow.core.arrays import to_numpy
from rollflow.core.nests import Nest, map_leaves
from rollflow.core.settings import Config
from rollflow.learning.hyper import Hyper
from rollflow.learning.placement import Placement

make_updater = TorchUpdater


def start(config: Config, model_is_small: bool) -> None:
    devices.for_towers(Placement.for_policy(config))


def make_hyper(placement: Placement) -> Hyper:
    make_scalar = functools.partial(scalar_on, devices.for_towers(placement)[0])
    return Hyper(make_scalar, lambda scalar, value: scalar.fill_(value))


def to_arrays(tensors: Nest) -> Nest:
    return map_leaves(to_numpy, tensors)


def acting(model: nn.Module) -> Any:
    return torch.no_grad()


def make_runner(model: nn.Module, may_trace: bool, run: Callable[..., Any]) -> Runner:
    # A replay leaves a model's attributes as they were, and a user may read those of their own.
    if may_trace and type(model) is DefaultModel:
        return GraphRunner(run, model)
    return functools.partial(run_eagerly, run, model)


def seed_generator(seed: int | None) -> None:
    if seed is not None:
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


def get_random_state() -> Any:
    """Returns the CPU's state, or a list of that and each GPU's."""
    on_cpu = torch.get_rng_state().numpy()
    if not torch.cuda.is_initialized():
        return on_cpu
    return [on_cpu, *(one.numpy() for one in torch.cuda.get_rng_state_all())]


def set_random_state(saved: Any) -> None:
    on_cpu, *on_gpus = map(torch.tensor, saved if isinstance(saved, list) else [saved])
    torch.set_rng_state(on_cpu)
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])


compile_forward = CompiledForward
