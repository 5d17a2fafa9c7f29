"""The lock that keeps a policy's weights whole while a thread learns."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


class CopyableLock:
    """A re-entrant lock, whose copy is a new lock.

    It is fair: a thread that has just released it cannot take it back from one that waits.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()
        self._owner: int | None = None
        self._depth = 0
        self._deferred: deque[Callable[[], None]] = deque()

    def __enter__(self) -> None:
        if self._owner != (me := threading.get_ident()):
            with self._turnstile:
                self._lock.acquire()
            self._owner = me
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner = None
            self._lock.release()
            self._run_deferred()

    def when_free(self, function: Callable[[], None]) -> None:
        """Calls it now, unless another thread holds the lock. That one then calls it afterwards."""
        if self._owner == threading.get_ident():
            function()
            return
        self._deferred.append(function)
        if not self._lock.locked():
            self._run_deferred()

    def _run_deferred(self) -> None:
        while self._deferred:
            try:
                function = self._deferred.popleft()
            except IndexError:  # Another thread got there first.
                return
            function()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def locked(method: Method) -> Method:
    """Runs a method while holding its object's `lock`."""

    @functools.wraps(method)
    def holding(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            return method(self, *args, **kwargs)

    return cast(Method, holding)
