"""A lock for objects that users copy."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


class CopyableLock:
    """Re-entrant and fair: a thread that has just let go cannot take it back from one that waits.

    A copy of it is a new lock.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()
        self._owner: int | None = None
        self._depth = 0

    def __enter__(self) -> None:
        if self._owner != (me := threading.get_ident()):
            with self._turnstile:
                self._lock.acquire()
            self._owner = me
        self._depth += 1

    @contextlib.contextmanager
    def if_free(self) -> Iterator[bool]:
        """Holds it only if no other thread does, and says whether it does."""
        is_held = self._owner == threading.get_ident()
        if not is_held and (is_held := self._lock.acquire(blocking=False)):
            self._owner = threading.get_ident()
        if not is_held:
            yield False
            return
        self._depth += 1
        try:
            yield True
        finally:
            self.__exit__()

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner = None
            self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def locked(method: Method) -> Method:
    """Runs a method while holding its object's `lock`."""

    @functools.wraps(method)
    def holding(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            return method(self, *args, **kwargs)

    return cast(Method, holding)
