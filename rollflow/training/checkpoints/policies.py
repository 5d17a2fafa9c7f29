"""A checkpoint's policies. Each has files of its own, so that it can be loaded alone."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import CheckpointError, suggest
from rollflow.core.notices import warn_once
from rollflow.core.settings import Config, merged
from rollflow.core.trust import Trust, Unloadable, Untrusted, imports_limited_to, path_of
from rollflow.learning.placement import ON_THE_CPU
from rollflow.policies import Policy
from rollflow.policies.action_scaling import ActionScaling
from rollflow.policies.policy import for_acting
from rollflow.training.checkpoints.descriptions import describe_space, import_path, space_from
from rollflow.training.checkpoints.encoding import Decoder, Encoder, Verbatim
from rollflow.training.checkpoints.files import CheckpointFiles, CheckpointWriter, read_checkpoint
from rollflow.training.checkpoints.kept import best_checkpoint
from rollflow.workers.league import RUN_KEYS, PolicyCopy, acting_spec
from rollflow.workers.policy_specs import PolicySpec

# A subclass that changes only these chooses actions exactly as its base does.
_FOR_LEARNING_ONLY = {
    "loss",
    "objectives",
    "stats",
    "make_optimizer",
    "postprocess_fragment",
    "postprocess_trajectory",
    "get_default_config",
    "config_sections",
    "hyper_keys",
}


def write_policies(
    writer: CheckpointWriter, worker: Any, states: Mapping[str, dict[str, Any]]
) -> None:
    """Writes a part and a file of weights for each policy. Removes the weights from `states`."""
    entries = writer.manifest["policies"] = {}
    for name, policy in worker.policy_map.items():
        spec = PolicySpec(
            type(policy), policy.observation_space, policy.action_space, policy.config
        )
        entries[name] = _write_policy(writer, len(entries), spec, states[name])
        entries[name] |= {"added": True} if name in worker.league.added else {}
    for name, snapshot in worker.league.snapshots.items():
        entries[name] = _write_policy(writer, len(entries), snapshot.spec, dict(snapshot.state))
        entries[name] |= {"added": True, "frozen": True, "source": snapshot.source}


def _write_policy(
    writer: CheckpointWriter, number: int, spec: Any, state: dict[str, Any]
) -> dict[str, Any]:
    entry = {"part": f"policy-{number}", "weights": f"weights-{number}.safetensors"}
    weights = {name: np.asarray(w, order="C") for name, w in state.pop("weights").items()}
    writer.write(entry["weights"], safetensors.save(weights))
    saved = {
        "name": spec.policy_class.__name__,
        "class": import_path(spec.policy_class) or path_of(spec.policy_class),
        "acts_like": _importable_stand_in(spec.policy_class),
        "observation_space": Verbatim(describe_space(spec.observation_space)),
        "action_space": Verbatim(describe_space(spec.action_space)),
        "config": {key: value for key, value in spec.config.items() if key not in RUN_KEYS},
        "state": for_acting(state),
    }
    Encoder(entry["part"], writer.write).save(saved)
    return entry


def _importable_stand_in(policy_class: type) -> str | None:
    """Returns the path of the nearest importable base class that acts the same, or None."""
    for cls in policy_class.__mro__:
        if cls.__module__ != "__main__" and issubclass(cls, Policy) and (path := import_path(cls)):
            members = {name for name in dir(cls) if not name.startswith("__") or name == "__init__"}
            same = (
                inspect.getattr_static(policy_class, name) is inspect.getattr_static(cls, name)
                for name in members - _FOR_LEARNING_ONLY
            )
            return path if all(same) else None
    return None


def saved_policy(files: CheckpointFiles, policy_id: str) -> Decoder:
    """Returns the decoder of a policy's part, as `write_policies` wrote it."""
    entries = files.manifest["policies"]
    if policy_id not in entries:
        raise files.refusal(f"it has no policy {policy_id!r}. {suggest(policy_id, entries)[:-1]}")
    return files.part(entries[policy_id]["part"])


def saved_weights(files: CheckpointFiles, policy_id: str) -> dict[str, np.ndarray]:
    """Returns a policy's weights, by name."""
    return safetensors.load(files.read(files.manifest["policies"][policy_id]["weights"]))


def scales_actions_alike(policy: Policy, saved: Mapping[str, Any]) -> bool:
    """Whether the weights of a saved policy would mean the same actions in this one."""
    enabled = saved["config"]["normalize_actions"] and policy.rescales_actions
    scaling = ActionScaling(policy.action_layout, enabled)
    return scaling.is_identity == policy.action_scaling.is_identity


