"""Functions traced into FX graphs, for Inductor to compile and for CUDA graphs to replay."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rollflow.backends.torch import compat, ops
from rollflow.backends.torch.cuda_graphs import CudaGraphs, notify_of_no_graph
from rollflow.backends.torch.devices import is_accelerator
from rollflow.backends.torch.native.tracing import WithoutValues
from rollflow.core.nests import leaves
from rollflow.core.notices import warn_once

# So that users' models get the CPU's faster tanh too. Elsewhere `ops.tanh` would call this again.
_DECOMPOSITIONS = {
    torch.ops.aten.tanh.default: lambda x: ops.tanh(x) if x.is_cpu else NotImplemented
}


class FxGraph:
    """The graph of a function from tensors to a list of them, which may change its inputs.

    `outside` holds the tensors that the function found elsewhere. It reads them at each call.
    """

    def __init__(self, function: Callable[..., list[Tensor]], examples: Sequence[Tensor]) -> None:
        def refusing_values(*tensors: Tensor) -> list[Tensor]:
            with WithoutValues():  # PyTorch would freeze those of a tensor from outside.
                return function(*tensors)

        traced = compat.trace(refusing_values, _DECOMPOSITIONS, examples)
        self._module, self.outside = _with_captured_tensors_as_inputs(traced)
        self._examples, self._device = examples, examples[0].device
        nodes = self._module.graph.nodes
        tags = {tag for node in nodes for tag in getattr(node.target, "tags", ())}
        self.draws_random_numbers = torch.Tag.nondeterministic_seeded in tags

    def devices(self) -> set[torch.device]:
        """Returns the devices of all the tensors that it reads and makes."""
        values = leaves([node.meta.get("val") for node in self._module.graph.nodes])
        return {value.device for value in values if isinstance(value, Tensor)}

    def compiled(self, with_inductor: bool) -> Callable[..., Sequence[Tensor]]:
        """Returns the graph as a function, which on a GPU replays a CUDA graph."""
        captured, on_gpu = (
            [tensor.detach() for tensor in self.outside],
            is_accelerator(self._device),
        )
        call, others = self._module.forward, self.devices() - {self._device}
        try:
            if with_inductor:
                call = compat.compile_graph(self._module, [*self._examples, *captured])
        except Exception as error:
            if not on_gpu:  # There the graph alone is no faster than eager mode.
                raise
            reason = str(error).strip().partition("\n")[0]
            warn_once(f"Inductor failed, so kernels are not fused, which is slower: {reason}.")
        if on_gpu and others:
            notify_of_no_graph(f"it uses a tensor on {others.pop()}")
        elif on_gpu:
            call = CudaGraphs(call, self._device)
        return lambda *inputs: call(*inputs, *captured)


def _with_captured_tensors_as_inputs(module: GraphModule) -> tuple[GraphModule, list[Tensor]]:
    """Turns the tensors that a graph captured into further inputs, and returns them too.

    Left as constants, `policy.hyper` or a target network would be folded into the code.
    """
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
            inputs[id(tensor)] = last_input, tensor
        for user in node.users:
            if user.target is torch.ops.aten.lift_fresh_copy.default:
                user.target = torch.ops.aten.clone.default
        node.replace_all_uses_with(inputs[id(tensor)][0])
        graph.erase_node(node)
    return GraphModule(module, graph), [tensor for _, tensor in inputs.values()]
