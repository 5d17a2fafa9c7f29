"""The C code for each operator that has a loop of its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rollflow.backends.torch import compat
from rollflow.backends.torch.native.tracing import Call, View

C_TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "u8",
    torch.bool: "u8",
}
# Above this many multiplications PyTorch's own product is as fast, and can use several threads.
_LARGEST_PRODUCT = 2**26
_SMALLEST_SPLIT_PRODUCT = 2**18

# The fields are the operator's argument names. Each value is first cast to the result's type.
_ARITHMETIC = {
    "_to_copy": "{self}",
    "abs": "{self} < 0 ? -{self} : {self}",
    "add": "{self} + {alpha} * {other}",
    "clamp_max": "MIN({self}, {max})",
    "clamp_min": "MAX({self}, {min})",
    "clone": "{self}",
    "copy": "{src}",
    "fill": "{value}",
    "full": "{fill_value}",
    "full_like": "{fill_value}",
    "masked_fill": "{mask} ? {value} : {self}",
    "maximum": "MAX({self}, {other})",
    "minimum": "MIN({self}, {other})",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "new_ones": "1",
    "new_zeros": "0",
    "ones": "1",
    "ones_like": "1",
    "relu": "{self} < 0 ? 0 : {self}",
    "rsub": "{other} - {alpha} * {self}",
    "scalar_tensor": "{s}",
    "sgn": "({self} > 0) - ({self} < 0)",
    "sub": "{self} - {alpha} * {other}",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
    "where": "{condition} ? {self} : {other}",
    "zero": "0",
    "zeros": "0",
    "zeros_like": "0",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
}
_OF_FLOATS = {
    "div": "{self} / {other}",
    "lerp": "{self} + {weight} * ({end} - {self})",
    "reciprocal": "1 / {self}",
    "sigmoid_backward": "{grad_output} * {output} * (1 - {output})",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
}
_OF_SINGLES = {
    "cos": "__builtin_cosf({self})",
    "exp": "exp32({self})",
    "log": "__builtin_logf({self})",
    "sigmoid": "1 / (1 + exp32(-{self}))",
    "silu": "{self} / (1 + exp32(-{self}))",
    "sin": "__builtin_sinf({self})",
    "softplus": "{self} * {beta} > {threshold} ? {self} "
    ": __builtin_log1pf(exp32({self} * {beta})) / {beta}",
    "softplus_backward": "{self} * {beta} > {threshold} ? {grad_output} "
    ": {grad_output} / (1 + exp32(-{self} * {beta}))",
    "sqrt": "__builtin_sqrtf({self})",
    "tanh": "tanh32({self})",
}
_OF_BOOLEANS = {
    "bitwise_not": "!{self}",
    "logical_and": "{self} & {other}",
    "logical_not": "!{self}",
    "logical_or": "{self} | {other}",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_POWERS = {1: "{self}", 2: "{self} * {self}", 3: "{self} * {self} * {self}"}
# The first value, and how the total takes in `x`.
_REDUCTIONS = {
    "sum": ("0", "total + x"),
    "amax": ("-INF", "MAX(x, total)"),
    "amin": ("INF", "MIN(x, total)"),
    "all": ("1", "total & (x != 0)"),
    "any": ("0", "total | (x != 0)"),
}


class Pointwise(NamedTuple):
    """`output = expression` for each element. Loops of these can be fused."""

    output: View
    expression: str
    operands: dict[str, tuple[View | float | int, torch.dtype]]
    """For each field of the expression: a broadcast view or a number, and the type to cast to."""


class Kernel(NamedTuple):
    """The body of a C function whose pointers `v0`, `v1`... are to `views`. It writes the first.

    It returns 1 if an index is out of range, and otherwise 0.
    """

    views: Sequence[View]
    body: str
    is_split: bool = False
    """Whether threads share it, each doing `part` of `parts`. It then cannot fail."""


def lower(call: Call) -> Pointwise | Kernel | None:
    """Returns the code for a call, or None if PyTorch has to make it."""
    output, views = call.outputs[0] if len(call.outputs) == 1 else None, call.inputs()
    if output is None or any(v.dtype not in C_TYPES or 0 in v.shape for v in (output, *views)):
        return None
    arguments = compat.named_arguments(call.function, call.args, call.kwargs)
    if "out" in arguments or arguments.get("rounding_mode"):
        return None
    return _LOWERINGS.get(call.name, _pointwise)(call.name, output, arguments)


def _pointwise(name: str, output: View, arguments: dict[str, Any]) -> Pointwise | None:
    dtype, expression = output.dtype, _expression(name, output.dtype, arguments)
    if name in _COMPARISONS:
        dtype = torch.result_type(*(_stand_in(arguments[key]) for key in ("self", "other")))
    if expression is None or dtype not in C_TYPES:
        return None
    operands = {}
    for key, value in arguments.items():
        if f"{{{key}}}" in expression:
            is_view = isinstance(value, View)
            if not (is_view or isinstance(value, int | float)):
                return None
            own = torch.bool if key in ("condition", "mask") else dtype
            operands[key] = value.broadcast(output.shape) if is_view else value, own
    return Pointwise(output, expression, operands)


def _expression(name: str, dtype: torch.dtype, arguments: dict[str, Any]) -> str | None:
    if name in _COMPARISONS:
        return f"{{self}} {_COMPARISONS[name]} {{other}}"
    if name == "clamp":
        raised = "{self}" if arguments["min"] is None else "MAX({self}, {min})"
        return raised if arguments["max"] is None else f"MIN({raised}, {{max}})"
    if name == "pow" and dtype.is_floating_point:
        return _POWERS.get(arguments["exponent"], "__builtin_pow({self}, {exponent})")
    tables = {
        torch.float32: (_OF_FLOATS, _OF_SINGLES),
        torch.float64: (_OF_FLOATS,),
        torch.bool: (_OF_BOOLEANS,),
    }
    return next((t[name] for t in (_ARITHMETIC, *tables.get(dtype, ())) if name in t), None)


def _stand_in(value: Any) -> Any:
    """A value that takes part in type promotion as this one does."""
    if not isinstance(value, View):
        return value
    return torch.empty((1,) if value.shape else (), dtype=value.dtype)


def loops(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[str], list[str]]:
    """Returns the headers of loops over `shape`, and the index that each of `strides` gives there.

    The loops follow the memory order of the first, and are merged wherever all allow that.
    """
    axes = [(size, [own[axis] for own in strides]) for axis, size in enumerate(shape) if size != 1]
    merged: list[tuple[int, list[int]]] = []
    for size, steps in sorted(axes, key=lambda axis: -axis[1][0]):
        if merged and merged[-1][1] == [size * step for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, steps))
    headers = [f"for (i64 i{n} = 0; i{n} < {size}; i{n}++)" for n, (size, _) in enumerate(merged)]
    indices = [
        " + ".join(f"i{n} * {steps[own]}" for n, (_, steps) in enumerate(merged) if steps[own])
        for own in range(len(strides))
    ]
    return headers, [index or "0" for index in indices]


def vectorised(headers: list[str], body: str, clause: str = "") -> str:
    """Nests the loops around `body`. The innermost one's passes must be independent."""
    inner = [f"#pragma omp simd {clause}", headers[-1]] if headers else []
    return "\n".join([*headers[:-1], *inner, f"{{ {body} }}"])


