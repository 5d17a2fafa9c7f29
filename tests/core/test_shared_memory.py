import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollflow.core.shared_memory import Attachment, Slots
from rollflow.dataflow import serialized
from rollflow.workers.weights import PackedWeights, Snapshot, WeightSync

MOVES = st.tuples(
    st.sampled_from(["lend", "fill", "receive", "keep a view", "drop"]), st.integers(0)
)


@given(st.lists(MOVES, max_size=120))
def test_a_slot_always_has_one_owner_and_an_item_never_changes(moves):
    attachment, unpacker = Attachment(), serialized.Unpacker()
    unpacker.unpack(serialized.pack(np.zeros(50), None, attachment), None, 0)
    slots, lent, filled, held = unpacker._slots, [], [], []

    def move(number, kind, which):
        if kind == "lend":
            lent.append(unpacker.lease())
        elif kind == "fill" and lent:
            lease = lent.pop(which % len(lent))
            item = {"a": np.full(30, number), "b": np.full((2, 5), number)}
            packed = serialized.pack(item, lease and lease.address, attachment)
            filled.append((number, packed, lease))
        elif kind == "receive" and filled:
            sent, packed, lease = filled.pop(which % len(filled))
            assert (pickle.loads(packed)[-1] is None) == (lease is not None)
            held.append((sent, unpacker.unpack(packed, lease, 0), lease and lease.address))
        elif kind == "keep a view" and held:
            sent, item, address = held.pop(which % len(held))
            held.append((sent, {"b": item["b"][1:]}, address))
        elif kind == "drop" and held:
            held.pop(which % len(held))

    for number, (kind, which) in enumerate(moves):
        move(number, kind, which)
        addresses = [lease.address for lease in (*lent, *(f[2] for f in filled)) if lease]
        addresses += [address for _, _, address in held if address]
        owned = [address.offset // slots.size for address in addresses]
        assert sorted(owned + slots.free) == list(range(serialized._SLOTS_PER_SHARD))
        assert all((array == sent).all() for sent, item, _ in held for array in item.values())


def test_an_item_that_outgrows_its_slot_travels_whole_and_the_next_slots_fit_it():
    attachment, unpacker, in_a_slot = Attachment(), serialized.Unpacker(), []
    for size in (10, 10, 1000, 1000):
        lease = unpacker.lease()
        packed = serialized.pack(np.arange(size), lease and lease.address, attachment)
        item = unpacker.unpack(packed, lease, 0)
        assert item.tolist() == list(range(size))
        assert not item.flags.writeable
        in_a_slot.append(lease is not None and np.shares_memory(item, lease.view))
    assert in_a_slot == [False, True, False, True]


def test_a_path_that_leads_to_some_other_file_is_not_opened():
    first, second = Slots(1, 8).lease(), Slots(1, 8).lease()
    with pytest.raises(OSError):
        Attachment().view(first.address._replace(path=second.address.path))


def test_a_reader_of_weights_gets_one_version_or_an_error():
    def snapshot(version):
        return Snapshot({"p": PackedWeights.of({"w": np.full(9, version)}, version)})

    def share(snapshot):
        _, (shared,) = pickle.loads(sync._share(snapshot).payload)
        return shared

    sync, kept = WeightSync(None), snapshot(1)
    first, second = share(kept), share(snapshot(2))
    sync._share(snapshot(3))
    assert first.read(Attachment())["p"].unpacked()["w"].tolist() == [1] * 9
    with pytest.raises(RuntimeError, match="reused"):
        second.read(Attachment())
