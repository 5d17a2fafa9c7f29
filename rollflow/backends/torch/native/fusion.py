"""Orders a trace's calls, drops those that nothing needs, and merges pointwise loops."""

import math
from collections import Counter
from collections.abc import Iterable

import torch

from rollflow.backends.torch.native.kernels import (
    C_TYPES,
    Kernel,
    Pointwise,
    loops,
    lower,
    vectorised,
)
from rollflow.backends.torch.native.tracing import Call, View

_SMALLEST_SPLIT_LOOP = 2**15
# Every call that PyTorch makes counts as writing this, which keeps random draws in their order.
_GENERATOR = View(-1, torch.uint8, 0, (), ())


def _squeezed(view: View) -> View:
    axes = [axis for axis, size in enumerate(view.shape) if size != 1]
    shape, strides = (tuple(values[a] for a in axes) for values in (view.shape, view.strides))
    return view._replace(shape=shape, strides=strides)


class Node:
    """One kernel, one call of PyTorch, or pointwise statements that share a loop."""

    def __init__(self, call: Call) -> None:
        self.code = lower(call) or call
        self.statements: list[Pointwise] = []
        if isinstance(code := self.code, Pointwise):
            operands = {
                key: (_squeezed(value) if isinstance(value, View) else value, dtype)
                for key, (value, dtype) in code.operands.items()
            }
            self.statements.append(Pointwise(_squeezed(code.output), code.expression, operands))
            reads = [value for value, _ in operands.values() if isinstance(value, View)]
            writes = [self.statements[0].output]
        elif isinstance(code, Kernel):
            reads, writes = list(code.views[not call.mutates :]), [code.views[0]]
        else:
            # All its arguments count as written: batch norm writes some without declaring it.
            reads = call.inputs()
            writes = [_GENERATOR, *reads, *filter(None, call.outputs)]
        self.views = {*reads, *writes} - {_GENERATOR}
        self.reads = {view.buffer for view in reads}
        self.writes = {view.buffer for view in writes}

    def shared_buffers(self, other: "Node") -> set[int]:
        """The buffers that make the order of the two matter."""
        return self.writes & (other.reads | other.writes) | self.reads & other.writes

    def absorb(self, later: "Node") -> bool:
        """Appends its statements, if each element then depends only on the same element."""
        if not (self.statements and later.statements):
            return False
        if self.statements[0].output.shape != later.statements[0].output.shape:
            return False
        views, shared = self.views | later.views, self.shared_buffers(later)
        if sum(view.buffer in shared for view in views) > len(shared):
            return False
        self.statements += later.statements
        self.views, self.reads, self.writes = (
            views,
            self.reads | later.reads,
            self.writes | later.writes,
        )
        return True


def schedule(calls: Iterable[Call], kept: set[int]) -> list[Node]:
    """Returns nodes that leave in the `kept` buffers what the calls would."""
    needed, live = {*kept, _GENERATOR.buffer}, []
    for node in reversed([Node(call) for call in calls]):
        if node.writes & needed:
            needed |= node.reads
            live.append(node)
    nodes: list[Node] = []
    for node in reversed(live):
        places = reversed(range(len(nodes)))
        last = next((place for place in places if nodes[place].shared_buffers(node)), -1)
        if not any(other.absorb(node) for other in nodes[max(last, 0) :]):
            # A scalar goes as early as it can, so that it does not part two loops that could merge.
            is_scalar = all(math.prod(view.shape) == 1 for view in node.views)
            nodes.insert(last + 1 if is_scalar else len(nodes), node)
    return nodes


def fused_kernel(node: Node, stored: set[int], constants: list[float]) -> Kernel:
    """One loop for a node's statements. Only the `stored` buffers are written to memory.

    Floats are appended to `constants` and read from there, so that runs which differ only in their
    settings share one library.
    """
    reads: list[View] = []
    latest: dict[View, str] = {}
    before: list[str] = []
    body = []
    for number, (output, expression, operands) in enumerate(node.statements):
        fields = {}
        for key, (value, dtype) in operands.items():
            if isinstance(value, View):
                if value not in latest:
                    latest[value] = f"in{len(reads)}"
                    reads.append(value)
                text = latest[value]
            elif isinstance(value, float):
                text = f"c{len(before)}"
                before.append(f"const f64 {text} = constants[{len(before)}];")
                constants.append(value)
            else:
                text = f"{int(value)}LL"
            fields[key] = _cast(text, dtype)
        latest[output] = f"t{number}"
        result = _cast(expression.format(**fields), output.dtype)
        body.append(f"{_local_type(output.dtype)} t{number} = {result};")

    outputs = dict.fromkeys(statement.output for statement in node.statements)
    writes = [view for view in outputs if view.buffer in stored]
    views = [*writes, *reads]
    headers, indices = loops(views[0].shape, [view.strides for view in views])
    loads: list[str] = []
    for number, view in enumerate(reads):
        place = len(writes) + number
        load = f"{_local_type(view.dtype)} in{number} = v{place}[{indices[place]}];"
        (before if indices[place] == "0" else loads).append(load)
    stores = [f"v{n}[{indices[n]}] = {latest[view]};" for n, view in enumerate(writes)]
    size = math.prod(views[0].shape)
    if is_split := len(headers) == 1 and size >= _SMALLEST_SPLIT_LOOP:
        before.append(f"const i64 start = START({size}, 64), stop = STOP({size}, 64);")
        headers = ["for (i64 i0 = start; i0 < stop; i0++)"]
    loop = vectorised(headers, " ".join(loads + body + stores))
    return Kernel(views, "\n".join([*before, loop]), is_split)


def _local_type(dtype: torch.dtype) -> str:
    """A flag is as wide as a float while it is in a register, so that loops of both vectorise."""
    return "i32" if dtype == torch.bool else C_TYPES[dtype]


def _cast(text: str, dtype: torch.dtype) -> str:
    return f"(({text}) != 0)" if dtype == torch.bool else f"(({C_TYPES[dtype]})({text}))"


def stored_buffers(nodes: list[Node], kept: set[int]) -> set[int]:
    """The buffers that need memory. The others are variables within one fused loop."""
    users = Counter(buffer for node in nodes for buffer in node.reads | node.writes)
    unfused = {view.buffer for node in nodes if not node.statements for view in node.views}
    return kept | unfused | {buffer for buffer, count in users.items() if count > 1}
