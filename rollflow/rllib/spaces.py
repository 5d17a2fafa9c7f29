"""Spaces that pass for both Gym's and Gymnasium's, and RLlib's `Repeated`."""

import copy
import copyreg
import functools
import sys
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.core.errors import check_choice
from rollflow.envs.spaces import as_gymnasium_space

_KINDS = "Box", "Discrete", "MultiDiscrete", "MultiBinary", "Tuple", "Dict"


def kind_of(space: Any) -> str:
    """Returns the name of a space's standard class, in either library."""
    names = [cls.__name__ for cls in type(space).__mro__]
    return next((name for name in names if name in (*_KINDS, "Repeated")), names[0])


@functools.cache
def _of_both(kind: str) -> type:
    new, old = getattr(spaces, kind), getattr(sys.modules["gym"].spaces, kind)
    members = {
        "__eq__": lambda self, other: new.__eq__(self, as_gymnasium_space(other)),
        "__reduce__": lambda self: (_rebuilt, (kind, vars(self))),
    }
    if hasattr(old, "register"):  # Their bases come in another order, so no class can have both.
        return old.register(type(kind, (new,), members))
    return type(kind, (new, old), members)


def _rebuilt(kind: str, attributes: dict[str, Any]) -> Any:
    check_choice("A space's kind", kind, _KINDS)  # It may come from a checkpoint.
    space = object.__new__(_of_both(kind) if "gym" in sys.modules else getattr(spaces, kind))
    vars(space).update(attributes)
    return space


def for_both_libraries(space: Any) -> Any:
    """Returns Gymnasium's form of a space. If Gym is in use, it is an instance of Gym's too."""
    if (kind := kind_of(space)) not in _KINDS:
        return space
    attributes = dict(vars(copy.copy(as_gymnasium_space(space))))
    if kind == "Tuple":
        attributes["spaces"] = tuple(map(for_both_libraries, attributes["spaces"]))
    elif kind == "Dict":
        parts = attributes["spaces"].items()
        attributes["spaces"] = {key: for_both_libraries(part) for key, part in parts}
    if hasattr(space, "original_space"):
        attributes["original_space"] = for_both_libraries(space.original_space)
    return _rebuilt(kind, attributes)


def mend_gyms_generator() -> None:
    """Lets the random generators of Gym 0.22 to 0.25 be pickled, which with NumPy 2 they cannot."""
    kind = getattr(sys.modules.get("gym.utils.seeding"), "RandomNumberGenerator", None)
    if kind not in (None, np.random.Generator):
        copyreg.pickle(kind, lambda generator: (kind, (generator.bit_generator,)))


def flatten_space(space: Any) -> list[Any]:
    """Returns the leaves of a nested space."""
    if (kind := kind_of(space)) not in ("Dict", "Tuple"):
        return [space]
    parts = [space[key] for key in sorted(space.spaces)] if kind == "Dict" else space.spaces
    return [leaf for part in parts for leaf in flatten_space(part)]


class Repeated(spaces.Space):
    """Lists of up to `max_len` values of `child_space`. A model gets them as `RepeatedValues`."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        # Gym's `Dict` takes only spaces of its own.
        return super().__new__(_repeated_of_gym() if "gym" in sys.modules else cls)

    def __init__(self, child_space: Any, max_len: int) -> None:
        super().__init__()
        self.child_space, self.max_len = child_space, max_len

    def __reduce__(self) -> tuple[Any, ...]:
        return Repeated, (self.child_space, self.max_len)

    def sample(self, *_: Any, **__: Any) -> list[Any]:
        """Returns a list of a random length."""
        return [self.child_space.sample() for _ in range(np.random.randint(1, self.max_len + 1))]

    def contains(self, x: Any) -> bool:
        """Returns whether `x` is such a list."""
        fits = isinstance(x, list | np.ndarray) and len(x) <= self.max_len
        return fits and all(map(self.child_space.contains, x))

    def __repr__(self) -> str:
        return f"Repeated({self.child_space}, {self.max_len})"


@functools.cache
def _repeated_of_gym() -> Any:
    return type("Repeated", (Repeated, sys.modules["gym"].Space), {})


class RepeatedValues:
    """A batch of lists: `values` has a padded axis of `max_len`, and `lengths` the true ones."""

    def __init__(self, values: Any, lengths: Any, max_len: int) -> None:
        self.values, self.lengths, self.max_len = values, lengths, max_len

    def unbatch_repeat_dim(self) -> list[Any]:
        """Returns a batch for each place in the lists."""
        return [_at(self.values, (slice(None), place)) for place in range(self.max_len)]

    def unbatch_all(self) -> list[Any]:
        """Returns each row's list, without padding."""
        return [_at(self, (row,)) for row in range(self.lengths.shape[0])]

    def __repr__(self) -> str:
        return f"RepeatedValues({self.values!r}, {self.lengths!r}, {self.max_len})"


def _at(value: Any, index: tuple[Any, ...]) -> Any:
    if isinstance(value, dict):
        return {key: _at(part, index) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return tuple(_at(part, index) for part in value)
    if not isinstance(value, RepeatedValues):
        return value[index]
    if len((lengths := value.lengths[index]).shape):
        return RepeatedValues(_at(value.values, index), lengths, value.max_len)
    return [_at(value.values, (*index, place)) for place in range(int(lengths))]
