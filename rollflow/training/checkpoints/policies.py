"""A checkpoint's policies, opened without Ray and without unpickling."""

import contextlib
import inspect
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError, suggest
from rollflow.core.imports import import_object
from rollflow.core.notices import say_once
from rollflow.core.settings import Config, merged
from rollflow.policies import Policy
from rollflow.policies.placement import ON_THE_CPU
from rollflow.policies.policy import for_acting
from rollflow.training.checkpoints.descriptions import (
    describe_space,
    describe_value,
    import_path,
    space_from,
    value_from,
)
from rollflow.training.checkpoints.encoding import decode, holds_a_pickle
from rollflow.training.checkpoints.files import CheckpointFiles, local_folder

# A subclass that changes only these chooses actions exactly as its base does.
_FOR_LEARNING_ONLY = {
    "loss",
    "stats",
    "make_optimizer",
    "postprocess_fragment",
    "postprocess_trajectory",
    "get_default_config",
    "config_sections",
    "hyper_keys",
}


def describe_policy(policy: Policy) -> dict[str, Any]:
    own = type(policy)
    return {
        "name": own.__name__,
        "class": import_path(own) or f"{own.__module__}:{own.__qualname__}",
        "acts_like": _importable_stand_in(own),
        "observation_space": describe_space(policy.observation_space),
        "action_space": describe_space(policy.action_space),
        "config": describe_value(policy.config),
    }


def _importable_stand_in(policy_class: type) -> str | None:
    """The nearest class outside a script that acts the same, if there is one."""
    for cls in policy_class.__mro__:
        if cls.__module__ != "__main__" and issubclass(cls, Policy) and (path := import_path(cls)):
            members = {name for name in dir(cls) if not name.startswith("__") or name == "__init__"}
            same = (
                inspect.getattr_static(policy_class, name) is inspect.getattr_static(cls, name)
                for name in members - _FOR_LEARNING_ONLY
            )
            return path if all(same) else None
    return None


def read_weights(files: CheckpointFiles, policy_id: str) -> dict[str, np.ndarray]:
    return safetensors.load(files.read(files.manifest["policies"][policy_id]["weights"]))


def load_policy(
    directory: Any,
    policy_id: str = DEFAULT_POLICY_ID,
    *,
    framework: str | None = None,
    policy_class: type[Policy] | None = None,
    config: Config | None = None,
) -> Policy:
    """A checkpoint's policy, ready for raw observations: it applies its saved normalisers.

    This needs no Ray and unpickles nothing, but imports the classes that the checkpoint names.
    Give `policy_class`, or keys of `config` such as `model.custom_model`, for any that has moved.
    It runs on the CPU, in the framework that saved it unless `framework` names the other.
    """
    config = {**(config or {}), **({} if framework is None else {"framework": framework})}
    with local_folder(directory) as folder:
        return _load(CheckpointFiles(folder), policy_id, policy_class, config)


def _load(
    files: CheckpointFiles, policy_id: str, policy_class: type[Policy] | None, config: Config | None
) -> Policy:
    if policy_id not in (saved := files.manifest["policies"]):
        raise files.refusal(f"it has no policy {policy_id!r}. {suggest(policy_id, saved)[:-1]}")
    entry, weights = saved[policy_id], read_weights(files, policy_id)
    policy_class = policy_class or _find_class(files, entry)
    # No seed: setting one would reseed the caller's global generator.
    settings = _settings(files, entry["config"], merged({"seed": None, **ON_THE_CPU}, config or {}))
    spaces = space_from(entry["observation_space"]), space_from(entry["action_space"])
    policy = policy_class(*spaces, settings)
    state, pickled = _plain_state(files, policy_id)
    state = for_acting({**state, "weights": weights})
    try:
        if pickled:
            say_once(f"load_policy unpickles nothing, so the policy starts without its {pickled}.")
            Policy.set_state(policy, state)
        else:
            policy.set_state(state)
    except ValueError as error:
        raise files.refusal(str(error).rstrip(".")) from error
    return policy


def _plain_state(files: CheckpointFiles, policy_id: str) -> tuple[dict[str, Any], list[str]]:
    """The policy's state, and the names of those parts of it that would need unpickling."""
    saved = json.loads(files.read("state.json"))["workers"][0]["policies"][policy_id]
    arrays = safetensors.load(files.read("state.safetensors"))
    saved.pop("learner", None)
    pickled = [name for name, part in saved.items() if holds_a_pickle(part)]
    return decode({n: part for n, part in saved.items() if n not in pickled}, arrays, []), pickled


def _find_class(files: CheckpointFiles, entry: Mapping[str, Any]) -> type[Policy]:
    for path in filter(None, (entry["class"], entry["acts_like"])):
        try:
            found = import_object(path)
        except ConfigError:
            continue
        if isinstance(found, type) and issubclass(found, Policy):
            return found
    raise files.refusal(
        f"its policy class, {entry['class']}, cannot be imported from here. "
        "Run from its module's folder, add that to PYTHONPATH, or give load_policy policy_class"
    )


def _settings(files: CheckpointFiles, saved: Mapping[str, Any], changes: Config) -> dict[str, Any]:
    """The model's settings must be there. Training's, such as `env`, are not even imported."""
    settings = {}
    for key in saved.keys() - {"model", "env", "env_config", "callbacks", "multiagent"}:
        with contextlib.suppress(ConfigError):
            settings[key] = value_from(saved[key])
    model = settings["model"] = {}
    for key in saved["model"].keys() - changes.get("model", {}).keys():
        try:
            model[key] = value_from(saved["model"][key])
        except ConfigError as error:
            advice = f"Pass it as config={{'model': {{{key!r}: ...}}}}"
            raise files.refusal(f"it needs 'model.{key}'. {error} {advice}") from error
    return merged(settings, changes)
