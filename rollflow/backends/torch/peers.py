"""Averages every gradient over several processes, through `torch.distributed`."""

import datetime
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from rollflow.backends.torch import compat
from rollflow.backends.torch.devices import is_accelerator
from rollflow.learning.updater import PeerLost

_LOOPBACK = "127.0.0.1"
_POLLING_S = 1e-4


class _Store(distributed.Store):
    """Passes the peers' addresses between them. PyTorch's own store listens on any interface."""

    def __init__(self, put: Callable[[str, bytes], None], get: Callable[[str], bytes]) -> None:
        super().__init__()
        self._put, self._get = put, get

    def set(self, key: str, value: Any) -> None:
        self._put(key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._get(key)

    def check(self, keys: Sequence[str]) -> bool:
        """Returns False. Only NCCL's monitor calls it, to ask if a peer wants a debug dump."""
        return False

    def wait(self, keys: Sequence[str], timeout: Any = None) -> None:
        for key in keys:
            self._get(key)


class Peers:
    """This process's membership of a process group, apart from a user's default group.

    It is Gloo, bound to `address` or else to loopback. `get` waits for what a peer has `put`.

    On GPUs the gradients go through NCCL, which does not report a lost peer: its kernel just never
    ends. So the peers meet through Gloo before each such kernel, and before any waits for its GPU.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        address: str | None,
        put: Callable[[str, bytes], None],
        get: Callable[[str], bytes],
        device: torch.device,
        timeout_s: float,
    ) -> None:
        self.rank, self.size = rank, size
        self._store, address = _Store(put, get), address or _LOOPBACK
        timeout = datetime.timedelta(seconds=timeout_s)
        self._gloo = compat.process_group(False, address, timeout, self._store, rank, size)
        self._nccl = self._last_on_gpus = None
        self._own_were_finite = torch.ones((), dtype=torch.bool, device=device)
        if is_accelerator(device):
            if address == _LOOPBACK:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            # At a timeout PyTorch then aborts the group, and not the whole process.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
            store = distributed.PrefixStore("nccl", self._store)
            self._nccl = compat.process_group(True, address, timeout, store, rank, size)
        # Groups meet on first use, and the store will be gone by then.
        self.mean(torch.zeros(1, device=device), 1)
        self.wait_for_means()

    def gather(self, number: int) -> list[int]:
        """Returns each peer's number, by rank, and resets `own_were_finite`."""
        self._own_were_finite.fill_(True)
        return self._gather(number)

    def _gather(self, number: int) -> list[int]:
        numbers = torch.zeros(self.size, dtype=torch.int64)
        numbers[self.rank] = number
        self._sum(self._gloo, numbers)
        return numbers.tolist()

    def mean(self, gradient: Tensor, rows: int) -> Tensor:
        """Returns the peers' mean gradient, weighted by rows. Every peer gets the same bits."""
        self._own_were_finite &= gradient.isfinite().all()
        weighted = torch.cat([gradient * rows, gradient.new_full((1,), rows)])
        if self._nccl is None:
            self._sum(self._gloo, weighted)
        else:
            self._gather(0)
            self._last_on_gpus = self._sum(self._nccl, weighted)
        return weighted[:-1] / weighted[-1]

    def wait_for_means(self) -> None:
        """Returns once every peer has its means. Call it before anything waits for the GPU."""
        while self._last_on_gpus and not all(self._gather(self._last_on_gpus.is_completed())):
            time.sleep(_POLLING_S)
        self._last_on_gpus = None

    def own_were_finite(self) -> bool:
        """Whether all of this process's gradients since `gather` were finite."""
        return bool(self._own_were_finite)

    def leave(self) -> None:
        """Leaves the group. A peer that is waiting for this one gets `PeerLost`."""
        for group in filter(None, (self._gloo, self._nccl)):
            group.abort()
        self._gloo = self._nccl = self._last_on_gpus = None

    def _sum(self, group: Any, tensor: Tensor) -> Any:
        """Gloo's work has ended when this returns, and NCCL's is in the stream's queue."""
        try:
            (work := group.allreduce([tensor])).wait()
        except RuntimeError as error:
            if self._nccl is not None:  # Or its kernels would block whatever uses the GPU next.
                self._nccl.abort()
            raise PeerLost(str(error)) from error
        return work
