"""Running a model without gradients: eagerly, in C, or as a CUDA graph."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollflow.backends.torch import compat
from rollflow.backends.torch.change_detection import ModelSnapshot
from rollflow.backends.torch.compiled import Compiled, check_agreement, copies, suits_c, tracing
from rollflow.backends.torch.devices import device_of, dtype_for, is_accelerator
from rollflow.backends.torch.fx_graphs import FxGraph
from rollflow.backends.torch.native.program import Program
from rollflow.backends.torch.native.tracing import Trace
from rollflow.backends.torch.state import watch_values
from rollflow.core.arrays import is_tensor, to_device, to_numpy
from rollflow.core.nests import Nest, leaves, map_leaves, with_leaves
from rollflow.learning.compile_schedule import MOST_COMPILATIONS
from rollflow.learning.minibatches import tensor_dtype
from rollflow.learning.trace_cache import TraceCache

Function = Callable[..., list[Tensor]]

# Only the shapes that come again and again are those of sampling.
_CALLS_BEFORE_A_GRAPH = 16
_MOST_SHAPES = 4


def to_tensors(arrays: Nest, model: nn.Module) -> Nest:
    """Makes copies, so that a model which works in place cannot change a stored observation."""
    device = device_of(model)

    def copied(array: Any) -> Tensor:
        if is_tensor(array):
            return array.to(device, dtype_for(array), copy=True)
        return to_device(array.astype(tensor_dtype(array.dtype), copy=False), device)

    return map_leaves(copied, arrays)


@torch.no_grad()
def run_eagerly(run: Callable[..., Any], model: nn.Module, given: Nest) -> tuple[Any, ...]:
    """Returns `run(model, given)`: as arrays if it is given arrays, and else as tensors."""
    results = run(model, to_tensors(given, model))
    return tuple(results if is_tensor(leaves(given)[0]) else map_leaves(to_numpy, list(results)))


class _InC(Compiled):
    """A function that returns nothing, and leaves its results in its inputs."""

    def __init__(self, function: Function, inputs: Sequence[Tensor], threads: int) -> None:
        examples, own = copies(inputs), copies(inputs)
        with tracing(inputs[0].device):
            trace = Trace(function, examples)
        program = Program(trace, examples)
        program.bind(own)
        with tracing(inputs[0].device):
            program.run()
        check_agreement(*([tensor.numpy() for tensor in each] for each in (own, examples)))
        program.bind(inputs)
        self._watch(trace.outside)
        self.run: Callable[[], Any] = functools.partial(program.run, threads)


class _OnAGpu(Compiled):
    def __init__(self, function: Function, inputs: Sequence[Tensor], with_inductor: bool) -> None:
        with tracing(inputs[0].device):
            graph = FxGraph(function, inputs)
            self.run: Callable[[], Any] = functools.partial(graph.compiled(with_inductor), *inputs)
        self._watch(graph.outside)


class CompiledCalls:
    """Compiled functions that run a model and perhaps step a `PureEnv`. They follow changes."""

    def __init__(self, model: nn.Module, env: Any = None) -> None:
        self._model, self._env = model, env
        self._snapshot = ModelSnapshot(model)
        self._compiled: TraceCache[Any] = TraceCache("Sampling runs")
        self._compiled.unsteady = "a Python value keeps changing; change a tensor in place instead"

    def get(
        self,
        key: Hashable,
        function: Function,
        inputs: Sequence[Tensor],
        with_inductor: bool = False,
        threads: int = 1,
    ) -> Callable[[], Any] | None:
        """Returns `function` bound to `inputs`, compiling it if need be, or None to run eagerly.

        A key always comes with the same inputs, and a function that does the same.
        """
        traces, device = self._compiled.traces, inputs[0].device
        if self._snapshot.has_changed() or any(map(Compiled.is_stale, traces.values())):
            self._snapshot = ModelSnapshot(self._model)
            traces.clear()
        self._compiled.clear_if_stale()
        on_gpu = is_accelerator(device)
        key = key, on_gpu and with_inductor
        if key not in traces and (on_gpu or suits_c(self._model)) and compat.has_hook_tables():

            def try_it() -> None:
                function(*copies(inputs))

            if self._env and not self._compiled.untraceable:
                with tracing(device):
                    self._compiled.untraceable = self._env.why_impure(try_it)
            watch = functools.partial(watch_values, self._model, device, try_it, self._env)
            kind: Any = _OnAGpu if on_gpu else _InC
            build = functools.partial(kind, function, inputs, with_inductor if on_gpu else threads)
            self._compiled.add(lambda: key, watch, build, MOST_COMPILATIONS)
        return traces[key].run if key in traces else None


class GraphRunner:
    """Like `run_eagerly`, but on a GPU it replays a CUDA graph for arrays of the usual shapes."""

    def __init__(self, run: Callable[..., Any], model: nn.Module) -> None:
        self._run, self._model = run, model
        self._calls: Counter[Hashable] = Counter()
        self._inputs: dict[Hashable, list[Tensor]] = {}
        self._compiled = CompiledCalls(model)

    def __call__(self, given: Nest) -> tuple[Any, ...]:
        arrays, device = leaves(given), device_of(self._model)
        if is_accelerator(device) and not is_tensor(arrays[0]):
            key = device, *((array.shape, array.dtype) for array in arrays)
            self._calls[key] += 1
            if self._calls[key] == _CALLS_BEFORE_A_GRAPH and len(self._inputs) < _MOST_SHAPES:
                self._inputs[key] = to_tensors(arrays, self._model)
            if key in self._inputs and (results := self._replay(key, given)):
                return results
        return run_eagerly(self._run, self._model, given)

    @torch.no_grad()
    def _replay(self, key: Hashable, given: Nest) -> tuple[Any, ...] | None:
        def function(*tensors: Tensor) -> list[Tensor]:
            results = self._run(self._model, with_leaves(given, list(tensors)))
            self._are_none = [result is None for result in results]
            return [result for result in results if result is not None]

        inputs = self._inputs[key]
        if (call := self._compiled.get(key, function, inputs)) is None:
            return None
        for tensor, array in zip(inputs, to_tensors(leaves(given), self._model), strict=True):
            tensor.copy_(array)
        results = map(to_numpy, call())
        return tuple(None if is_none else next(results) for is_none in self._are_none)
