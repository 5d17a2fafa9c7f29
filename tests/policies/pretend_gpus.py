"""GPUs for a PyTorch that has none. The numbers are real, and each storage is labelled.

Like real ones they refuse to mix devices, and they record what crosses to and from the host.
"""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rollflow.backends.torch import compat, ops, updater

CPU = torch.device("cpu")
READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__array__"}
READS |= {"__index__", "equal", "allclose", "nonzero", "argwhere", "masked_select", "unique"}
INDEXING = {"__getitem__", "__setitem__"}


def where(tensor):
    return getattr(tensor.untyped_storage(), "pretend_device", CPU)


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pretend_pinned")


class Record:
    def __init__(self):
        self.uploads = []  # (device, shape, whether it left the host free)
        self.uploaded_types = set()
        self.downloads = []  # The shape of each tensor that the host has waited to read.
        self.streams_copied_on = set()
        self.current = threading.local()

    def clear(self):
        self.uploads, self.downloads, self.streams_copied_on = [], [], set()

    @property
    def host_waits(self):
        return len(self.downloads) + sum(not is_free for *_, is_free in self.uploads)


class Mode(TorchFunctionMode):
    def __init__(self, record):
        super().__init__()
        self.record = record

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            device = where(args[0])
            return device if function.__self__.__name__ == "device" else device == CPU
        if name in ("__get__", "__set__", "_parse_to", "_has_compatible_shallow_copy_type"):
            return function(*args, **kwargs)
        if name == "cpu":
            return self.to(args[0], CPU)
        if name == "to":
            return self.to(*args, **kwargs)
        if name == "__deepcopy__":
            return self.labelled(args[0].clone(), where(args[0]))
        if name == "pin_memory":
            return self.labelled(args[0].clone(), pinned=True)
        if name == "copy_":
            self.crossing(args[1], where(args[0]), kwargs.get("non_blocking"))
            return function(*args, **kwargs)
        if name == "grad":
            pairs = zip(function(*args, **kwargs), args[1], strict=True)
            return tuple(g if g is None else self.labelled(g.clone(), where(w)) for g, w in pairs)
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        devices = {where(t) for t in tensors if t.dim() or where(t) != CPU}
        arrays = [x for x in tree_leaves((args, kwargs)) if isinstance(x, np.ndarray) and x.ndim]
        if len(devices) > 1 or (arrays and devices - {CPU}):
            raise RuntimeError(f"{name} was given tensors on {sorted(map(str, devices))}")
        masks = [t for t in tree_leaves(args[1:2]) if getattr(t, "dtype", None) == torch.bool]
        if (name in READS or (name in INDEXING and masks)) and where(args[0]) != CPU:
            assert name not in ("numpy", "__array__") or kwargs.get("force"), "NumPy on a GPU"
            self.record.downloads.append(tuple(args[0].shape))
        device, pinned = kwargs.pop("device", None), kwargs.pop("pin_memory", False)
        if name in ("tensor", "asarray", "as_tensor") and device and not tensors:
            self.crossing(function(*args, **kwargs), torch.device(device), non_blocking=False)
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.labelled(tensor, device or next(iter(devices), CPU), pinned)
        return result

    def to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        device = device or where(tensor)
        self.crossing(tensor, device, non_blocking)
        moved = tensor.to(dtype or tensor.dtype, copy=copy or device != where(tensor))
        return self.labelled(moved, device)

    def crossing(self, source, device, non_blocking):
        if where(source) == CPU != device:
            is_free = bool(non_blocking) and is_pinned(source)
            self.record.uploads.append((device.index, tuple(source.shape), is_free))
            self.record.uploaded_types.add((source.dim(), source.dtype))
            self.record.streams_copied_on.add(getattr(self.record.current, "stream", None))
        elif where(source) != CPU == device:
            self.record.downloads.append(tuple(source.shape))

    @staticmethod
    def labelled(tensor, device=CPU, pinned=False):
        tensor.untyped_storage().pretend_device = torch.device(device)
        if pinned:
            tensor.untyped_storage().pretend_pinned = True
        return tensor


def refuse_to_trace(*arguments):
    raise RuntimeError("these GPUs run only eagerly")


@contextlib.contextmanager
def pretend_gpus(monkeypatch, count):
    record = Record()

    @contextlib.contextmanager
    def stream(chosen):
        record.current.stream = chosen
        yield
        record.current.stream = None

    def enter_mode():
        Mode(record).__enter__()

    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "stream", stream)
    for name in ("Stream", "Event", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(torch.cpu, name))
    for name in ("get_rng_state", "set_rng_state", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(torch, "Generator", lambda device, real=torch.Generator: real())
    monkeypatch.setattr(compat, "trace", refuse_to_trace)
    monkeypatch.setattr(ops, "_constants", {})
    threads = functools.partial(ThreadPoolExecutor, initializer=enter_mode)
    monkeypatch.setattr(updater, "ThreadPoolExecutor", threads)
    with Mode(record):
        yield record
