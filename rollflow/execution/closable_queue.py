"""A bounded queue between a plan and a thread, which the thread can close or fail."""

import queue
import sys
from typing import Any


class ClosableQueue(queue.Queue):
    """A `queue.Queue` that can be closed with an error, which wakes whoever waits on it.

    A closed queue is never full or empty, so that a caller goes on and meets the error: in `put`
    at once, and in `get` when no item is left. It overrides the hooks that `LifoQueue` does.
    """

    is_saved = False
    """Whether some stage keeps its items in a checkpoint."""

    def __init__(self, maxsize: int) -> None:
        super().__init__(maxsize)
        self.capacity = maxsize
        self.error: BaseException | None = None

    def close(self, error: BaseException) -> None:
        """Closes the queue. If it is closed already, the first error stays."""
        with self.mutex:
            self.error, self.maxsize = self.error or error, sys.maxsize
            for condition in (self.not_empty, self.not_full, self.all_tasks_done):
                condition.notify_all()

    def reopen(self) -> None:
        """Opens the queue again, empty."""
        with self.mutex:
            self.queue.clear()
            self.error, self.maxsize, self.unfinished_tasks = None, self.capacity, 0

    def _qsize(self) -> int:
        return len(self.queue) if self.error is None else max(len(self.queue), 1)

    def _put(self, item: Any) -> None:
        if self.error is not None:
            raise self.error
        self.queue.append(item)

    def _get(self) -> Any:
        if self.error is not None and not self.queue:
            raise self.error
        return self.queue.popleft()
