"""A PyTorch model's weights, buffers, attributes and modes."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.backends.torch import compat
from rollflow.core.errors import ConfigError
from rollflow.models.attributes import ATTRIBUTE, Slot, is_library_code

_EXTRA_STATE = "_extra_state"
_IN_EVAL = "_rollflow_in_eval"
_BOOKKEEPING = {*vars(nn.Module()), "_rollflow_added", "_rollflow_views", _IN_EVAL}
_DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)
_NUMPY_FLOATS = torch.float16, torch.float32, torch.float64
_NUMPY_TYPES: list[Any] = [
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLefd"},
    np.zeros(1).__reduce__()[0],
    np.float64(0).__reduce__()[0],
]


def to_array(tensor: Tensor) -> np.ndarray:
    """It may share memory. A float that NumPy lacks, such as bfloat16, is widened exactly."""
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _stored(tensor: Tensor) -> Tensor:
    """A checkpoint has no type for a complex double, so that is a pair of doubles."""
    return torch.view_as_real(tensor) if tensor.dtype == torch.complex128 else tensor


def weight_shapes(model: nn.Module) -> dict[str, Tensor]:
    own = model.state_dict().items()
    return {name: _stored(tensor) for name, tensor in own if not name.endswith(_EXTRA_STATE)}


def get_weights(model: nn.Module) -> dict[str, np.ndarray]:
    return {name: to_array(tensor).copy() for name, tensor in weight_shapes(model).items()}


def set_weights(model: nn.Module, weights: Mapping[str, np.ndarray]) -> None:
    own = weight_shapes(model)
    given = {n: torch.from_numpy(np.array(weights[n], order="C")) for n in own if n in weights}
    for name, tensor in given.items():
        own[name].copy_(tensor)


def as_weights(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """A `state_dict()` in the form that `get_weights` gives. Weights stay as they are."""
    weights: dict[str, Any] = {}
    for name, value in given.items():
        if str(name).endswith(_EXTRA_STATE) and not name.startswith(ATTRIBUTE):
            weights[f"{ATTRIBUTE}array.{name.removeprefix('module.')}"] = _as_bytes(value)
        else:
            weights[name] = _stored(value) if isinstance(value, Tensor) else value
    return weights


def has_buffers(model: nn.Module) -> bool:
    return next(model.buffers(), None) is not None


def get_buffers(model: nn.Module) -> dict[str, np.ndarray]:
    names = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    own = weight_shapes(model) if names else {}
    return {name: to_array(tensor).copy() for name, tensor in own.items() if name in names}


def call_with(
    model: nn.Module, stand_ins: Mapping[str, Tensor], function: Callable[[], Any]
) -> tuple[Any, bool]:
    """Calls `function` while the model's named weights and buffers are these tensors.

    Returns its result, and whether the model replaced any of them. `functional_call` would not
    do: it leaves a module that has two names with the stand-ins.
    """
    places = {
        f"{path}.{name}" if path else name: (table, name, original)
        for path, module in model.named_modules(remove_duplicate=False)
        for table in (compat.table(module, "parameters"), compat.table(module, "buffers"))
        for name, original in table.items()
    }
    by_original = {}
    for name, stand_in in stand_ins.items():
        original = places[name][2]
        # A target network keeps every weight in single precision.
        is_same_type = stand_in.dtype == original.dtype
        by_original[id(original)] = stand_in if is_same_type else stand_in.to(original.dtype)
    swaps = [place for place in places.values() if id(place[2]) in by_original]
    try:
        for table, name, original in swaps:
            table[name] = by_original[id(original)]
        result = function()
        return result, any(table[name] is not by_original[id(old)] for table, name, old in swaps)
    finally:
        for table, name, original in swaps:
            table[name] = original


def get_trainable(model: nn.Module) -> dict[str, bool]:
    """For each weight, and for the running statistics of each module that has any."""
    eval_mode(model)
    moving = {name: not vars(module).get(_IN_EVAL) for name, module in _with_buffers(model)}
    return {name: weight.requires_grad for name, weight in model.named_parameters()} | moving


def _with_buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    modules = model.named_modules()
    return ((f"{path}.buffers", m) for path, m in modules if compat.table(m, "buffers"))


def set_trainable(model: nn.Module, trainable: Mapping[str, bool]) -> None:
    for name, weight in model.named_parameters():
        weight.requires_grad_(trainable.get(name, weight.requires_grad))
    for name, module in _with_buffers(model):
        vars(module)[_IN_EVAL] = not trainable.get(name, not vars(module).get(_IN_EVAL))


def attribute_holders(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {path: vars(module) for path, module in model.named_modules()}


def attribute_slots(model: nn.Module, only_users: bool = False) -> Iterator[Slot]:
    """Each module's own attributes, the buffers that `state_dict` omits, and its extra state."""
    for path, module in model.named_modules():
        if only_users and is_library_code(type(module).__module__):
            continue
        prefix, attributes = f"{path}." if path else "", vars(module)
        for name in attributes:
            if name not in _BOOKKEEPING:
                yield Slot(prefix + name, attributes, name)
        for name, child in module.named_children():
            if is_stateless_module(child):
                yield Slot(prefix + name, compat.table(module, "children"), name)
        for name in sorted(compat.unsaved_buffers(module)):
            yield Slot(prefix + name, compat.table(module, "buffers"), name)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield Slot(prefix + _EXTRA_STATE, _ExtraState(module), None)


