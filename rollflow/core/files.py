"""Writing a file that a user asked for, whole or not at all."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from rollflow.core.errors import ConfigError


@contextlib.contextmanager
def replacing(path: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """A new file beside `path`, which takes its place if the block ends well.

    Only these suffixes are taken, so that a slip cannot overwrite a result or a checkpoint.
    """
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"The name of {path} must end in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise ConfigError(f"Cannot write to {path}: it is a folder.")
    # Absolute, so that no program takes it for a flag or an address.
    draft = path.absolute().with_name(f".rollflow-{os.getpid()}{path.suffix.lower()}")
    try:
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.touch()
        except OSError as error:
            raise ConfigError(f"Cannot write to {path}: {error.strerror}.") from None
        yield draft
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
