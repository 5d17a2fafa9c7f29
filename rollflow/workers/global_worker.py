"""The worker that an operator finds when it runs in a worker's process."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollflow.workers.rollout_worker import RolloutWorker

_latest: RolloutWorker | None = None
_this_thread = threading.local()


def get_global_worker() -> RolloutWorker:
    """Returns this process's worker or, of several, the last that sampled on this thread."""
    worker = getattr(_this_thread, "worker", None) or _latest
    if worker is None:
        raise RuntimeError("This process has no RolloutWorker.")
    return worker


def set_global_worker(worker: Any) -> None:
    global _latest
    _latest = _this_thread.worker = worker


def forget_global_worker(worker: Any) -> None:
    global _latest
    if _latest is worker:
        _latest = None
    if getattr(_this_thread, "worker", None) is worker:
        _this_thread.worker = None


@contextlib.contextmanager
def global_worker_kept() -> Iterator[None]:
    """Restores the global worker at the end of a block that makes other workers."""
    global _latest
    before = _latest, getattr(_this_thread, "worker", None)
    try:
        yield
    finally:
        _latest, _this_thread.worker = before
