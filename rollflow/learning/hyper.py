"""The `pure` mark that lets a loss be traced, and the scalars that can change after tracing."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from rollflow.core.errors import NonFiniteError, suggest
from rollflow.core.locks import CopyableLock
from rollflow.tensors.ops import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def pure(function: Function) -> Function:
    """Marks a loss as safe to trace, so that the learner may compile it. Returns the function.

    Tracing runs the function once and freezes every Python value in it. So it must not branch on a
    tensor's value or have side effects, and must read whatever changes from `policy.hyper`.
    """
    # The mark names its function, since `functools.wraps` would copy a plain flag to a wrapper.
    function._rollflow_pure = function  # type: ignore[attr-defined]
    return function


def is_pure(function: Callable[..., Any]) -> bool:
    function = getattr(function, "__func__", function)
    return getattr(function, "_rollflow_pure", None) is function


def assign_in_place(scalar: Tensor, value: float) -> None:
    scalar[...] = value


# Not on the `Hyper`, since one thread may change a value while another is inside a loss.
_TOWER_SCALARS: ContextVar[tuple[Any, Mapping[str, Tensor], bool]] = ContextVar(
    "rollflow_hyper", default=(None, {}, False)
)


class Hyper(Mapping[str, Tensor]):
    """The hyperparameters that a loss reads, as scalar tensors on the learner's device.

    Assigning a number changes the tensor in place, so a compiled update follows it.
    """

    def __init__(
        self,
        make_scalar: Callable[[float], Tensor] = np.array,
        assign: Callable[[Tensor, float], Any] = assign_in_place,
    ) -> None:
        self._make_scalar = make_scalar
        self._assign = assign
        self.lock = CopyableLock()
        """The policy's own lock, so that a scalar never changes in the middle of an update."""
        self._scalars: dict[str, Tensor] = {}
        self._values: dict[str, float] = {}
        self._first_values: dict[str, float] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._scalars:
            raise KeyError(f"policy.hyper has no {name!r}. {suggest(name, self._scalars)}")
        owner, scalars, _ = _TOWER_SCALARS.get()
        return scalars[name] if owner is self and name in scalars else self._scalars[name]

    def __setitem__(self, name: str, value: float) -> None:
        value = float(value)
        if math.isnan(value):
            raise NonFiniteError(f"policy.hyper[{name!r}] cannot be NaN.")
        if name in self._scalars:
            if value != self._values[name]:
                with self.lock:
                    self._assign(self._scalars[name], value)
                    self._values[name] = value
        else:
            with self.lock:
                self._scalars[name] = self._make_scalar(value)
                self._first_values[name] = self._values[name] = value

    def __contains__(self, name: object) -> bool:
        return name in self._scalars

    def __iter__(self) -> Iterator[str]:
        return iter(self._scalars)

    def __len__(self) -> int:
        return len(self._scalars)

    def __repr__(self) -> str:
        return f"Hyper({self._values})"

    def value(self, name: str) -> float:
        """Returns the scalar as a Python number, for code outside the loss."""
        if _TOWER_SCALARS.get()[2]:
            raise RuntimeError(f"hyper.value({name!r}) would be frozen; use hyper[{name!r}]")
        return self._values[name]

    def numbers(self) -> dict[str, float]:
        return dict(self._values)

    def current(self) -> dict[str, float]:
        """The numbers as a result reports them, such as `cur_lr`."""
        return {f"cur_{name}": value for name, value in self._values.items()}

    @contextlib.contextmanager
    def reading(self, scalars: Mapping[str, Tensor], tracing: bool = False) -> Iterator[None]:
        """Has a loss on this thread read a tower's copies of the scalars."""
        token = _TOWER_SCALARS.set((self, scalars, tracing))
        try:
            yield
        finally:
            _TOWER_SCALARS.reset(token)

    def move(self, make_scalar: Callable[[float], Tensor]) -> None:
        """Makes every scalar anew, on another device."""
        self._make_scalar = make_scalar
        self._scalars = {name: make_scalar(value) for name, value in self._values.items()}

    def get_state(self) -> dict[str, Any]:
        return {name: [self._first_values[name], now] for name, now in self._values.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes each saved value, unless the config now gives it another starting value."""
        for name, (first, saved) in state.items():
            configured = self._first_values.get(name, first)
            self[name] = saved if configured == first else configured
            self._first_values[name] = configured
