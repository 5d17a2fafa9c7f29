"""DD-PPO's peers under an imitation of NCCL, which never reports a lost peer."""

import threading
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from rollflow.backends.torch import compat, peers
from rollflow.learning.updater import PeerLost


class Nccl:
    """A sum is done once both peers have asked for it. `wait` returns at once all the same."""

    def __init__(self, asked):
        self.asked, self.calls, self.is_aborted = asked, 0, False

    def allreduce(self, tensors):
        self.calls += 1
        (own := self.asked[self.calls]).extend(tensors)
        return SimpleNamespace(wait=lambda: None, is_completed=lambda: len(own) == 2)

    def abort(self):
        self.is_aborted = True


@pytest.fixture
def pair(monkeypatch):
    asked, groups, gloo = defaultdict(list), {}, compat.process_group
    values, lock = {}, threading.Lock()

    def value(key):
        with lock:
            return values.setdefault(key, Future())

    def group(on_gpus, *arguments):
        rank = arguments[-2]
        return groups.setdefault(rank, Nccl(asked)) if on_gpus else gloo(False, *arguments)

    def join(rank):
        store = lambda key, data: value(key).set_result(data), lambda key: value(key).result(30)
        return peers.Peers(rank, 2, None, *store, torch.device("cpu"), 30)

    monkeypatch.setattr(peers, "is_accelerator", lambda device: True)
    monkeypatch.setattr(peers.os, "environ", {})
    monkeypatch.setattr(compat, "process_group", group)
    with ThreadPoolExecutor(2) as threads:
        joined = list(threads.map(join, range(2)))
        yield *joined, groups[0], threads
        for one in joined:
            one.leave()


def test_no_kernel_is_queued_for_a_peer_that_has_left(pair):
    first, second, nccl, _ = pair
    second.leave()
    with pytest.raises(PeerLost):
        first.mean(torch.ones(3), 1)
    assert nccl.calls == 1  # That of joining.
    assert nccl.is_aborted


def test_a_peer_that_is_lost_during_a_sum_is_noticed_before_the_host_waits_for_the_gpu(pair):
    first, second, nccl, threads = pair
    meeting = threads.submit(second.gather, 0)  # It gets as far as the meeting, and no further.
    first.mean(torch.ones(3), 1)
    meeting.result()
    second.leave()
    with pytest.raises(PeerLost):
        first.wait_for_means()
    assert nccl.is_aborted
