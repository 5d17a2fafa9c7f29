"""Refusing, before it is allocated, what cannot fit."""

from collections.abc import Callable
from pathlib import Path

import psutil

from rollflow.core.errors import ConfigError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> int:
    """Returns the bytes of memory that this machine, or its container, allows."""
    limits = [psutil.virtual_memory().total]
    for path in map(Path, _CONTAINER_LIMITS):
        if path.is_file() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def check_fits_in_memory(needed: int, what: str, advise: Callable[[float], str]) -> None:
    """Raises `ConfigError` if `needed` bytes exceed the memory.

    `advise` gets the share of `needed` that would fit, and returns what to change.
    """
    if needed > (limit := memory_limit()):
        raise ConfigError(
            f"{what} needs about {needed / 2**30:,.1f} GiB of memory, but this machine has "
            f"{limit / 2**30:,.1f} GiB. {advise(limit / needed)}"
        )
