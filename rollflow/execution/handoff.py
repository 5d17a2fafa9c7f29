"""A bounded queue between a plan and a thread, which the thread can close or fail."""

import queue
from typing import Any


class Closed(Exception):
    """The queue was closed, so the thread is to end."""


class Handoff(queue.Queue):
    """The plan uses it as any queue. The thread blocks in `take` and `give`, and never polls."""

    is_saved = False
    """Whether some stage keeps what is in it in a checkpoint."""

    def __init__(self, maxsize: int) -> None:
        super().__init__(maxsize)
        self._closed = False
        self._error: BaseException | None = None

    def take(self) -> Any:
        with self.not_empty:
            self.not_empty.wait_for(lambda: self.queue or self._closed)
            if self._closed:
                raise Closed
            self.not_full.notify()
            return self._get()

    def give(self, item: Any) -> None:
        with self.not_full:
            self.not_full.wait_for(lambda: len(self.queue) < self.maxsize or self._closed)
            if self._closed:
                raise Closed
            self._put(item)
            self.not_empty.notify()

    def close(self, error: BaseException | None = None) -> None:
        """With an `error`, the plan's next `put` raises it, and its `get` does once it is empty."""
        with self.mutex:
            self._closed, self._error = True, self._error or error
            for condition in (self.not_empty, self.not_full, self.all_tasks_done):
                condition.notify_all()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        with self.not_full:
            if block:
                self.not_full.wait_for(
                    lambda: len(self.queue) < self.maxsize or self._error, timeout
                )
            if self._error is not None:
                raise self._error
        super().put(item, block=False)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        with self.not_empty:
            if block:
                self.not_empty.wait_for(lambda: self.queue or self._error, timeout)
            if self._error is not None and not self.queue:
                raise self._error
        return super().get(block=False)

    # A stage that waits on these must wake, to meet the error.
    def empty(self) -> bool:
        return self._error is None and super().empty()

    def full(self) -> bool:
        return self._error is None and super().full()
