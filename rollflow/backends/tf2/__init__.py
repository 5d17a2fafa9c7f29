"""The TensorFlow backend."""

from rollflow.backends.tf2.loading import load_tensorflow

load_tensorflow()
