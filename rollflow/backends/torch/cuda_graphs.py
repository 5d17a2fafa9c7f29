"""CUDA graphs, which launch all of a function's kernels with one call from the host."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollflow.core.notices import warn_once

# A learner has a few buffers at most. Older addresses are those of tensors that were replaced.
_MOST_GRAPHS = 16
_ONE_CAPTURE_AT_A_TIME = threading.Lock()


class _Captured(NamedTuple):
    inputs: Sequence[Tensor]
    """Held, so that no other tensor can appear at one of their addresses."""
    graph: Any = None
    outputs: Sequence[Tensor] = ()


class CudaGraphs:
    """Calls a function of tensors by replaying a graph, with one for each set of input addresses.

    The function must not wait for the device.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], device: torch.device) -> None:
        self._function, self._device = function, device
        self._stream = torch.cuda.Stream(device)
        self._captured: dict[tuple[int, ...], _Captured] = {}
        self._has_failed = False

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        addresses = tuple(map(Tensor.data_ptr, inputs))
        with torch.cuda.device(self._device):
            if not self._has_failed and addresses not in self._captured:
                return self._warm_up(addresses, inputs)
            if not self._has_failed and self._captured[addresses].graph is None:
                self._capture(addresses, inputs)
            if self._has_failed:
                return self._function(*inputs)
            _, graph, outputs = self._captured[addresses]
            graph.replay()
            return [output.clone() for output in outputs]  # The next replay overwrites them.

    def _warm_up(self, addresses: tuple[int, ...], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Makes the first call for real, since libraries cannot set themselves up in a capture."""
        if len(self._captured) >= _MOST_GRAPHS:
            del self._captured[next(iter(self._captured))]
        self._captured[addresses] = _Captured(inputs)
        self._stream.wait_stream(current := torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = self._function(*inputs)
        current.wait_stream(self._stream)
        return outputs

    def _capture(self, addresses: tuple[int, ...], inputs: Sequence[Tensor]) -> None:
        """Records the kernels without running them."""
        try:
            with _capturing(self._stream) as graph:
                outputs = self._function(*inputs)
            self._captured[addresses] = _Captured(inputs, graph, outputs)
        except RuntimeError as error:
            self._has_failed, self._captured = True, {}
            notify_of_no_graph(str(error).strip().partition("\n")[0])
            # In some versions of PyTorch the generator refuses to draw until a capture ends well.
            with contextlib.suppress(RuntimeError), _capturing(torch.cuda.Stream(self._device)):
                torch.zeros(1, device=self._device)


@contextlib.contextmanager
def _capturing(stream: torch.cuda.Stream) -> Iterator[Any]:
    graph = torch.cuda.CUDAGraph()
    # If ending a capture fails, PyTorch leaves its stream the current one.
    with _ONE_CAPTURE_AT_A_TIME, torch.cuda.stream(torch.cuda.current_stream()):
        collects = gc.isenabled()
        gc.disable()  # Freeing an old graph would spoil the capture.
        try:
            # Other threads go on loading batches meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                yield graph
        finally:
            if collects:
                gc.enable()


def notify_of_no_graph(reason: str) -> None:
    warn_once(f"A traced function runs without a CUDA graph, which is slower: {reason}.")
