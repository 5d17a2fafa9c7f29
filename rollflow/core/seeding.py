"""Independent random streams from one seed."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np


def derive_seed(seed: int | None, purpose: str, *indices: int) -> int | None:
    """Returns a seed for one purpose, unrelated to those of other purposes and nearby seeds.

    `seed + index` would give run 0's second worker the stream of run 1's first.
    """
    if seed is None:
        return None
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *indices))
    # 30 bits, because native environments add their index to it in a signed 32-bit integer.
    return int(sequence.generate_state(1)[0] >> 2)


def seed_global_generators(seed: int | None) -> None:
    """Seeds `random` and `np.random`, from which users' environments and operators may draw."""
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed)


def global_random_state() -> tuple[Any, Any]:
    """Returns the states of `random` and `np.random`."""
    return random.getstate(), np.random.get_state()


def set_global_random_state(state: tuple[Any, Any]) -> None:
    """Sets what `global_random_state` returned."""
    random.setstate(state[0])
    np.random.set_state(state[1])


@contextlib.contextmanager
def global_generators_kept() -> Iterator[None]:
    """Puts `random` and `np.random` back as they were when the block began."""
    state = global_random_state()
    try:
        yield
    finally:
        set_global_random_state(state)
