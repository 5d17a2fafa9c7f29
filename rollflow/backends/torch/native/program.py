"""A traced function as C code, with the memory that it runs in."""

import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rollflow.backends.torch.native import fusion, toolchain
from rollflow.backends.torch.native.kernels import C_TYPES, Kernel
from rollflow.backends.torch.native.tracing import Call, Trace, View, map_arguments

_ALIGNMENT = 64
_MOST_THREADS = 8  # Each packs all of a product's second matrix, so more gain little.


class Program:
    """Does to its inputs what the trace's function did to its examples.

    The compiler starts at once, beside this process. `wait` and `bind` must come before `run`.
    """

    def __init__(self, trace: Trace, examples: Sequence[Tensor]) -> None:
        self._layouts = [_layout(example) for example in examples]
        self._captured = {buffer: trace.storages[buffer] for buffer in trace.captured}
        external = {*range(len(examples)), *trace.captured}
        kept = external | {view.buffer for view in trace.outputs}
        nodes = fusion.schedule(trace.calls, kept)
        stored = fusion.stored_buffers(nodes, kept)

        sizes = {buffer: trace.storages[buffer].nbytes() for buffer in stored - external - {-1}}
        self._places, total = _allocate(nodes, sizes, kept)
        self._arena = torch.zeros(total, dtype=torch.uint8).untyped_storage()
        self._pointers = np.zeros(len(trace.storages), np.uintp)
        for buffer, place in self._places.items():
            self._pointers[buffer] = self._arena.data_ptr() + place

        constants: list[float] = []
        source, self._parts = _write_source(nodes, stored, constants)
        self._constants = np.array(constants, np.float64)
        self._library = toolchain.start_building(source)
        self._output_views = trace.outputs
        self._addresses: list[int] = []
        self.torch_calls = [part for part in self._parts if isinstance(part, Call)]
        """The calls that are left to PyTorch."""

    def wait(self) -> None:
        """Waits for the compiler. Raises `RuntimeError` if that has failed."""
        self._library.result()

    def run(self, threads: int = 1) -> None:
        """Runs on the inputs of the last `bind`, and overwrites `outputs` with the results.

        Those are the same for any number of `threads`.
        """
        for step in self._steps:
            if step(min(threads, _MOST_THREADS)):
                raise IndexError("An index is out of range, in a gather or a scatter.")

    def _addresses_of(self, inputs: Sequence[Tensor]) -> list[int]:
        return [*map(Tensor.data_ptr, inputs), *(s.data_ptr() for s in self._captured.values())]

    def bind(self, inputs: Sequence[Tensor]) -> None:
        """Makes `run` work on these tensors. That costs little if they are the last ones again."""
        if (addresses := self._addresses_of(inputs)) == self._addresses:
            return
        if [_layout(tensor) for tensor in inputs] != self._layouts:
            raise ValueError("A compiled step was given tensors of other shapes than it expects.")
        # Held, so that no other tensor can appear at one of these addresses.
        self._inputs = [tensor.detach() for tensor in inputs]
        self._addresses = addresses
        self._pointers[[*range(len(inputs)), *self._captured]] = self._addresses
        tables = [ctypes.c_void_p(array.ctypes.data) for array in (self._pointers, self._constants)]
        library = self._library.result()
        self._steps = [
            functools.partial(library[part], *tables)
            if isinstance(part, str)
            else self._bound(part)
            for part in self._parts
        ]
        self.outputs = [self._tensor(view).numpy() for view in self._output_views]

    def _tensor(self, view: View) -> Tensor:
        if view.buffer < len(self._inputs):
            given = self._inputs[view.buffer]
            storage, start = given.untyped_storage(), given.storage_offset() * given.element_size()
        else:
            storage = self._captured.get(view.buffer, self._arena)
            start = self._places.get(view.buffer, 0)
        offset = start // view.dtype.itemsize + view.offset
        return torch.empty(0, dtype=view.dtype).set_(storage, offset, view.shape, view.strides)

    def _bound(self, call: Call) -> Callable[[int], None]:
        """Returns a function that has PyTorch make the call, on this program's memory."""
        args, kwargs, outputs = map_arguments(
            self._tensor, View, (call.args, call.kwargs, call.outputs)
        )

        def run(threads: int) -> None:
            result = call.function(*args, **kwargs)
            parts = result if isinstance(result, list | tuple) else [result]
            for output, part in zip(outputs, parts, strict=True):
                if output is not None and output.data_ptr() != part.data_ptr():
                    output.copy_(part)

        return run


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _allocate(
    nodes: list[fusion.Node], sizes: dict[int, int], kept: set[int]
) -> tuple[dict[int, int], int]:
    """Returns each buffer's offset and the total size. Reuse keeps the work in the CPU's cache."""
    last_use = {view.buffer: node for node in nodes for view in node.views}
    places: dict[int, int] = {}
    free: defaultdict[int, list[int]] = defaultdict(list)
    total = 0
    for node in [*nodes, None]:
        used = sorted(sizes.keys() & ({view.buffer for view in node.views} if node else kept))
        for buffer in used:
            if buffer not in places:
                if not free[size := sizes[buffer]]:
                    free[size].append(total)
                    total += (size // _ALIGNMENT + 1) * _ALIGNMENT
                places[buffer] = free[size].pop()
        for buffer in used:
            if buffer not in kept and last_use[buffer] is node:
                free[sizes[buffer]].append(places[buffer])
    return places, total


def _write_source(
    nodes: list[fusion.Node], stored: set[int], constants: list[float]
) -> tuple[str, list[str | Call]]:
    """Returns the C source, and in order the names of its entry points and PyTorch's calls."""
    names: dict[str, str] = {}  # Kernels with the same text, as in equal layers, are compiled once.
    entry_points: list[str] = []
    parts: list[str | Call] = []

    def invocation(node: fusion.Node) -> str:
        first_constant = len(constants)
        kernel = (
            node.code
            if isinstance(node.code, Kernel)
            else fusion.fused_kernel(node, stored, constants)
        )
        types = [C_TYPES[view.dtype] for view in kernel.views]
        parameters = "".join(f", {kind} *v{n}" for n, kind in enumerate(types))
        signature = f"(const f64 *constants, i64 part, i64 parts{parameters})"
        text = f"{signature} {{\n{kernel.body}\nreturn 0;\n}}\n"
        name = names.setdefault(text, f"kernel{len(names)}")
        views = zip(types, kernel.views, strict=True)
        pointers = "".join(f", ({kind} *)p[{view.buffer}] + {view.offset}" for kind, view in views)
        call = f"{name}(constants + {first_constant}, part, parts{pointers})"
        return f"SPLIT({call})" if kernel.is_split else call

    for in_pytorch, run in itertools.groupby(nodes, lambda node: isinstance(node.code, Call)):
        if in_pytorch:
            parts += [cast(Call, node.code) for node in run]
            continue
        parts.append(name := f"part{len(entry_points)}")
        invocations = "\n|| ".join(map(invocation, run))
        entry_points.append(
            f"int {name}(void **p, const f64 *constants, int threads) {{\n"
            "const i64 part = 0, parts = 1;\n"
            "unsigned mode = FLOAT_MODE(); SET_FLOAT_MODE(mode | FLUSH_TO_ZERO);\n"
            f"int failed = {invocations};\n"
            "SET_FLOAT_MODE(mode); return failed;\n}\n"
        )
    kernels = [f"KERNEL int {name}{text}" for text, name in names.items()]
    return "".join(kernels + entry_points), parts
