"""The process's memory: refusing what cannot fit, and reusing what is freed."""

import ctypes
import functools
import platform
from collections.abc import Callable
from pathlib import Path

import psutil

from rollflow.core.errors import ConfigError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


@functools.cache
def keep_freed_memory() -> None:
    """Has glibc keep up to 256 MiB of freed memory for reuse.

    By default it hands each minibatch's activations back to the kernel, and the page faults that
    bring them back take longer than most operators.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**28)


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
