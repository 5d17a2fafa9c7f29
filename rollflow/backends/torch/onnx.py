"""Tracing a function of a model into an ONNX graph with any number of rows."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.core.errors import ConfigError

Step = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
constant = torch.tensor


def cast(x: Tensor, dtype: Any) -> Tensor:
    """Returns `x` in NumPy's `dtype`."""
    return x.to(getattr(torch, np.dtype(dtype).name))


class _Traced(nn.Module):
    def __init__(self, model: nn.Module, step: Step, names: list[str]) -> None:
        super().__init__()
        self.model, self._step, self._names = model, step, names

    def by_name(self, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        return self._step(dict(zip(self._names, tensors, strict=True)))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # Copies, since one value under two names would lose one of them.
        return tuple(output.clone() for output in self.by_name(tensors).values())


def traced_as_onnx(model: nn.Module, step: Step, examples: Mapping[str, np.ndarray]) -> Any:
    """Returns an `onnx.ModelProto` of `step`, which maps tensors like `examples` to named ones."""
    traced = _Traced(model, step, list(examples)).eval()
    tensors = tuple(torch.tensor(array) for array in examples.values())
    with torch.no_grad(), _quietly():
        outputs = list(traced.by_name(tensors))
        try:
            rows = (tuple({0: torch.export.Dim.DYNAMIC} for _ in tensors),)
            program = torch.export.export(traced, tensors, dynamic_shapes=rows, strict=False)
            named: dict[str, Any] = {"input_names": list(examples), "output_names": outputs}
            proto = torch.onnx.export(program, verbose=False, **named).model_proto  # type: ignore[union-attr]
        except Exception as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0][:300]
            raise ConfigError(
                f"PyTorch cannot export {type(model).__name__} for any number of rows: {reason}"
            ) from error
    del proto.graph.value_info[:]
    for node in proto.graph.node:  # They hold this machine's paths.
        del node.metadata_props[:]
    for end in (*proto.graph.input, *proto.graph.output):
        end.type.tensor_type.shape.dim[0].dim_param = "batch"
    return proto


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silences the exporter's logs and warnings, such as those about optional packages."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
