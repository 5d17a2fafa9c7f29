"""Signals end a run where its state is whole, so that it can be saved."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

from rollflow.core import interruption
from rollflow.core.interruption import CutShort
from rollflow.core.ray_runtime import ENDING_SIGNALS

_SIGNALS = (signal.SIGINT, signal.SIGTERM, *ENDING_SIGNALS)
# By default it does nothing, so one that comes late is harmless.
_NUDGE = signal.SIGURG
# Code that waits for actors or steps environments. No update is half made there.
_SAFE_TO_LEAVE = ("rollflow.envs.", "rollflow.dataflow.waiting", "rollflow.dataflow.links")
_LEAST_GRACE_S = 2.0
# Schedulers commonly kill a job 30 seconds after their signal.
_SCHEDULERS_GRACE_S = 12.0


class Interrupts:
    """Notes the first signal in `received`, and lets the iteration end unless it takes too long.

    A second Ctrl-C cuts the iteration short at once, and a third stops the run wherever it is.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.deferring = False
        self._presses = 0
        self._longest_s: float | None = None
        self._in_iteration = False
        self._is_overdue, self._has_ended = threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        self._before = handle_endings(self._handle)
        self._before[_NUDGE] = signal.signal(_NUDGE, self._cut_short)
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_ended.set()
        self._is_overdue.set()
        interruption.requested.clear()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def iteration(self) -> Iterator[None]:
        """Marks one iteration. `CutShort` is raised only within this block."""
        started, self._in_iteration = time.monotonic(), True
        try:
            yield
        except KeyboardInterrupt:
            if not self._in_iteration:  # Ray's waits raise a plain one in place of ours.
                raise CutShort from None
            raise
        finally:
            self._in_iteration = False
        self._longest_s = max(self._longest_s or 0, time.monotonic() - started)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_first, self.received = self.received is None, self.received or number
        self._presses += is_first or number == signal.SIGINT
        if not self.deferring or self._presses > 2:
            raise KeyboardInterrupt
        if is_first:
            tell("Stopping after this iteration. Press Ctrl-C again to save and stop at once.")
            threading.Thread(target=self._nudge, args=[self._grace_s(number)], daemon=True).start()
        elif number == signal.SIGINT:
            tell("Saving. Press Ctrl-C again to stop without saving.")
            self._is_overdue.set()

    def _grace_s(self, number: int) -> float:
        """Returns how long the iteration may go on after this signal."""
        if self._longest_s is None:
            return _SCHEDULERS_GRACE_S
        grace = max(2 * self._longest_s, _LEAST_GRACE_S)
        return grace if number == signal.SIGINT else min(grace, _SCHEDULERS_GRACE_S)

    def _nudge(self, grace_s: float) -> None:
        """After the grace period, signals the main thread until it leaves the iteration."""
        self._is_overdue.wait(grace_s)
        if not self._has_ended.is_set():
            interruption.requested.set()
        self._has_ended.wait(_LEAST_GRACE_S)  # For an environment to finish its step.
        while not self._has_ended.wait(0.05):
            if self._in_iteration:
                signal.pthread_kill(threading.main_thread().ident or 0, _NUDGE)

    def _cut_short(self, number: int, frame: FrameType | None) -> None:
        """Raises `CutShort` if Rollflow's innermost frame is one that is safe to leave."""
        while frame and not frame.f_globals.get("__name__", "").startswith("rollflow."):
            frame = frame.f_back
        is_safe = frame is not None and frame.f_globals["__name__"].startswith(_SAFE_TO_LEAVE)
        if is_safe and self._in_iteration and self.received is not None:
            self._in_iteration = False
            raise CutShort


def handle_endings(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Sets the handler of the signals that end a run, and returns the handlers that they had."""
    # `nohup` asks for its signal to be ignored.
    wanted = [n for n in _SIGNALS if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    return {number: signal.signal(number, handler) for number in wanted}


def tell(text: str) -> None:
    """Prints from a signal handler."""
    # Not `print`, which cannot be entered while the interrupted code is inside it.
    with contextlib.suppress(OSError):
        os.write(2, f"\n{text}\n".encode())
