"""Runs a function once, and records each operator with the memory that it reads and writes.

A tensor is recorded as a strided view of a buffer. So views need no operator of their own, and an
in-place operator is an ordinary write.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rollflow.backends.torch import compat
from rollflow.backends.torch.native.decompositions import DECOMPOSITIONS

_READS_VALUES = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.data_ptr}
_READS_VALUES |= {Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__}
_READS_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class View(NamedTuple):
    """Where a tensor's elements are. The offset and strides count elements."""

    buffer: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        own = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))


class Call(NamedTuple):
    """One ATen operator, with a `View` in place of each tensor."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[View | None]
    mutates: bool

    @property
    def name(self) -> str:
        """Without its overload, or the underscore of an in-place operator."""
        return self.function.__name__.partition(".")[0].removesuffix("_")

    def inputs(self) -> list[View]:
        return _find(View, (self.args, self.kwargs))


def _find(kind: type, value: Any) -> list[Any]:
    found: list[Any] = []
    map_arguments(found.append, kind, value)
    return found


def map_arguments(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """Applies `function` to each `kind` in nested arguments."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: map_arguments(function, kind, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_arguments(function, kind, item) for item in value)
    return value


class Trace:
    """The calls that `function(*examples)` makes. It may change the examples in place.

    The first buffers are the examples'. Those in `captured` are of tensors that the function found
    elsewhere, which `outside` holds, and the rest are temporary.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], examples: list[Tensor]) -> None:
        if (make_mode := compat.dispatch_mode()) is None:
            raise RuntimeError("this PyTorch cannot record its operators")
        self.calls: list[Call] = []
        self.storages = [example.untyped_storage() for example in examples]
        self.captured: list[int] = []
        self._buffers = {storage.data_ptr(): index for index, storage in enumerate(self.storages)}
        self._mode = make_mode(self._record)
        with WithoutValues() as functions, self._mode, _without_onednn():
            results = function(*examples)
        self.outputs = [self._view(result) for result in results]
        self.results = results
        addresses = {self.storages[buffer].data_ptr() for buffer in self.captured}
        used = functions.tensors.values()
        self.outside = [t for t in used if t.untyped_storage().data_ptr() in addresses]

    def _view(self, tensor: Tensor, is_new: bool = False) -> View:
        if (
            not tensor.is_cpu
            or tensor.layout != torch.strided
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            raise RuntimeError("it uses a tensor that is not a dense one on the CPU")
        storage = tensor.untyped_storage()
        buffer = self._buffers.setdefault(storage.data_ptr(), len(self.storages))
        if buffer == len(self.storages):
            self.storages.append(storage)  # Held, so that no address is used twice.
            if not is_new:
                self.captured.append(buffer)
        offset = int(tensor.storage_offset())
        return View(buffer, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def _record(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__.removesuffix(".default")
        with self._mode:
            result = DECOMPOSITIONS.get(name, function.decompose)(*args, **kwargs)
        if result is not NotImplemented:
            return result
        _check_is_static(function, args)
        views, named_views = map_arguments(self._view, Tensor, (tuple(args), dict(kwargs)))
        changes_values = torch.Tag.inplace_view not in function.tags
        written = compat.written_arguments(function) if changes_values else []
        call = Call(function, views, named_views, [], bool(written))
        named = compat.named_arguments(function, views, named_views) if written else {}
        if any(view.buffer in self.captured for view in _find(View, [named[n] for n in written])):
            raise RuntimeError("it changes a tensor that is no weight or buffer of the model")
        known = len(self.storages)
        result = function(*args, **kwargs)
        for part in result if isinstance(result, list | tuple) else [result]:
            call.outputs.append(self._view(part, True) if isinstance(part, Tensor) else None)
        makes_values = len(self.storages) > known and call.name not in _UNINITIALISED
        if call.mutates or makes_values:
            self.calls.append(call)
        return result


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    """Its LSTM returns fewer tensors when it runs again without gradients."""
    onednn: Any = torch.backends.mkldnn
    before, onednn.enabled = onednn.enabled, False
    try:
        yield
    finally:
        onednn.enabled = before


def _check_is_static(function: Any, args: Any) -> None:
    """Refuses an operator after which shapes or Python values would depend on the data."""
    name = function.__name__
    if name == "index.Tensor":
        is_dynamic = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    else:
        dynamic = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        is_dynamic = not dynamic.isdisjoint(function.tags) or name.startswith(("resize", "set_"))
    if is_dynamic:
        raise RuntimeError(f"it depends on a tensor's values, through {name}")


class WithoutValues(TorchFunctionMode):
    """Refuses the ways of reading a tensor that no operator would show. Keeps those it sees."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        self.tensors |= {id(tensor): tensor for tensor in _find(Tensor, given)}
        lists = (value for value in given if isinstance(value, list | tuple))
        if func in _READS_VALUES or (func in _READS_LISTS and _find(Tensor, [*map(list, lists)])):
            raise RuntimeError(f"it depends on a tensor's values, through {func.__name__}")
        if func is torch.nn.functional.one_hot:
            return _one_hot(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """PyTorch's own reads the values to check them. Here the indexing does that."""
    if num_classes < 0:
        raise RuntimeError("it depends on a tensor's values, through one_hot without num_classes")
    blank = tensor.new_zeros((*tensor.shape, num_classes))
    return blank.scatter_add_(-1, tensor[..., None], torch.ones_like(blank))
