"""A bounded queue between a plan and a thread, which the thread can close or fail."""

import queue
from typing import Any


class Closed(Exception):
    """The queue was closed, so the thread is to end."""


class ClosableQueue(queue.Queue):
    """The plan uses it as any queue. The thread blocks in `take` and `give`, and never polls."""

    is_saved = False
    """Whether some stage keeps what is in it in a checkpoint."""

    def __init__(self, maxsize: int) -> None:
        super().__init__(maxsize)
        self._closed = False
        self._error: BaseException | None = None

    def take(self) -> Any:
        with self.not_empty:
            self.not_empty.wait_for(self._gives_more)
            if self._closed:
                raise Closed
            self.not_full.notify()
            return self._get()

    def give(self, item: Any) -> None:
        with self.not_full:
            self.not_full.wait_for(self._takes_more)
            if self._closed:
                raise Closed
            self._put(item)
            self.not_empty.notify()

    def close(self, error: BaseException | None = None) -> None:
        """The plan's next `put` raises `error`, and so does its `get` once nothing is left."""
        with self.mutex:
            self._closed = True
            self._error = self._error or error or RuntimeError("The thread has been stopped.")
            for condition in (self.not_empty, self.not_full, self.all_tasks_done):
                condition.notify_all()

    def reopen(self) -> None:
        with self.mutex:
            self.queue.clear()
            self._closed, self._error, self.unfinished_tasks = False, None, 0

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        with self.not_full:
            if not self.not_full.wait_for(self._takes_more, timeout if block else 0):
                raise queue.Full
            if self._error is not None:
                raise self._error
            self._put(item)
            self.unfinished_tasks += 1
            self.not_empty.notify()

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        with self.not_empty:
            if not self.not_empty.wait_for(self._gives_more, timeout if block else 0):
                raise queue.Empty
            if self._error is not None and not self.queue:
                raise self._error
            self.not_full.notify()
            return self._get()

    # Both are true once it is closed, so that whoever waits goes on, and meets the error.
    def _takes_more(self) -> bool:
        return self._closed or len(self.queue) < self.maxsize

    def _gives_more(self) -> bool:
        return self._closed or bool(self.queue)

    def empty(self) -> bool:
        return not self._gives_more()

    def full(self) -> bool:
        return not self._takes_more()