def traced_values(model: nn.Module) -> tuple[list[Any], list[Slot]]:
    """The modules, and the slots whose values a trace freezes."""
    slots = [slot for slot in attribute_slots(model) if slot.key is not None]
    for path, module in model.named_modules():
        for name in compat.FORWARD_HOOKS:
            slots.append(Slot(f"{path}.{name}".lstrip("."), vars(module), name))
    return list(model.modules()), slots


def is_stateless_module(value: Any) -> bool:
    """Whether it is one like an activation, which a user may swap for another."""
    return isinstance(value, nn.Module) and not any(compat.table(value, k) for k in compat.TABLES)


def is_plain_tensor(value: Any) -> bool:
    return type(value) is Tensor and not (value.requires_grad or value.is_sparse)


def assigned(old: Any, array: np.ndarray, model: nn.Module) -> Tensor:
    new = torch.from_numpy(np.array(array, order="C"))
    if not is_plain_tensor(old):
        return new.to(next(model.parameters()).device)
    new = new.to(old.device, old.dtype if old.is_floating_point() else new.dtype)
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return new
    if torch.equal(old, new):
        return old
    return old.copy_(new) if old.is_contiguous() else new


class _ExtraState:
    """A module's `get_extra_state` and `set_extra_state`, as a slot that holds bytes."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getitem__(self, _: None) -> np.ndarray:
        return _as_bytes(self._module.get_extra_state())

    def __setitem__(self, _: None, data: np.ndarray) -> None:
        self._module.set_extra_state(_from_bytes(data))


def _as_bytes(state: Any) -> np.ndarray:
    torch.save(state, file := io.BytesIO())
    return np.frombuffer(file.getvalue(), np.uint8)


def _from_bytes(data: np.ndarray) -> Any:
    with torch.serialization.safe_globals(_NUMPY_TYPES):
        return torch.load(io.BytesIO(data.tobytes()), "cpu", weights_only=True)


def check_extra_state(model: nn.Module) -> None:
    for path, holder, key in attribute_slots(model):
        if key is None:
            try:
                _from_bytes(holder[key])
            except (pickle.PickleError, AttributeError, TypeError) as error:
                raise ConfigError(
                    f"{type(model).__name__}'s {path} could not be restored from a checkpoint. "
                    "Have get_extra_state give only tensors, arrays, numbers and text, in "
                    "dictionaries and lists."
                ) from error


def adopt_modes(model: nn.Module) -> None:
    """Puts a new model in eval mode, and remembers the modules that its author had put there."""
    for module in model.modules():
        vars(module)[_IN_EVAL] = not module.training
    model.eval()


def eval_mode(model: nn.Module) -> None:
    """Puts it back in eval mode. A module that was put in training mode no longer stays out."""
    if training := [module for module in model.modules() if module.training]:
        for module in () if model.training else training:
            vars(module)[_IN_EVAL] = False
        model.eval()


@contextlib.contextmanager
def training_mode(model: nn.Module) -> Iterator[None]:
    """Dropout stays off, and so does whatever is frozen or was made in eval mode."""
    eval_mode(model)
    model.train()
    for module in model.modules():
        weights = list(module.parameters())
        if weights and not any(weight.requires_grad for weight in weights):
            module.eval()
        elif isinstance(module, _DROPOUTS) or vars(module).get(_IN_EVAL):
            module.training = False
    try:
        yield
    finally:
        model.eval()
