"""PyTorch's side of the `Backend` protocol."""

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.core.nests import Nest, map_leaves
from rollflow.policies.torch.buffers import tensor_dtype
from rollflow.policies.torch.learner import TorchLearner as make_learner
from rollflow.policies.torch.models import DefaultModel, prepare_model

__all__ = ["DefaultModel", "make_learner", "prepare_model"]

no_gradients = torch.no_grad


def scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32)


def to_tensors(arrays: Nest) -> Nest:
    # Copies, so that a model which works in place cannot change a stored observation.
    return map_leaves(lambda a: torch.from_numpy(np.array(a, tensor_dtype(a.dtype))), arrays)


def to_arrays(tensors: Nest) -> Nest:
    return map_leaves(lambda t: t.numpy(force=True) if isinstance(t, Tensor) else t, tensors)


def seed_generator(seed: int | None) -> None:
    if seed is not None:
        torch.default_generator.manual_seed(seed)


def get_random_state() -> np.ndarray:
    return torch.get_rng_state().numpy()


def set_random_state(state: np.ndarray) -> None:
    torch.set_rng_state(torch.tensor(state))


def weight_views(model: nn.Module) -> dict[str, np.ndarray]:
    """Arrays that share memory with the model's weights and buffers."""
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}