def _reduced_strides(output: View, x: View, dim: Any) -> list[int]:
    """The output's strides along the axes of `x`: zero along those that are reduced."""
    rank, dims = len(x.shape), [dim] if isinstance(dim, int) else dim
    reduced = {axis % max(rank, 1) for axis in dims} if dims else set(range(rank))
    if len(output.shape) == rank:
        return [0 if axis in reduced else output.strides[axis] for axis in range(rank)]
    kept = iter(output.strides)
    return [0 if axis in reduced else next(kept) for axis in range(rank)]


def _reduction(name: str, output: View, arguments: dict[str, Any]) -> Kernel | None:
    x, (first, combined), kind = arguments["self"], _REDUCTIONS[name], C_TYPES[output.dtype]
    if name in ("all", "any"):
        if arguments.get("dim") == []:  # For these it means no axis, and for the others all.
            return None
    elif not output.dtype.is_floating_point and (name, output.dtype) != ("sum", torch.int64):
        return None
    strides = _reduced_strides(output, x, arguments.get("dim"))
    headers, (source, target) = loops(x.shape, [x.strides, strides])
    read = f"{C_TYPES[x.dtype] if name in ('all', 'any') else kind} x = v1[{source}];"
    fill = f"for (i64 i = 0; i < {math.prod(output.shape)}; i++) v0[i] = {first};\n"
    if not headers or f"i{len(headers) - 1} " in target:
        step = f"{read} {kind} total = v0[{target}]; v0[{target}] = {combined};"
        return Kernel([output, x], fill + vectorised(headers, step))
    inner = f"{headers[-1]} {{ {read} total = {combined}; }}"
    if name == "sum" and math.prod(x.shape) >= 16 * math.prod(output.shape):
        inner = f"\n#pragma omp simd reduction(+:total)\n{inner}"
    step = f"{{ {kind} total = v0[{target}]; {inner} v0[{target}] = total; }}"
    return Kernel([output, x], fill + " ".join([*headers[:-1], step]))


