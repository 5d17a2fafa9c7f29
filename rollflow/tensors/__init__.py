"""Tensor operations that run in NumPy, PyTorch or TensorFlow, whichever they are given."""
