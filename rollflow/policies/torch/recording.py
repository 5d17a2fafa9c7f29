"""Choosing actions with a user's model in NumPy, by recording what it does and replaying that.

On a few rows, PyTorch spends several times as long as NumPy on each operation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from rollflow.core.nests import Nest, leaves, with_leaves
from rollflow.core.notices import logger
from rollflow.policies.minibatches import tensor_dtype
from rollflow.policies.model_calls import ModelCalls
from rollflow.policies.torch.numpy_kernels import KERNELS
from rollflow.policies.torch.watching import PythonState, Structure

_MOST_SHAPES = 256


class _Call(NamedTuple):
    kernel: Callable[..., Any]
    reads: list[int]
    writes: int


class _Tape(TorchDispatchMode):
    """Every value has a slot: the inputs, then constants, weights and results as they come."""

    def __init__(self, inputs: list[Tensor], weights: list[Tensor]) -> None:
        super().__init__()
        self.slots: list[Any] = [t.numpy() for t in inputs] + [w.detach().numpy() for w in weights]
        self.calls: list[_Call] = []
        self._of_weights = range(len(inputs), len(self.slots))
        self._tensors = [*inputs, *weights]  # Held, so that no id can be used again.
        self._places = {id(tensor): place for place, tensor in enumerate(self._tensors)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first recording would import Dynamo, which takes a second.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.removesuffix(".default")
        if name not in KERNELS:
            raise NotImplementedError(f"it uses {name}")
        kernel, keywords = KERNELS[name], kwargs or {}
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


def _record(model: nn.Module, obs: Nest, weights: list[Tensor]) -> Callable[[list[Any]], Any]:
    inputs = [torch.tensor(leaf) for leaf in leaves(obs)]
    tape = _Tape(inputs, weights)
    with torch.no_grad(), tape:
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


class Recorder:
    """Gives a model's outputs from its weights of now, for as long as that can be relied on."""

    def __init__(self, model: nn.Module, example: Nest, eagerly: Callable[[Nest], Any]) -> None:
        self._model, self._example, self._eagerly = model, example, eagerly
        self._replays: dict[int, Callable[[list[Any]], Any]] = {}
        self._has_stopped = False
        self._note_the_model()

    def _note_the_model(self) -> None:
        self._replays.clear()
        self._weights = [*self._model.parameters(), *self._model.buffers()]
        self._structure, self._places = Structure(self._model), self._find()
        self._python_state = PythonState(self._model)

    def is_ready(self) -> bool:
        """To be asked before each fragment, since users change a model between them."""
        if self._has_stopped or _has_users_hooks(self._model):
            return False
        if self._replays and (changed := self._python_state.changed()):
            self.stop(f"its {changed} changes")
        elif not self._replays or self._structure.has_changed() or self._places != self._find():
            self._note_the_model()
            self._replay_for([_as_model_takes(leaf) for leaf in leaves(self._example)])
        return not self._has_stopped

    def _find(self) -> list[Any]:
        return [self._model.training, *(weight.data_ptr() for weight in self._weights)]

    def stop(self, reason: str) -> None:
        self._has_stopped = True
        self._replays.clear()
        logger.info("The model chooses actions in PyTorch, which is slower: %s.", reason)

    def __call__(self, obs: Nest) -> np.ndarray:
        arrays = [_as_model_takes(leaf) for leaf in leaves(obs)]
        replay = self._replays.get(len(arrays[0])) or self._replay_for(arrays)
        return replay(arrays) if replay else self._eagerly(obs)[0]

    def _replay_for(self, arrays: list[np.ndarray]) -> Any:
        if self._has_stopped:
            return None
        if len(self._replays) >= _MOST_SHAPES:
            self._replays.clear()
        try:
            replay = _record(self._model, with_leaves(self._example, arrays), self._weights)
        except Exception as error:  # If the model is at fault, running it eagerly will say so.
            return self.stop(str(error).partition("\n")[0])
        if changed := self._python_state.changed():
            return self.stop(f"its {changed} changes")
        self._replays[len(arrays[0])] = replay
        return replay


def _as_model_takes(leaf: np.ndarray) -> np.ndarray:
    return np.asarray(leaf, tensor_dtype(leaf.dtype))


def _has_users_hooks(model: nn.Module) -> bool:
    """They expect to be called at every step."""
    hooks = (
        h
        for m in model.modules()
        for d in (m._forward_hooks, m._forward_pre_hooks)
        for h in d.values()
    )
    return any(not isinstance(getattr(hook, "__self__", None), ModelCalls) for hook in hooks)
