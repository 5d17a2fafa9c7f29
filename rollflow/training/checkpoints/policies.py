"""A checkpoint's policies. Each has files of its own, so that it can be loaded alone."""

import functools
import inspect
from collections.abc import Callable, Mapping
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
from rollflow.training.checkpoints import migrations
from rollflow.training.checkpoints.descriptions import describe_space, import_path, space_from
from rollflow.training.checkpoints.encoding import Decoder, Encoder, Verbatim
from rollflow.training.checkpoints.files import CheckpointFiles, CheckpointWriter, read_checkpoint

# These are the run's and not a policy's. They may hold secrets, and name any of its code.
_OF_THE_RUN = {
    "env",
    "env_config",
    "callbacks",
    "multiagent",
    "evaluation_config",
    "checkpoint_trust",
}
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


def write_policies(
    writer: CheckpointWriter, policies: Mapping[str, Policy], states: Mapping[str, dict[str, Any]]
) -> None:
    """Takes the weights out of `states`."""
    entries = writer.contents["policies"] = {}
    for number, (name, policy) in enumerate(policies.items()):
        entry = entries[name] = {
            "part": f"policy-{number}",
            "weights": f"weights-{number}.safetensors",
        }
        weights = {n: np.asarray(w, order="C") for n, w in states[name].pop("weights").items()}
        writer.write(entry["weights"], safetensors.save(weights))
        own = type(policy)
        saved = {
            "name": own.__name__,
            "class": import_path(own) or path_of(own),
            "acts_like": _importable_stand_in(own),
            "observation_space": Verbatim(describe_space(policy.observation_space)),
            "action_space": Verbatim(describe_space(policy.action_space)),
            "config": {k: v for k, v in policy.config.items() if k not in _OF_THE_RUN},
            "state": for_acting(states[name]),
        }
        Encoder(entry["part"], writer.write).save(saved)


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


class SavedPolicies:
    def __init__(self, files: CheckpointFiles) -> None:
        self._files = files
        self.entries = files.manifest["policies"]

    @functools.cached_property
    def _format_1(self) -> tuple[Decoder, Any]:
        decoder = Decoder("state", self._files.read, self._files.trust)
        return decoder, decoder.data()["workers"][0]["policies"]

    def read(self, policy_id: str) -> tuple[dict[str, Any], Callable[..., Any]]:
        """What `write_policies` saved of it, still encoded, and the function that decodes that."""
        if self._files.manifest["version"] == 1:
            decoder, states = self._format_1
            saved = migrations.policy_from_format_1(self.entries[policy_id], states[policy_id])
            return saved, decoder.decode
        decoder = Decoder(self.entries[policy_id]["part"], self._files.read, self._files.trust)
        return decoder.data(), decoder.decode

    def weights(self, policy_id: str) -> dict[str, np.ndarray]:
        return safetensors.load(self._files.read(self.entries[policy_id]["weights"]))

    def load(self, policy_id: str, policy_class: type[Policy] | None, changes: Config) -> Policy:
        files = self._files
        if policy_id not in self.entries:
            hint = suggest(policy_id, self.entries)[:-1]
            raise files.refusal(f"it has no policy {policy_id!r}. {hint}")
        saved, decode = self.read(policy_id)
        policy_class = policy_class or self._class_of(saved)
        # No seed: setting one would reseed the caller's global generator.
        changes = merged({"seed": None, **ON_THE_CPU}, changes)
        config = merged(self._config_of(saved["config"], decode, changes), changes)
        state = for_acting(saved["state"])
        loaded = {key: _unless_unloadable(decode, state[key], key) for key in state}
        spaces = space_from(saved["observation_space"]), space_from(saved["action_space"])
        with imports_limited_to(files.trust, files.folder.address):
            policy = policy_class(*spaces, config)
        scales = saved["config"]["normalize_actions"] and policy.rescales_actions
        if (
            ActionScaling(policy.action_layout, scales).is_identity
            != policy.action_scaling.is_identity
        ):
            raise files.refusal(
                "its weights would mean other actions with this 'normalize_actions'"
            )
        if any(value is _LEFT_OUT for value in loaded.values()):
            loaded = policy.get_state() | {k: v for k, v in loaded.items() if v is not _LEFT_OUT}
        try:
            with imports_limited_to(files.trust, files.folder.address):
                policy.set_state({**loaded, "weights": self.weights(policy_id)})
        except CheckpointError:
            raise
        except ValueError as error:
            raise files.refusal(str(error).rstrip(".")) from error
        return policy

    def _class_of(self, saved: Mapping[str, Any]) -> type[Policy]:
        path, trust = saved["class"], self._files.trust
        is_a_scripts = path.startswith("__main__:") or "<locals>" in path
        for candidate in filter(None, (path, saved["acts_like"])):
            try:
                found = trust.find(candidate)
            except Unloadable:
                continue
            except Untrusted:
                if is_a_scripts and candidate == path:
                    continue
                raise
            if not (isinstance(found, type) and issubclass(found, Policy)):
                raise self._files.refusal(
                    f"it gives {candidate} as a policy's class, which it is not"
                )
            return found
        raise self._files.refusal(
            f"its policy class, {path}, cannot be imported from here. "
            "Run from its module's folder, add that to PYTHONPATH, or give load_policy policy_class"
        )

    def _config_of(self, saved: Config, decode: Callable[..., Any], changes: Config) -> Config:
        """The model's settings must be there. Those that the caller gives are not loaded."""
        given = {key for key, value in changes.items() if not isinstance(value, dict)}
        keys = [key for key in saved if key not in {"model", *_OF_THE_RUN, *given}]
        config = {key: _unless_unloadable(decode, saved[key], key) for key in keys}
        config = {key: value for key, value in config.items() if value is not _LEFT_OUT}
        model = config["model"] = {}
        for key in saved["model"].keys() - changes.get("model", {}).keys():
            try:
                model[key] = decode(saved["model"][key])
            except Unloadable as reason:
                advice = f"Pass it as config={{'model': {{{key!r}: ...}}}}"
                raise Unloadable(f"it needs 'model.{key}', and {reason}. {advice}") from reason
        return config


_LEFT_OUT = object()


def _unless_unloadable(decode: Callable[..., Any], data: Any, name: str) -> Any:
    try:
        return decode(data)
    except Unloadable as reason:
        warn_once(f"The policy starts without its saved {name!r}, because {reason}.")
        return _LEFT_OUT


def load_policy(
    directory: Any,
    policy_id: str = DEFAULT_POLICY_ID,
    *,
    framework: str | None = None,
    policy_class: type[Policy] | None = None,
    config: Config | None = None,
    trust: Any = False,
) -> Policy:
    """A checkpoint's policy, ready for raw observations: it applies its saved normalisers.

    It runs on the CPU without Ray, in the framework that saved it or else in `framework`.
    Give `policy_class`, or keys of `config` such as `model.custom_model`, for any that has moved.
    `trust` lists classes and modules that it may import, or is True for any.
    """
    changes = {**(config or {}), **({} if framework is None else {"framework": framework})}
    return read_checkpoint(
        directory,
        Trust.of(trust).with_config(changes),
        lambda files: SavedPolicies(files).load(policy_id, policy_class, changes),
    )
