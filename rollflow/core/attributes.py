"""Reading and writing what an object holds, whatever kind of object it is.

An object is saved in one of three ways. It has accessors, such as `get_state` and `set_state`. Or
it has members, such as attributes or items, that are followed one by one. Or it is one value,
which is pickled whole. An external object, such as a lock or a worker, is not saved at all.
"""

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

from rollflow.core.pickling import is_ez_pickle
from rollflow.core.trust import defines_reduce, is_users, package_of

SCALARS = (bool, int, float, complex, str, bytes, np.generic, type(None), range)

# A larger list or dictionary is treated as one value.
_MOST_MEMBERS = 1000
# Objects of these packages belong to the rest of a run, or only display it.
_EXTERNAL_PACKAGES = {"_thread", "concurrent", "logging", "queue", "threading"}
_EXTERNAL_PACKAGES |= {"matplotlib", "pygame", "ray", "rich", "tensorboardX", "tqdm"}
_ROLLFLOWS_DATA = ("rollflow.batches", "rollflow.envs")
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)

Members = dict[Any, Any]
Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]


class PublicData:
    """Stands for the public attributes of a class or of a PyTorch module that are not code."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner


def is_external(value: Any) -> bool:
    """Whether it is external to whoever holds it, as a lock, a log or a worker is."""
    kind = type(value)
    is_ours = any(package_of(base) == "rollflow" for base in kind.__mro__)
    if isinstance(value, type | types.ModuleType):
        return True
    if is_ours and getattr(value, "is_saved", False) is True:  # The run saves it elsewhere.
        return True
    if isinstance(value, io.IOBase) and not hasattr(value, "getvalue"):
        return value.closed or value.writable()
    if package_of(kind) == "rollflow":
        is_data = kind is PublicData or kind.__module__.startswith(_ROLLFLOWS_DATA)
        return not is_data and accessors_of(value) is None
    return package_of(kind) in _EXTERNAL_PACKAGES


def is_constant(value: Any) -> bool:
    """Whether it is a scalar or a tuple of constants, which any code may share."""
    return all(map(is_constant, value)) if type(value) is tuple else isinstance(value, SCALARS)


def is_torch(value: Any, module: str, name: str) -> bool:
    """Whether it is of this class of PyTorch's. If that is not imported, it cannot be."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def accessors_of(value: Any) -> Accessors | None:
    """Returns the functions that get and set its state, if it has such a pair."""
    if isinstance(value, np.random.Generator):
        generator = value.bit_generator
        return lambda: generator.state, functools.partial(setattr, generator, "state")
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if is_torch(value, "torch.optim", "Optimizer"):
        return _optimizer_accessors(value)
    if is_torch(value, "torch.nn", "Module"):
        return _module_accessors(value)
    pairs = [("get_state", "set_state"), ("state_dict", "load_state_dict")]
    if package_of(type(value)) != "rollflow":
        pairs.append(("get_weights", "set_weights"))
    for getter, setter in pairs:
        if hasattr(type(value), getter) and hasattr(type(value), setter):
            return getattr(value, getter), getattr(value, setter)
    return None


def _optimizer_accessors(optimizer: Any) -> Accessors:
    """They restore a setting such as `lr` only if the optimizer was made with the same one."""
    made_with = optimizer.state_dict()["param_groups"]

    def set_state(state: tuple[Any, list[Any]]) -> None:
        for saved, then, now in zip(state[0]["param_groups"], state[1], made_with, strict=False):
            saved |= {key: value for key, value in now.items() if then.get(key) != value}
        optimizer.load_state_dict(state[0])

    return lambda: (optimizer.state_dict(), made_with), set_state


def _module_accessors(module: Any) -> Accessors:
    """They include the gradients, which an operator may add up over several calls."""

    def set_state(state: tuple[Any, list[Any]]) -> None:
        module.load_state_dict(state[0])
        for parameter, gradient in zip(module.parameters(), state[1], strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)

    return lambda: (module.state_dict(), [p.grad for p in module.parameters()]), set_state


def has_been_drawn_from(value: Any) -> bool:
    """Whether it is a NumPy generator that has moved on from its seed."""
    if not isinstance(value, np.random.Generator):
        return False
    source: Any = value.bit_generator
    return repr(type(source)(source.seed_seq).state) != repr(source.state)