def _argmax(name: str, output: View, arguments: dict[str, Any]) -> Kernel | None:
    x, dim = arguments["self"], arguments["dim"]
    if dim is None or not x.shape:
        return None
    strides = _reduced_strides(output, x, dim)
    headers, (source, target) = loops(_with(x.shape, dim, 1), [x.strides, strides])
    body = f"""{{
        {C_TYPES[x.dtype]} best = v1[{source}]; i64 place = 0;
        for (i64 n = 1; n < {x.shape[dim]}; n++) {{
            {C_TYPES[x.dtype]} x = v1[{source} + n * {x.strides[dim]}];
            if (best == best && !(x <= best)) best = x, place = n;
        }}
        v0[{target}] = place;
    }}"""
    return Kernel([output, x], " ".join([*headers, body]))


def _with(values: Sequence[int], dim: int, value: int) -> list[int]:
    changed = list(values)
    changed[dim] = value
    return changed


def _indexing(name: str, output: View, arguments: dict[str, Any]) -> Kernel | None:
    """`gather` and `index_select` read at the index. `scatter_add_` and `index_copy_` write."""
    index, dim = arguments["index"], arguments["dim"]
    written = arguments.get("src") or arguments.get("source")
    plain, indexed = (written, output) if written else (output, arguments["self"])
    if not (indexed.shape and index.shape) or (name, output.dtype) == ("scatter_add", torch.bool):
        return None
    if written and output != arguments["self"]:  # Not in place.
        return None
    shape, of_index = index.shape, index.strides
    if name.startswith("index_"):
        shape, of_index = plain.shape, _with([0] * len(plain.shape), dim, index.strides[0])
    headers, at = loops(shape, [plain.strides, _with(indexed.strides, dim, 0), of_index])
    place = f"{at[1]} + n * {indexed.strides[dim]}"
    assign = "+=" if name == "scatter_add" else "="
    move = f"v0[{place}] {assign} v1[{at[0]}];" if written else f"v0[{at[0]}] = v1[{place}];"
    check = f"i64 n = v2[{at[2]}]; if (n < 0 || n >= {indexed.shape[dim]}) return 1;"
    source = plain if written else indexed
    return Kernel([output, source, index], " ".join([*headers, f"{{ {check} {move} }}"]))


def _product(name: str, output: View, arguments: dict[str, Any]) -> Kernel | None:
    left, right = arguments["mat1" if name == "addmm" else "self"], arguments["mat2"]
    (m, k), n = left.shape, right.shape[1]
    is_plain = output.dtype == torch.float32 and output.strides == (n, 1)
    if not is_plain or m * n * k > _LARGEST_PRODUCT:
        return None
    views, bias = [output, left, right], "0"
    if name == "addmm":
        added = arguments["self"]
        if (added.shape, added.strides, arguments["alpha"], arguments["beta"]) != (
            (n,),
            (1,),
            1,
            1,
        ):
            return None
        views, bias = [*views, added], "v3"
    given = m, n, k, "v1", *left.strides, "v2", *right.strides, bias, "v0", "part", "parts"
    is_split = m * max(n, 8) * k >= _SMALLEST_SPLIT_PRODUCT and m >= 16
    return Kernel(views, f"matmul({', '.join(map(str, given))});", is_split)


def _arange(name: str, output: View, arguments: dict[str, Any]) -> Kernel | None:
    start, step = arguments.get("start", 0), arguments.get("step", 1)
    if not (isinstance(start, int) and isinstance(step, int)):
        return None
    count = output.shape[0]
    return Kernel([output], f"for (i64 i = 0; i < {count}; i++) v0[i] = {start} + i * {step};")


_LOWERINGS: dict[str, Callable[[str, View, dict[str, Any]], Kernel | None]] = {
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("gather", "index_copy", "index_select", "scatter_add"), _indexing),
    **dict.fromkeys(("mm", "addmm"), _product),
    "arange": _arange,
    "argmax": _argmax,
}