def read_policy(
    files: CheckpointFiles, policy_id: str, policy_class: type[Policy] | None, changes: Config
) -> Policy:
    """Makes a saved policy on the CPU, with `changes` laid over its saved config."""
    part = saved_policy(files, policy_id)
    saved = part.data
    policy_class = policy_class or _class_of(saved, files.trust)
    # No seed: setting one would reseed the caller's global generator.
    changes = merged({"seed": None, **ON_THE_CPU}, changes)
    config = merged(_config_of(part, changes), changes)
    state = _loadable(part, encoded := for_acting(saved["state"]))
    spaces = space_from(saved["observation_space"]), space_from(saved["action_space"])
    with imports_limited_to(files.trust, files.folder.address):
        policy = policy_class(*spaces, config)
        if not scales_actions_alike(policy, saved):
            raise Unloadable("its weights would mean other actions with this 'normalize_actions'")
        if state.keys() != encoded.keys():
            state = policy.get_state() | state
        try:
            policy.set_state({**state, "weights": saved_weights(files, policy_id)})
        except CheckpointError:
            raise
        except ValueError as error:
            raise files.refusal(str(error).rstrip(".")) from error
    return policy


def saved_copy(
    files: CheckpointFiles, policy_id: str, known: Mapping[str, type], framework: str
) -> PolicyCopy:
    """Returns a saved policy as data. Its class is looked for among the `known` ones first."""
    part, entry = saved_policy(files, policy_id), files.manifest["policies"][policy_id]
    saved = part.data
    policy_class = known.get(saved["name"]) or _class_of(saved, files.trust)
    spaces = space_from(saved["observation_space"]), space_from(saved["action_space"])
    config = dict(_config_of(part, {}))
    if not (config["model"]["custom_model"] or getattr(policy_class, "framework", None)):
        config["framework"] = framework
    state = _loadable(part, saved["state"]) | {"weights": saved_weights(files, policy_id)}
    return PolicyCopy(acting_spec(policy_class, spaces, config), state, entry.get("source"))


def _class_of(saved: Mapping[str, Any], trust: Trust) -> type[Policy]:
    """Returns the policy's own class if it can be found, and otherwise one that acts like it."""
    path = saved["class"]
    is_a_scripts = path.startswith("__main__:") or "<locals>" in path
    for candidate in filter(None, (path, saved["acts_like"])):
        try:
            found = trust.find(candidate)
        except (Unloadable, Untrusted) as error:
            if isinstance(error, Unloadable) or (is_a_scripts and candidate == path):
                continue
            raise
        if not (isinstance(found, type) and issubclass(found, Policy)):
            raise Unloadable(f"it gives {candidate} as a policy's class, which it is not")
        return found
    raise Unloadable(
        f"its policy class, {path}, cannot be imported from here. "
        "Run from its module's folder, add that to PYTHONPATH, or give load_policy policy_class"
    )


def _config_of(part: Decoder, changes: Config) -> Config:
    """Decodes the keys that `changes` does not replace. Only the model's are required."""
    saved = part.data["config"]
    replaced = {key for key, value in changes.items() if not isinstance(value, dict)}
    skipped = {"model", *RUN_KEYS, *replaced}
    config = _loadable(part, {key: data for key, data in saved.items() if key not in skipped})
    model = config["model"] = {}
    for key in saved["model"].keys() - changes.get("model", {}).keys():
        try:
            model[key] = part.decode(saved["model"][key])
        except Unloadable as reason:
            advice = f"Pass it as config={{'model': {{{key!r}: ...}}}}"
            raise Unloadable(f"it needs 'model.{key}', and {reason}. {advice}") from reason
    return config


def _loadable(part: Decoder, encoded: Mapping[str, Any]) -> dict[str, Any]:
    """Decodes each entry that can be loaded, and gives a notice for each that cannot."""
    loaded = {}
    for key, data in encoded.items():
        try:
            loaded[key] = part.decode(data)
        except Unloadable as reason:
            warn_once(f"The policy starts without its saved {key!r}, because {reason}.")
    return loaded


def load_policy(
    directory: Any,
    policy_id: str = DEFAULT_POLICY_ID,
    *,
    framework: str | None = None,
    policy_class: type[Policy] | None = None,
    config: Config | None = None,
    trust: Any = False,
    best: bool = False,
) -> Policy:
    """Returns the policy `policy_id` of the checkpoint in `directory`.

    The policy takes raw observations, since it applies its saved normalisers.
    It runs on the CPU without Ray, in the framework that saved it or else in `framework`.
    Give `policy_class`, or keys of `config` such as `model.custom_model`, for any that has moved.
    `trust` lists classes and modules that it may import, or is True for any.
    With `best`, `directory` is a run's folder, and the policy is from its best kept checkpoint.
    """
    changes = {**(config or {}), **({} if framework is None else {"framework": framework})}
    return read_checkpoint(
        best_checkpoint(directory) if best else directory,
        Trust.of(trust).with_config(changes),
        lambda files: read_policy(files, policy_id, policy_class, changes),
    )
