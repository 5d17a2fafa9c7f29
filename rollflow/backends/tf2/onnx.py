"""Tracing a function of a Keras model into an ONNX graph with any number of rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from rollflow.core.errors import ConfigError
from rollflow.core.imports import import_extra

Step = Callable[[Mapping[str, tf.Tensor]], dict[str, tf.Tensor]]
constant, cast = tf.constant, tf.cast
_OPSET = 18


def traced_as_onnx(model: Any, step: Step, examples: Mapping[str, np.ndarray]) -> Any:
    """Returns an `onnx.ModelProto` of `step`, which maps tensors like `examples` to named ones."""
    convert = import_extra("tf2onnx.convert", "onnx", "Exporting a Keras model")
    names = list(step({name: tf.constant(array) for name, array in examples.items()}))
    signature = [
        tf.TensorSpec((None, *array.shape[1:]), array.dtype, f"input_{index}")
        for index, array in enumerate(examples.values())
    ]

    def function(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return [*step(dict(zip(examples, tensors, strict=True))).values()]

    try:
        traced = tf.function(function, input_signature=signature, autograph=False)
        proto, _ = convert.from_function(traced, signature, opset=_OPSET)
        import_extra("onnx.checker", "onnx", "Exporting").check_model(proto)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise ConfigError(
            f"TensorFlow cannot export {type(model).__name__} for any number of rows: {reason}"
        ) from error
    ends = [*proto.graph.input, *proto.graph.output]
    ours = dict(zip((end.name for end in ends), [*examples, *names], strict=True))
    for node in proto.graph.node:
        for edges in (node.input, node.output):
            edges[:] = [ours.get(edge, edge) for edge in edges]
    for end in ends:
        end.name = ours[end.name]
        end.type.tensor_type.shape.dim[0].dim_param = "batch"
    return proto
