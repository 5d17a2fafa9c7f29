"""Reading and writing what an object holds, whatever kind of object it is."""

import contextlib
import copy
import dis
import functools
import io
import queue
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from rollflow.core.trust import is_users, package_of

MOST_MEMBERS = 1000
"""A larger list or dictionary is treated as one value."""

SCALARS = (bool, int, float, complex, str, bytes, np.generic, type(None), range)
# Objects of these packages link to the rest of a run, or only draw it.
_LINKING = {"_thread", "concurrent", "logging", "queue", "threading"}
_LINKING |= {"matplotlib", "pygame", "ray", "rich", "tensorboardX", "tqdm"}
_ROLLFLOWS_DATA = ("rollflow.batches", "rollflow.envs")

Members = dict[Any, Any]
Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]


class PublicData:
    """Stands for the public attributes of a class or of a PyTorch module that are not code."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def read(self) -> Members:
        public = ((n, v) for n, v in vars(self.owner).items() if not n.startswith("_"))
        return {n: v for n, v in public if not (callable(v) or hasattr(v, "__get__"))}

    def write(self, members: Mapping[str, Any]) -> None:
        for name in self.read().keys() - members.keys():
            delattr(self.owner, name)
        for name, value in members.items():
            setattr(self.owner, name, value)


def is_link(value: Any) -> bool:
    """Whether it is no state of whoever holds it, as a lock, a log or a worker is not."""
    kind = type(value)
    if isinstance(value, type | types.ModuleType) or _is_saved_elsewhere(value):
        return True
    if isinstance(value, io.IOBase) and not hasattr(value, "getvalue"):
        return value.closed or value.writable()
    if package_of(kind) == "rollflow":
        return not kind.__module__.startswith(_ROLLFLOWS_DATA) and accessors_of(value) is None
    return package_of(kind) in _LINKING


def _is_saved_elsewhere(value: Any) -> bool:
    is_ours = any(package_of(base) == "rollflow" for base in type(value).__mro__)
    return is_ours and getattr(value, "is_saved", False) is True


def accessors_of(value: Any) -> Accessors | None:
    """The methods that give and take its state, if it has such a pair."""
    if isinstance(value, np.random.Generator):
        generator = value.bit_generator
        return lambda: generator.state, functools.partial(setattr, generator, "state")
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if isinstance(value, getattr(sys.modules.get("torch.optim"), "Optimizer", ())):
        return _optimizer_accessors(value)
    if is_module(value):
        return functools.partial(_module_state, value), functools.partial(_set_module_state, value)
    for names in (("get_state", "set_state"), ("state_dict", "load_state_dict")):
        if all(hasattr(type(value), name) for name in names):
            return getattr(value, names[0]), getattr(value, names[1])
    if package_of(type(value)) != "rollflow" and hasattr(type(value), "get_weights"):
        return (value.get_weights, value.set_weights) if hasattr(value, "set_weights") else None
    return None


def is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _optimizer_accessors(optimizer: Any) -> Accessors:
    """A setting such as `lr` is restored only if the optimizer was made with the same one."""
    made_with = optimizer.state_dict()["param_groups"]

    def set_state(state: tuple[Any, list[Any]]) -> None:
        for saved, then, now in zip(state[0]["param_groups"], state[1], made_with, strict=False):
            saved |= {key: value for key, value in now.items() if then.get(key) != value}
        optimizer.load_state_dict(state[0])

    return lambda: (optimizer.state_dict(), made_with), set_state


def has_been_drawn_from(value: Any) -> bool:
    """Whether it is a NumPy generator that has moved on from its seed."""
    if not isinstance(value, np.random.Generator):
        return False
    source: Any = value.bit_generator
    return repr(type(source)(source.seed_seq).state) != repr(source.state)


def _module_state(module: Any) -> tuple[Any, list[Any]]:
    """With the gradients, which an operator may add up over several calls."""
    return module.state_dict(), [parameter.grad for parameter in module.parameters()]


def _set_module_state(module: Any, state: tuple[Any, list[Any]]) -> None:
    module.load_state_dict(state[0])
    for parameter, gradient in zip(module.parameters(), state[1], strict=True):
        parameter.grad = None if gradient is None else gradient.to(parameter.device)


def has_members(value: Any, packages: Collection[str]) -> bool:
    """Whether its members are followed one by one. Of libraries, only these `packages`' are."""
    kind = type(value)
    if kind in (list, tuple):
        return len(value) <= MOST_MEMBERS and not all(isinstance(x, SCALARS) for x in value)
    if isinstance(value, dict):
        is_plain = dict.__len__(value) <= MOST_MEMBERS and all(map(_is_plain_key, value))
        return is_plain and not kind.__module__.startswith("rollflow.batches")
    if kind in _CALLABLES or kind in (types.CellType, types.SimpleNamespace, PublicData):
        return True
    if kind.__module__ == "argparse" or is_users(kind) or package_of(kind) in packages:
        return attributes_of(value) is not None
    return False


