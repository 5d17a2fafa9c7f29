"""Writing a file whole or not at all."""

import contextlib
import os
import re
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path, PurePath

from rollflow.core.errors import ConfigError

PRIVATE, SHARED = 0o600, 0o666
DRAFT = r"\.rollflow-[0-9a-f]{16}\.(json|safetensors)"
"""A pattern for what a checkpoint's writer leaves behind if it is killed."""


def is_address(place: str | PurePath) -> bool:
    """Whether it is like `s3://bucket/run`, or what `Path` makes of that, and so no local path."""
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+]+:/", str(place)))


def folder_made(place: str | None) -> Path | None:
    """Returns the folder at a path, which it makes if need be. None gives None."""
    if place is None:
        return None
    with os_errors_explained("write to", path := Path(place)):
        path.mkdir(parents=True, exist_ok=True)
    return path


@contextlib.contextmanager
def _drafted(path: Path, mode: int) -> Iterator[Path]:
    """Gives a new, empty file beside `path`, which takes its place if the block ends well."""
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
    """Gives a draft of a file that a user asked for, which replaces it if the block ends well.

    Only these suffixes are taken, so that a slip cannot overwrite a result or a checkpoint.
    """
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"The name of {path} must end in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise ConfigError(f"Cannot write to {path}: it is a folder.")
    with contextlib.ExitStack() as stack:
        with os_errors_explained("write to", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = stack.enter_context(_drafted(path, SHARED))
        yield draft


@contextlib.contextmanager
def os_errors_explained(action: str, path: Path) -> Iterator[None]:
    """Turns an `OSError` into a `ConfigError` that begins `Cannot <action> <path>`.

    It refuses an address, which would become a local folder of that name.
    """
    if is_address(path):
        raise ConfigError(f"Cannot {action} {path}: it is an address, and this takes a local path.")
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot {action} {path}: {error.strerror}.") from None
