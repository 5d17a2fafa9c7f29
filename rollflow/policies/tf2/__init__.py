"""The TensorFlow backend."""

from rollflow.policies.tf2.loading import load_tensorflow

load_tensorflow()

from rollflow.policies.tf2.models import KerasModel  # noqa: E402

__all__ = ["KerasModel"]
