"""Averages every gradient over several processes, through `torch.distributed`."""

import datetime
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from rollflow.backends.torch import compat
from rollflow.backends.torch.devices import is_accelerator
from rollflow.learning.updater import PeerLost

_LOOPBACK = "127.0.0.1"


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

    It is Gloo on CPUs and NCCL on GPUs, bound to `address` or else to loopback. `get` waits for
    what a peer has `put`.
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
        self.rank, self.size, self._device = rank, size, device
        self._store = _Store(put, get)
        on_gpus, address = is_accelerator(device), address or _LOOPBACK
        if on_gpus and address == _LOOPBACK:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        timeout = datetime.timedelta(seconds=timeout_s)
        self._group = compat.process_group(on_gpus, address, timeout, self._store, rank, size)
        self._own_were_finite = torch.ones((), dtype=torch.bool, device=device)
        self.gather(0)  # NCCL meets on first use, and the store will be gone by then.

    def gather(self, number: int) -> list[int]:
        """Returns each peer's number, by rank, and resets `own_were_finite`."""
        self._own_were_finite.fill_(True)
        numbers = torch.zeros(self.size, dtype=torch.int64, device=self._device)
        numbers[self.rank] = number
        self._sum(numbers)
        return numbers.tolist()

    def mean(self, gradient: Tensor, rows: int) -> Tensor:
        """Returns the peers' mean gradient, weighted by rows. Every peer gets the same bits."""
        self._own_were_finite &= gradient.isfinite().all()
        weighted = torch.cat([gradient * rows, gradient.new_full((1,), rows)])
        self._sum(weighted)
        return weighted[:-1] / weighted[-1]

    def own_were_finite(self) -> bool:
        """Whether all of this process's gradients since `gather` were finite."""
        return bool(self._own_were_finite)

    def leave(self) -> None:
        """Leaves the group. A peer that is waiting for this one gets `PeerLost`."""
        if self._group is not None:
            self._group.abort()
            self._group = None

    def _sum(self, tensor: Tensor) -> None:
        try:
            self._group.allreduce([tensor]).wait()
        except RuntimeError as error:
            raise PeerLost(str(error)) from error