def has_members(value: Any, packages: Collection[str]) -> bool:
    """Whether its members are followed one by one. Of libraries, only these `packages`' are."""
    kind = type(value)
    if kind in (list, tuple):
        return len(value) <= _MOST_MEMBERS and not all(isinstance(x, SCALARS) for x in value)
    if isinstance(value, dict):
        is_plain = dict.__len__(value) <= _MOST_MEMBERS and all(map(is_constant, value))
        return is_plain and not kind.__module__.startswith("rollflow.batches")
    if kind in (*_CALLABLES, types.CellType, types.SimpleNamespace, PublicData):
        return True
    is_followed = kind.__module__ == "argparse" or is_users(kind) or package_of(kind) in packages
    return is_followed and _attributes_of(value) is not None


def _attributes_of(value: Any) -> Members | None:
    """Returns the attributes that pickling would keep, or None if it has other state too."""
    if is_ez_pickle(value) or type(value) is types.SimpleNamespace:
        return dict(vars(value))
    if defines_reduce(type(value)):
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
    """Returns a new dictionary of its members: items, attributes, or what a function holds."""
    kind = type(holder)
    if kind is PublicData:
        public = ((n, v) for n, v in vars(holder.owner).items() if not n.startswith("_"))
        return {n: v for n, v in public if not (callable(v) or hasattr(v, "__get__"))}
    if isinstance(holder, queue.Queue):
        return {"queue": holder.queue}
    if isinstance(holder, dict):
        return dict(holder)
    if kind in (list, tuple):
        return dict(enumerate(holder))
    if kind is types.CellType:  # It is empty until its variable has a value.
        return {} if holder == types.CellType() else {"value": holder.cell_contents}
    if kind is types.FunctionType:
        return _members_of_function(holder)
    if kind is types.MethodType:
        return {"self": holder.__self__}
    if kind is functools.partial:
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    return _attributes_of(holder) or {}


def _members_of_function(function: types.FunctionType) -> Members:
    """Returns its closure's cells, its attributes, the globals it assigns, and its defaults."""
    code = function.__code__
    members: Members = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    if vars(function):
        members["(attributes)"] = vars(function)
    assigned = sorted(_assigned_globals(code) & function.__globals__.keys())
    members |= {name: function.__globals__[name] for name in assigned}
    return members | {"(defaults)": function.__defaults__, **(function.__kwdefaults__ or {})}


@functools.cache
def _assigned_globals(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL"}


def write_members(holder: Any, members: Mapping[Any, Any]) -> None:
    """Makes these its members, in place. What cannot change, such as a tuple, is left alone."""
    kind = type(holder)
    if isinstance(holder, dict):
        holder.clear()
        for key, value in members.items():  # Not `update`, which a `Counter` takes for adding.
            holder[key] = value
    elif kind is PublicData:
        for name in read_members(holder).keys() - members.keys():
            delattr(holder.owner, name)
        for name, value in members.items():
            setattr(holder.owner, name, value)
    elif isinstance(holder, queue.Queue):
        holder.queue = members["queue"]
    elif kind is list:
        holder[:] = members.values()
    elif kind is types.CellType:
        holder.cell_contents = members.get("value")
    elif kind is types.FunctionType:
        assigned = _assigned_globals(holder.__code__) & members.keys()
        holder.__globals__.update({name: members[name] for name in assigned})
    elif kind not in (tuple, *_CALLABLES):
        for name in read_members(holder):
            object.__delattr__(holder, name)
        for name, value in members.items():
            if isinstance(getattr(kind, name, None), types.MemberDescriptorType):
                object.__setattr__(holder, name, value)
            else:
                vars(holder)[name] = value


def can_refill(value: Any) -> bool:
    """Whether `refill` can give it other contents, so that whoever shares it sees those."""
    is_array = type(value) is np.ndarray or is_torch(value, "torch", "Tensor")
    return is_array or isinstance(value, list | dict | set | deque | bytearray)


def contents_of(value: Any) -> Any:
    """Returns another object with the same contents, for `refill`."""
    return value.detach() if is_torch(value, "torch", "Tensor") else copy.copy(value)


def refill(value: Any, contents: Any) -> None:
    """Replaces the contents of a container or an array, in place."""
    if is_torch(value, "torch", "Tensor"):
        value.detach().copy_(contents)
    elif type(value) is np.ndarray:
        if value.flags.writeable:  # If not, it has changed with the array that it is a view of.
            value[...] = contents
    elif isinstance(value, dict):
        write_members(value, contents)
    else:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(contents)
