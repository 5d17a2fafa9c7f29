"""Choosing actions with a user's model in NumPy, by recording what it does and replaying that.

On a few rows, PyTorch spends several times as long as NumPy on each operation.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.backends.torch import compat
from rollflow.backends.torch.devices import device_of, is_accelerator
from rollflow.backends.torch.inference import GraphRunner
from rollflow.backends.torch.numpy_kernels import KERNELS
from rollflow.core.nests import Nest, leaves, with_leaves
from rollflow.core.notices import logger
from rollflow.learning.minibatches import tensor_dtype
from rollflow.models.calls import ModelCalls, run_once

_PLAIN = int, float, str, np.generic, np.ndarray


class _Call(NamedTuple):
    kernel: Callable[..., Any]
    reads: list[int]
    writes: int


class _Tape:
    """Records operators as NumPy calls. Each input, weight, constant and result has a slot."""

    def __init__(self, inputs: list[Tensor], weights: list[Tensor]) -> None:
        self.slots: list[Any] = [t.numpy() for t in inputs] + [w.detach().numpy() for w in weights]
        self.calls: list[_Call] = []
        self._of_weights = range(len(inputs), len(self.slots))
        self._tensors = [*inputs, *weights]  # Held, so that no id can be used again.
        self._places = {id(tensor): place for place, tensor in enumerate(self._tensors)}

    def record(self, func: Any, args: Any, keywords: dict[str, Any]) -> Any:
        """Runs one of PyTorch's operators, and records its NumPy kernel."""
        name = func.__name__.removesuffix(".default")
        if name not in KERNELS:
            raise NotImplementedError(f"it uses {name}")
        kernel = KERNELS[name]
        call = (lambda *given: kernel(*given, **keywords)) if keywords else kernel
        place = self._add(call, [self.place_of(argument) for argument in args])
        if name == "t" and self._places[id(args[0])] in self._of_weights:
            self.calls.pop()  # A view of a weight follows it, so it need not be made again.
        result = func(*args, **keywords)
        if isinstance(result, Tensor):
            self._name(result, place)
        else:
            for index, part in enumerate(result):
                self._name(part, self._add(lambda parts, at=index: parts[at], [place]))
        return result

    def place_of(self, value: Any) -> int:
        if isinstance(value, Tensor):
            if id(value) not in self._places:
                raise NotImplementedError("it reads a tensor that is no weight or buffer")
            return self._places[id(value)]
        if isinstance(value, list) and any(isinstance(part, Tensor) for part in value):
            return self._add(lambda *parts: parts, [self.place_of(part) for part in value])
        self.slots.append(value)
        return len(self.slots) - 1

    def _add(self, kernel: Callable[..., Any], reads: list[int]) -> int:
        self.slots.append(kernel(*(self.slots[place] for place in reads)))
        self.calls.append(_Call(kernel, reads, len(self.slots) - 1))
        return len(self.slots) - 1

    def _name(self, tensor: Tensor, place: int) -> None:
        self._tensors.append(tensor)
        self._places[id(tensor)] = place


def _record(model: nn.Module, obs: Nest, modules: list[nn.Module]) -> Callable[[list[Any]], Any]:
    """Runs the model once, and returns a function that repeats that on other observations."""
    inputs = [torch.tensor(leaf) for leaf in leaves(obs)]
    tables = (compat.table(m, kind) for m in modules for kind in ("parameters", "buffers"))
    tape = _Tape(inputs, [t for table in tables for t in table.values() if t is not None])
    with torch.no_grad(), compat.dispatch_mode()(tape.record):
        outputs, _ = model({"obs": with_leaves(obs, inputs)})
    last, slots = tape.place_of(outputs), tape.slots
    if not np.allclose(slots[last], outputs.numpy(force=True), 1e-3, 1e-4, equal_nan=True):
        raise NotImplementedError("NumPy gives other outputs")
    needed, calls = {last}, list[_Call]()
    for call in reversed(tape.calls):  # Without those that only the value needs.
        if call.writes in needed:
            needed.update(call.reads)
            calls.insert(0, call)

    def replay(arrays: list[Any]) -> np.ndarray:
        slots[: len(arrays)] = arrays
        for kernel, reads, writes in calls:
            slots[writes] = kernel(*[slots[place] for place in reads])
        return np.array(slots[last], np.float32)

    return replay


def make_recorder(model: nn.Module) -> "Recorder | None":
    return Recorder(model) if compat.dispatch_mode() and compat.has_hook_tables() else None


class Recorder:
    """Replays a model in NumPy, recorded anew for each fragment, or on a GPU as a CUDA graph."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._reason: str | None = None
        self._on_a_gpu = GraphRunner(run_once, model)

    def for_a_fragment(self) -> Callable[[Nest], np.ndarray | None]:
        """Returns a function from observations to outputs. That gives None if it cannot replay."""
        if is_accelerator(device_of(self._model)):
            return lambda obs: self._on_a_gpu(obs)[0]
        replays: dict[int, Any] = {}

        def outputs(obs: Nest) -> np.ndarray | None:
            arrays = [np.asarray(leaf, tensor_dtype(leaf.dtype)) for leaf in leaves(obs)]
            if (rows := len(arrays[0])) not in replays:
                replays[rows] = self._replay_of(with_leaves(obs, arrays))
            return replays[rows] and replays[rows](arrays)

        return outputs

    def _replay_of(self, obs: Nest) -> Callable[[list[Any]], Any] | None:
        try:
            with _changes_undone(modules := list(self._model.modules())):
                if _has_users_hooks(modules):
                    raise NotImplementedError("it has forward hooks")
                return _record(self._model, obs, modules)
        except Exception as error:  # If the model is at fault, running it itself will say so.
            if self._reason is None:
                self._reason = str(error).partition("\n")[0]
                logger.info("The model acts in PyTorch, which is slower: %s.", self._reason)
            return None


@contextlib.contextmanager
def _changes_undone(modules: list[nn.Module]) -> Iterator[None]:
    """Undoes what the block does to the modules. Raises if a replay would have to do it too."""
    attributes: list[Any] = [(vars(module), dict(vars(module))) for module in modules]
    buffers = [(table := compat.table(module, "buffers"), dict(table)) for module in modules]
    try:
        yield
        changed = [n for now, old in buffers for n in now if now[n] is not old.get(n)]
        for now, old in attributes:
            changed += [n for n, x in now.items() if x is not old.get(n) and isinstance(x, _PLAIN)]
        if changed:
            raise NotImplementedError(f"it changes its {changed[0]}")
    finally:
        for now, old in (*attributes, *buffers):
            for name in now.keys() - old.keys():
                del now[name]
            now.update(old)


def _has_users_hooks(modules: list[nn.Module]) -> bool:
    """Whether a module has a forward hook of the user's, which has to run at every step."""
    hooks = (h for m in modules for name in compat.FORWARD_HOOKS for h in vars(m)[name].values())
    return any(not isinstance(getattr(hook, "__self__", None), ModelCalls) for hook in hooks)
