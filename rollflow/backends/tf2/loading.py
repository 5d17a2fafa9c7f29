"""Importing TensorFlow and a Keras that runs on it, or saying why that cannot be done."""

import os
import platform
import sys

from rollflow.core.errors import ConfigError
from rollflow.core.imports import import_extra


def load_tensorflow() -> None:
    if "keras" not in sys.modules:
        os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if platform.machine() == "x86_64":  # TensorFlow leaves it off on older CPUs, which gain too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    import_extra("tensorflow", "tf", "framework='tf2'")
    if (chosen := os.environ.get("KERAS_BACKEND")) in (None, "", "tensorflow"):
        chosen = import_extra("keras", "tf", "framework='tf2'").backend.backend()
    if chosen != "tensorflow":
        raise ConfigError(
            f"framework='tf2' needs Keras to run on TensorFlow, but it is set to {chosen}. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )
