"""The random numbers of `ops`. They are stateless, so that XLA follows the seed."""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollflow.backends.tf2 import compat

_generator = np.random.default_rng()
_DRAWING: ContextVar[tuple[tf.Tensor, Iterator[int]] | None] = ContextVar("draws", default=None)


def new_seed() -> np.ndarray:
    return _generator.integers(2**31, size=2)


@contextlib.contextmanager
def drawing_from(seed: tf.Tensor) -> Iterator[None]:
    """Derives the block's seeds from a tensor. A trace would freeze one drawn in Python."""
    token = _DRAWING.set((seed, itertools.count()))
    try:
        yield
    finally:
        _DRAWING.reset(token)


def next_seed() -> Any:
    """Returns the seed for one stateless random operation."""
    if (drawing := _DRAWING.get()) is None:
        return new_seed()
    seed, draws = drawing
    return seed + tf.constant([next(draws), 0], tf.int64)


def seed_generator(seed: int | None) -> None:
    if seed is not None:
        keras.utils.set_random_seed(seed)  # Keras draws its initialisers' seeds from `random`.
        _generator.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def get_random_state() -> dict[str, Any]:
    found = compat.eager_generator()
    eager = None if found is None else [found[0], found[1].getstate()]
    return {"ops": _generator.bit_generator.state, "eager": eager}


def set_random_state(state: dict[str, Any]) -> None:
    _generator.bit_generator.state = state["ops"]
    seed, eager = state["eager"] or (None, None)
    if seed is not None or compat.eager_generator():
        tf.random.set_seed(seed)
    if eager and (found := compat.eager_generator()):
        found[1].setstate(eager)
