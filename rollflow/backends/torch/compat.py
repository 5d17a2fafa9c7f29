"""The only module that uses PyTorch's private names.

A release of PyTorch may rename any of them. Each group is probed once, when it is first needed.
If it is missing there is one warning, and a slower path that uses only public names takes over.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from rollflow.core.errors import ConfigError
from rollflow.core.notices import warn_once

# The attributes in which a module keeps its members, and in which hooks are kept.
TABLES = {"parameters": "_parameters", "buffers": "_buffers", "children": "_modules"}
_UNSAVED_BUFFERS = "_non_persistent_buffers_set"
_GRADIENT_HOOKS = "_backward_hooks"
FORWARD_HOOKS = "_forward_hooks", "_forward_pre_hooks"
# A recurrent layer makes these again whenever it finds other weights in its tables.
RNN_CACHES = "_flat_weights", "_flat_weight_refs"


def _capability(fallback: str) -> Callable[[Callable[[], Any]], Callable[[], Any]]:
    """Caches a probe's result. If the probe raises, warns of `fallback` and caches None."""

    def probed(probe: Callable[[], Any]) -> Any:
        try:
            return probe()
        except Exception as error:
            warn_once(f"PyTorch {torch.__version__} has changed ({error}), so {fallback}.")
            return None

    return lambda probe: functools.cache(functools.partial(probed, probe))


@_capability("models are read through its public accessors, which is slower")
def has_tables() -> Any:
    return [getattr(nn.Module(), name) for name in (*TABLES.values(), _UNSAVED_BUFFERS)]


def table(module: nn.Module, kind: str) -> MutableMapping[str, Any]:
    """Returns a live mapping of a module's own "parameters", "buffers" or "children"."""
    return getattr(module, TABLES[kind]) if has_tables() else _PublicTable(module, kind)


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Returns the names of a module's own buffers that `state_dict` leaves out."""
    if has_tables():
        return getattr(module, _UNSAVED_BUFFERS)
    return table(module, "buffers").keys() - module.state_dict().keys()


class _PublicTable(MutableMapping[str, Any]):
    """One of a module's tables, read and written through its attributes."""

    def __init__(self, module: nn.Module, kind: str) -> None:
        self._module = module
        options = {} if kind == "children" else {"recurse": False, "remove_duplicate": False}
        self._members = functools.partial(getattr(module, f"named_{kind}"), **options)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._members())

    def __len__(self) -> int:
        return len(dict(self._members()))

    def __getitem__(self, name: str) -> Any:
        return getattr(self._module, name, None)

    def __setitem__(self, name: str, value: Any) -> None:
        vars(self._module).pop(name, None)
        if isinstance(value, nn.Parameter) == isinstance(self[name], nn.Parameter):
            setattr(self._module, name, value)
        else:  # `setattr` would refuse it or move it to another table. This hides the member.
            vars(self._module)[name] = value

    def __delitem__(self, name: str) -> None:
        delattr(self._module, name)


@_capability("models act and learn eagerly, and gradient hooks run on the first tower alone")
def has_hook_tables() -> Any:
    forward = [getattr(nn.Module(), name) for name in FORWARD_HOOKS]
    return forward, getattr(Tensor, _GRADIENT_HOOKS)


def gradient_hooks(parameter: Tensor) -> tuple[Callable[..., Any], ...]:
    """Returns the hooks that `register_hook` has put on a parameter."""
    hooks = getattr(parameter, _GRADIENT_HOOKS, None)
    return tuple(hooks.values()) if hooks else ()


@_capability("your own models act in PyTorch instead of NumPy, which is slower")
def dispatch_mode() -> Any:
    """Returns a context manager class. `Mode(handle)` calls `handle` in place of each operator."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __init__(self, handle: Callable[..., Any]) -> None:
            super().__init__()
            self._handle = handle

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Or the first use would import Dynamo, which takes a second.

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._handle(func, args, kwargs or {})

    return Mode


@_capability("target networks are updated one weight at a time, which is slower")
def has_foreach() -> Any:
    return torch._foreach_copy_, torch._foreach_lerp_


def lerp_all(targets: list[Tensor], sources: list[Tensor], share: float) -> None:
    """Moves each target, in place, `share` of the way to its source."""
    if not has_foreach():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source if share == 1 else target.lerp(source, share))
    elif share == 1:
        torch._foreach_copy_(targets, sources)
    else:
        torch._foreach_lerp_(targets, sources, share)


# These have no probe. `TraceCache` falls back to eager updates if they raise, for any reason.
def written_arguments(operator: Any) -> list[str]:
    """Returns the names of the arguments that an ATen operator declares that it writes to."""
    arguments = operator._schema.arguments
    return [one.name for one in arguments if one.alias_info and one.alias_info.is_write]


@contextlib.contextmanager
def unchecked_distributions() -> Iterator[None]:
    """Turns off the checks of `torch.distributions`, which branch on tensors."""
    base = torch.distributions.Distribution
    before = base._validate_args
    base.set_default_validate_args(False)
    try:
        yield
    finally:
        base.set_default_validate_args(before)


def named_arguments(operator: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """Returns every argument of a call of an ATen operator by name, with defaults filled in."""
    defaults = {one.name: one.default_value for one in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def trace(function: Callable[..., Any], decompositions: Any, examples: Sequence[Tensor]) -> Any:
    """Returns the FX graph of a function, without running it on the examples."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, decompositions, "fake", _allow_non_fake_inputs=True)(*examples)


def compile_graph(graph: Any, examples: list[Any]) -> Any:
    """Compiles an FX graph with Inductor. Dynamo is left out, since it checks guards every call."""
    from torch import _inductor
    from torch._inductor import cpp_builder, exc

    options: dict[str, Any] = {"compile_threads": 1}  # No pool of processes to outlive the run.
    if examples[0].is_cpu:  # Calling small kernels from Python costs more than running them.
        options["cpp_wrapper"] = True
        try:
            cpp_builder.get_cpp_compiler()
        except exc.InvalidCxxCompiler:
            raise RuntimeError("no C++ compiler was found; install g++, or set CXX") from None
    return _inductor.compile(graph, examples, options)


def process_group(on_gpus: bool, address: str, timeout: timedelta, *arguments: Any) -> Any:
    """Returns an NCCL group, or a Gloo group bound to `address`, given `store, rank, size`.

    Raises `ConfigError` if the options are missing, since Gloo might then listen on any interface.
    """
    try:
        group: Any = distributed.ProcessGroupNCCL if on_gpus else distributed.ProcessGroupGloo
        options = group.Options() if on_gpus else group._Options()
        options._timeout = timeout
        if not on_gpus:
            options._devices = [group.create_device(hostname=address)]
        return group(*arguments, options)
    except (AttributeError, TypeError) as error:
        raise ConfigError(
            f"DD-PPO cannot set up its process group on PyTorch {torch.__version__} ({error}). "
            "Use PyTorch 2.11 to 2.13, or PPO."
        ) from error
