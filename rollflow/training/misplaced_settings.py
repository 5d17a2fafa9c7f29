"""Settings that are written where nothing would read them."""

import inspect
from collections.abc import Collection, Iterator
from types import CodeType

from rollflow.core.errors import ConfigError

# Names that RLlib's trainers have had.
_ADVICE = {
    "config": "Call it default_config.",
    "_default_config": "Call it default_config.",
    "policy_class": "Call it default_policy.",
    "_policy_class": "Call it default_policy.",
    "default_policy_class": "Call it default_policy.",
    "training_step": "Define execution_plan instead.",
    "training_iteration_fn": "Define execution_plan instead.",
}


def refuse_unread_attributes(trainer_class: type, keys: Collection[str]) -> None:
    """Raises for a class attribute that is named like a setting and that no method uses."""
    own = [c for c in trainer_class.__mro__ if not c.__module__.startswith(("rollflow.", "ray."))]
    named = {name for cls in own for member in vars(cls).values() for name in _names_in(member)}
    for cls in own:
        for name, value in vars(cls).items():
            is_method = inspect.isroutine(value) or isinstance(value, property)
            is_setting = name in keys and (not is_method or name == "policy_mapping_fn")
            if (is_setting or name in _ADVICE) and (name not in named or name == "config"):
                advice = _ADVICE.get(name, f"Write default_config = {{{name!r}: ...}} instead.")
                raise ConfigError(f"Nothing reads {cls.__name__}.{name}. {advice}")


def _names_in(member: object) -> Iterator[str]:
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    code = inspect.unwrap(function).__code__ if inspect.isfunction(function) else function
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)
