"""Learners in several processes that average every gradient, through `torch.distributed`."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from rollflow.backends.torch.devices import is_accelerator
from rollflow.learning.updater import PeerLost

_LOOPBACK = "127.0.0.1"


class _Store(distributed.Store):
    """Where peers leave their addresses. PyTorch's own store would listen on every interface."""

    def __init__(self, put: Callable[[str, bytes], None], get: Callable[[str], bytes]) -> None:
        super().__init__()
        self._put, self._get = put, get

    def set(self, key: str, value: Any) -> None:
        self._put(key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._get(key)

    def check(self, keys: Sequence[str]) -> bool:
        """NCCL's monitor keeps asking whether a peer wants a debug dump."""
        return False

    def wait(self, keys: Sequence[str], timeout: Any = None) -> None:
        for key in keys:
            self._get(key)


class Peers:
    """A process group of its own, so that a user's default group is left alone.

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
        timeout = datetime.timedelta(seconds=timeout_s)
        make = _nccl_group if is_accelerator(device) else _gloo_group
        self._group: Any = make(self._store, rank, size, address or _LOOPBACK, timeout)
        self._own_were_finite = torch.ones((), dtype=torch.bool, device=device)
        self.gather(0)  # NCCL meets on first use, and the store will be gone by then.

    def gather(self, number: int) -> list[int]:
        """Each peer's number, by rank. It also starts a new round for `own_were_finite`."""
        self._own_were_finite.fill_(True)
        numbers = torch.zeros(self.size, dtype=torch.int64, device=self._device)
        numbers[self.rank] = number
        with self._talking():
            self._group.allreduce([numbers]).wait()
        return numbers.tolist()

    def mean(self, gradient: Tensor, rows: int) -> Tensor:
        """Weighted by each peer's rows. Every peer gets the same bits."""
        self._own_were_finite &= gradient.isfinite().all()
        weighted = torch.cat([gradient * rows, gradient.new_full((1,), rows)])
        with self._talking():
            self._group.allreduce([weighted]).wait()
        return weighted[:-1] / weighted[-1]

    def own_were_finite(self) -> bool:
        return bool(self._own_were_finite)

    def leave(self) -> None:
        """A peer that is waiting for this one gets `PeerLost`, instead of waiting on."""
        if self._group is not None:
            self._group.abort()
            self._group = None

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise PeerLost(str(error)) from error


def _gloo_group(store: _Store, rank: int, size: int, address: str, timeout: Any) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return gloo(store, rank, size, options)


def _nccl_group(store: _Store, rank: int, size: int, address: str, timeout: Any) -> Any:
    if address == _LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    nccl: Any = distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    return nccl(store, rank, size, options)
