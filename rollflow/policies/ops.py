"""Tensor functions for losses, which run in PyTorch, TensorFlow and NumPy alike.

Each function runs in the library of its first argument, and takes its arguments by position. Beyond
these, use only arithmetic, comparison, slicing and `.shape`. Functions of one axis work on the
last. Gradients flow through a function unless its docstring says otherwise.
"""

from rollflow.tensors.ops import *  # noqa: F403
from rollflow.tensors.ops import __all__  # noqa: F401
