"""The default network's forward pass in C, which is faster than NumPy's on few rows and on many."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollflow.backends.torch import weights
from rollflow.backends.torch.native.program import Program
from rollflow.backends.torch.native.toolchain import NoCompiler
from rollflow.backends.torch.native.tracing import Trace
from rollflow.core.nests import Nest, leaves, with_leaves
from rollflow.core.notices import warn_once
from rollflow.learning.minibatches import capacity_for, tensor_dtype

_MOST_ROWS = 1024  # Their activations stay in the CPU's cache.
# Threads stay awake from one step's outputs to the next, but must be woken for a fragment's values.
_FEWEST_ROWS_FOR_THREADS = 1024, 8192


class CompiledForward:
    """One of a `DefaultModel`'s results, from arrays to an array: 0 its outputs, 1 its values.

    It is compiled for a number of rows in the first call with about so many. If that fails, calls
    return None. `threads` is the most that it uses, by default as many as PyTorch does.
    """

    def __init__(self, model: Any, result: int, threads: int | None) -> None:
        self._model, self._result = model, result
        self._threads = threads or torch.get_num_threads()
        self._has_failed = False
        self._passes: dict[int, _Pass] = {}

    def __call__(self, obs: Nest, arrays: dict[str, np.ndarray]) -> np.ndarray | None:
        """`arrays` is the model's `arrays()`, which is a new object once its weights have moved."""
        given = leaves(obs)
        count = len(given[0])
        rows = min(capacity_for(count), _MOST_ROWS)
        if (compiled := self._passes.get(rows) or self._compile(obs, rows)) is None:
            return None
        if compiled.arrays is not arrays:
            compiled.bind(arrays)
        threads = self._threads if count >= _FEWEST_ROWS_FOR_THREADS[self._result] else 1
        if count <= rows:
            return compiled(given, count, threads)
        parts = ([leaf[start : start + rows] for leaf in given] for start in range(0, count, rows))
        return np.concatenate([compiled(part, len(part[0]), threads) for part in parts])

    def _compile(self, obs: Nest, rows: int) -> "_Pass | None":
        try:
            if not self._has_failed:
                self._passes[rows] = _Pass(self._model, self._result, obs, rows)
        except NoCompiler:  # The learner reports it.
            self._has_failed = True
        except Exception as error:
            self._has_failed = True
            warn_once(f"The model acts in NumPy, which is slower: {error}.")
        return self._passes.get(rows)


class _Pass:
    """A program for up to so many rows, and the memory that it reads them from."""

    def __init__(self, model: Any, result: int, obs: Nest, rows: int) -> None:
        self._model, own = model, weights.added(model)
        self._inputs = [np.zeros((rows, *x.shape[1:]), tensor_dtype(x.dtype)) for x in leaves(obs)]
        self.arrays: Any = None

        def forward(*tensors: Tensor) -> list[Tensor]:
            batch = {"obs": with_leaves(obs, list(tensors[: len(self._inputs)]))}
            named = dict(zip(own, tensors[len(self._inputs) :], strict=True))
            return [model.network.run(named, batch, [])[result]]

        examples = [tensor.detach().clone() for tensor in self._tensors()]
        self._program = Program(Trace(forward, examples), examples)
        self._program.wait()

    def _tensors(self) -> list[Tensor]:
        return [*map(torch.from_numpy, self._inputs), *weights.added(self._model).values()]

    def bind(self, arrays: dict[str, np.ndarray]) -> None:
        self._program.bind(self._tensors())
        self.arrays = arrays

    def __call__(self, given: list[np.ndarray], count: int, threads: int) -> np.ndarray:
        for index, room in enumerate(self._inputs):
            room[:count] = given[index]
        self._program.run(threads)
        return self._program.outputs[0][:count].copy()
