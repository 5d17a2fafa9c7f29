"""PyTorch's side of `ModelState`: a model's buffers, attributes and modes."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.backends.torch import compat, devices, weights
from rollflow.backends.torch.compat import FORWARD_HOOKS
from rollflow.core.arrays import to_numpy
from rollflow.core.errors import ConfigError
from rollflow.models.attributes import ATTRIBUTE
from rollflow.models.python_values import PythonValues
from rollflow.models.state import Slot, is_library_code

_IN_EVAL = "_rollflow_in_eval"
_BOOKKEEPING = {*vars(nn.Module()), "_rollflow_added", "_rollflow_views", _IN_EVAL}
_BOOKKEEPING.update(compat.RNN_CACHES)
_DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)
_NUMPY_TYPES: list[Any] = [
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLefd"},
    np.zeros(1).__reduce__()[0],
    np.float64(0).__reduce__()[0],
]


def as_weights(given: Mapping[str, Any]) -> Mapping[str, Any]:
    converted: dict[str, Any] = {}
    for name, value in given.items():
        if str(name).endswith(weights.EXTRA_STATE) and not name.startswith(ATTRIBUTE):
            converted[f"{ATTRIBUTE}array.{name.removeprefix('module.')}"] = _as_bytes(value)
        else:
            converted[name] = weights.stored(value) if isinstance(value, Tensor) else value
    return converted


def has_buffers(model: nn.Module) -> bool:
    return next(model.buffers(), None) is not None


def get_buffers(model: nn.Module) -> dict[str, np.ndarray]:
    names = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    own = weights.shapes(model) if names else {}
    return {name: to_numpy(own[name]).copy() for name in own if name in names}


def get_trainable(model: nn.Module) -> dict[str, bool]:
    """Covers each weight, and the running statistics of each module that has any."""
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
    """Also yields stateless children, the buffers that `state_dict` omits, and extra state."""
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
            yield Slot(prefix + weights.EXTRA_STATE, _ExtraState(module), None)


def watch_values(
    model: nn.Module, device: torch.device, run: Callable[[], Any], env: Any = None
) -> PythonValues:
    """Calls `run` with no lasting effect, and returns the Python values that a trace freezes.

    They are the model's, and those of a `PureEnv` that `run` steps.
    """

    def find() -> tuple[list[Any], list[Slot]]:
        slots = [slot for slot in attribute_slots(model) if slot.key is not None]
        for path, module in model.named_modules():
            slots += [Slot(f"{path}.{n}".lstrip("."), vars(module), n) for n in FORWARD_HOOKS]
        if env is None:
            return list(model.modules()), slots
        settings = vars(env).keys() - {"state", "_np_random", "_np_random_seed"}
        slots += [Slot(f"env.{name}", vars(env), name) for name in sorted(settings)]
        return [*model.modules(), env], slots

    buffers = get_buffers(model)
    with devices.generators_kept(device):
        values = PythonValues(find, run)
    weights.write(model, buffers)
    return values


def is_stateless_module(value: Any) -> bool:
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
    """Raises `ConfigError` if a checkpoint could not restore some module's extra state."""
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
    """A module that the user has put in training mode on its own is thawed from now on."""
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
        is_trained = [weight.requires_grad for weight in module.parameters()]
        if is_trained and not any(is_trained):
            module.eval()
        elif isinstance(module, _DROPOUTS) or vars(module).get(_IN_EVAL):
            module.training = False
    try:
        yield
    finally:
        model.eval()


@contextlib.contextmanager
def rnns_differentiable(model: nn.Module) -> Iterator[None]:
    """cuDNN has no backward pass for an RNN in eval mode, so this runs one in training mode.

    Its dropout is off meanwhile, so it computes the same.
    """
    dropouts: dict[nn.Module, float] = {}

    def before(rnn: Any, *_: Any) -> None:
        if not rnn.training:
            dropouts[rnn], rnn.training, rnn.dropout = rnn.dropout, True, 0.0

    def after(rnn: Any, *_: Any) -> None:
        if rnn in dropouts:
            rnn.training, rnn.dropout = False, dropouts.pop(rnn)

    with contextlib.ExitStack() as hooks:
        for rnn in (module for module in model.modules() if isinstance(module, nn.RNNBase)):
            hooks.enter_context(rnn.register_forward_pre_hook(before))
            hooks.enter_context(rnn.register_forward_hook(after, always_call=True))
        yield
