"""The tensor operations for losses that run on every backend. See `rollflow.tensors.ops`."""

from rollflow.tensors.ops import *  # noqa: F403
from rollflow.tensors.ops import __all__  # noqa: F401
