"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path

from rollflow.core.errors import ConfigError

PRIVATE, SHARED = 0o600, 0o666
DRAFT = r"\.rollflow-[0-9a-f]{16}\.(json|safetensors)"
"""A pattern for what a checkpoint's writer leaves behind if it is killed."""


@contextlib.contextmanager
def _drafted(path: Path, mode: int) -> Iterator[Path]:
    """A new, empty file beside `path`, which takes its place if the block ends well."""
    # Absolute, so that no program takes it for a flag or an address.
    draft = path.absolute().with_name(f".rollflow-{secrets.token_hex(8)}{path.suffix.lower()}")
    try:
        draft.touch(mode, exist_ok=False)
        yield draft
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_file(path: Path, data: bytes, mode: int = PRIVATE) -> None:
    """Writes a file that survives a loss of power. By default only its owner can read it."""
    with _drafted(path, mode) as draft, draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """A draft of a file that a user asked for, which takes its place if the block ends well.

    Only these suffixes are taken, so that a slip cannot overwrite a result or a checkpoint.
    """
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"The name of {path} must end in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise ConfigError(f"Cannot write to {path}: it is a folder.")
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = stack.enter_context(_drafted(path, SHARED))
        except OSError as error:
            raise ConfigError(f"Cannot write to {path}: {error.strerror}.") from None
        yield draft
