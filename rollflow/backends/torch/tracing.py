"""Turning a function of tensors, backward pass included, into one compiled call."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from rollflow.backends.torch import devices, ops
from rollflow.core.seeding import global_generators_kept

_OPTIONS = {"compile_threads": 1}  # No pool of compiler processes to outlive the run.
# Calls the kernels from C++. In Python, that costs more than they do.
_CPU_OPTIONS = {**_OPTIONS, "cpp_wrapper": True}
# So that users' models get the faster tanh too.
_DECOMPOSITIONS: dict[Any, Any] = {torch.ops.aten.tanh.default: ops.tanh}


class Compiled(NamedTuple):
    call: Callable[..., Sequence[Tensor]]
    draws: bool
    """Whether it draws random numbers."""


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def compile_function(
    function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]
) -> Compiled:
    """Compiles `function` for tensors shaped like `examples`, without running it on them.

    This goes round Dynamo, whose guards would be checked on every call.
    """
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    device = examples[0].device
    options = _OPTIONS if devices.is_accelerator(device) else _CPU_OPTIONS
    # When compiling happens must not change what a seed gives.
    with global_generators_kept(), devices.generators_kept([device]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trace = make_fx(function, _DECOMPOSITIONS, "fake", _allow_non_fake_inputs=True)
        graph, captured = _with_captured_tensors_as_inputs(trace(*examples))
        storages = {example.untyped_storage().data_ptr() for example in examples}
        if any(tensor.untyped_storage().data_ptr() in storages for tensor in captured):
            raise RuntimeError("it reaches a weight through a reference kept outside the model")
        tags = {tag for node in graph.graph.nodes for tag in getattr(node.target, "tags", ())}
        with torch.no_grad():
            compiled = torch._inductor.compile(graph, [*examples, *captured], dict(options))
    draws = torch.Tag.nondeterministic_seeded in tags
    return Compiled(lambda *tensors: compiled(*tensors, *captured), draws)


def _with_captured_tensors_as_inputs(module: GraphModule) -> tuple[GraphModule, list[Tensor]]:
    """Left as constants, `policy.hyper` or a target network would be folded into the code."""
    graph = module.graph
    last_input = graph.find_nodes(op="placeholder")[-1]
    fake_mode = last_input.meta["val"].fake_mode
    inputs: dict[int, tuple[Node, Tensor]] = {}
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(module, str(node.target))
        if not isinstance(tensor, Tensor):
            continue
        if id(tensor) not in inputs:
            with graph.inserting_after(last_input):
                last_input = graph.placeholder(f"captured_{len(inputs)}")
            last_input.meta["val"] = fake_mode.from_tensor(tensor.detach(), static_shapes=True)
            inputs[id(tensor)] = last_input, tensor.detach()
        for user in node.users:
            if user.target is torch.ops.aten.lift_fresh_copy.default:
                user.target = torch.ops.aten.clone.default
        node.replace_all_uses_with(inputs[id(tensor)][0])
        graph.erase_node(node)
    return GraphModule(module, graph), [tensor for _, tensor in inputs.values()]


def _typed_like(original: Tensor, stand_in: Tensor) -> Tensor:
    """A target network keeps every weight in single precision."""
    return stand_in if stand_in.dtype == original.dtype else stand_in.to(original.dtype)


def call_with(
    model: nn.Module, stand_ins: Mapping[str, Tensor], function: Callable[[], Any]
) -> tuple[Any, bool]:
    """Calls `function` while the model's named weights and buffers are these tensors.

    Gives its result, and whether the model replaced any of them.
    """
    originals = {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }
    by_original = {id(originals[name]): tensor for name, tensor in stand_ins.items()}
    # Each module once. `functional_call` swaps one that has two names twice, and leaves it swapped.
    swaps: list[tuple[Any, str, Tensor, Tensor]] = [
        (holder, name, original, _typed_like(original, by_original[id(original)]))
        for module in model.modules()
        for holder in (module._parameters, module._buffers)
        for name, original in holder.items()
        if original is not None and id(original) in by_original
    ]
    try:
        for holder, name, _, stand_in in swaps:
            holder[name] = stand_in
        return function(), any(holder[name] is not stand_in for holder, name, _, stand_in in swaps)
    finally:
        for holder, name, original, _ in swaps:
            holder[name] = original