_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else isinstance(key, SCALARS)


def attributes_of(value: Any) -> Members | None:
    """Those that pickling would keep. None if it has state besides its attributes."""
    kind = type(value)
    if any(base.__name__ == "EzPickle" for base in kind.__mro__):
        return dict(vars(value))
    if kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return None
    try:
        reduced: Any = object.__reduce_ex__(value, 2)
    except Exception:  # It is written in C, or refuses to be pickled.
        return None
    _, arguments, state, *items = reduced
    attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
    if len(arguments) > 1 or any(items) or not isinstance(attributes, dict | None):
        return None
    own = getattr(value, "__dict__", {})
    if any(own.get(name, own) is not part for name, part in (attributes or {}).items()):
        return None
    return {**(attributes or {}), **(slots or {})} if isinstance(slots, dict | None) else None


def read_members(holder: Any) -> Members:
    if type(holder) is PublicData:
        return holder.read()
    if isinstance(holder, queue.Queue):
        return {"queue": holder.queue}
    if isinstance(holder, dict):
        return dict(holder)
    if type(holder) in (list, tuple):
        return dict(enumerate(holder))
    if type(holder) is types.CellType:
        with contextlib.suppress(ValueError):  # Its variable has no value yet.
            return {"value": holder.cell_contents}
        return {}
    if type(holder) is types.FunctionType:
        cells: Members = dict(
            zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        )
        assigned = _assigned_globals(holder.__code__) & holder.__globals__.keys()
        defaults = {"(defaults)": holder.__defaults__, **(holder.__kwdefaults__ or {})}
        cells |= {"(attributes)": vars(holder)} if vars(holder) else {}
        return cells | {name: holder.__globals__[name] for name in sorted(assigned)} | defaults
    if type(holder) is types.MethodType:
        return {"self": holder.__self__}
    if type(holder) is functools.partial:
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    if type(holder) is types.SimpleNamespace:
        return dict(vars(holder))
    return attributes_of(holder) or {}


@functools.cache
def _assigned_globals(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL"}


def write_members(holder: Any, members: Mapping[Any, Any]) -> None:
    """Makes these its members, in place. What cannot change, such as a tuple, is left alone."""
    if isinstance(holder, dict):
        holder.clear()
        for key, value in members.items():
            holder[key] = value
    elif type(holder) is PublicData:
        holder.write(members)
    elif isinstance(holder, queue.Queue):
        holder.queue = members["queue"]
    elif type(holder) is list:
        holder[:] = members.values()
    elif type(holder) is types.CellType:
        holder.cell_contents = members.get("value")
    elif type(holder) is types.FunctionType:
        assigned = _assigned_globals(holder.__code__) & members.keys()
        holder.__globals__.update({name: members[name] for name in assigned})
    elif type(holder) not in (tuple, *_CALLABLES):
        for name in read_members(holder):
            object.__delattr__(holder, name)
        for name, value in members.items():
            if isinstance(getattr(type(holder), name, None), types.MemberDescriptorType):
                object.__setattr__(holder, name, value)
            else:
                vars(holder)[name] = value


def can_refill(value: Any) -> bool:
    """Whether `refill` can give it other contents, so that whoever shares it sees those."""
    return isinstance(value, list | dict | set | deque | bytearray) or _is_array(value)


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray or _is_tensor(value)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def contents_of(value: Any) -> Any:
    """Another object with the same contents."""
    return value.detach() if _is_tensor(value) else copy.copy(value)


def refill(value: Any, contents: Any) -> None:
    if _is_tensor(value):
        value.detach().copy_(contents)
    elif type(value) is np.ndarray:
        if value.flags.writeable:  # If not, it has changed with the array that it is a view of.
            value[...] = contents
    elif isinstance(value, dict):
        write_members(value, contents)
    else:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(contents)
