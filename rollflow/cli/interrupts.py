"""Ctrl-C and SIGTERM end a run between iterations, where its state is whole."""

import os
import signal
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    """The first signal is noted in `received`. A second stops the run wherever it is."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.deferring = False

    def __enter__(self) -> Self:
        self._before = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: Any) -> None:
        is_first, self.received = self.received is None, number
        if not (is_first and self.deferring):
            raise KeyboardInterrupt
        # Not `print`, which cannot be entered while the interrupted code is inside it.
        os.write(2, b"\nStopping after this iteration. Press Ctrl-C again to stop at once.\n")
