"""A trainer's state as a checkpoint's contents, and back into a trainer: all of it or none."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

import rollflow
from rollflow.core.notices import say_once
from rollflow.policies import Policy
from rollflow.policies.action_scaling import ActionScaling
from rollflow.policies.checks import fitting_weights
from rollflow.training.checkpoints.descriptions import describe_space, describe_value, space_from
from rollflow.training.checkpoints.encoding import Encoder, decode
from rollflow.training.checkpoints.files import CheckpointFiles, write_checkpoint
from rollflow.training.checkpoints.policies import describe_policy, read_weights
from rollflow.workers.calls import call_all
from rollflow.workers.env_statistics import pooled


def get_trainer_state(trainer: Any) -> dict[str, Any]:
    with trainer.workers.following_changes():
        trainer.workers.local_worker().settle()
    return {
        "trainer": trainer.get_own_state(),
        "plan": trainer.plan.get_state(),
        "workers": trainer.workers.get_states(),
    }


def copy_trainer_state(trainer: Any) -> dict[str, Any]:
    """What `get_state` methods give is often live, as a `state_dict()` is. This is not."""
    encoder = Encoder(_workers(trainer))
    return decode(encoder.encode(get_trainer_state(trainer)), encoder.arrays, _workers(trainer))


def save_trainer(trainer: Any, folder: Path) -> None:
    state = get_trainer_state(trainer)
    for notice in (n for part in (state["plan"], *state["workers"]) for n in part["unsaved"]):
        say_once(f"This checkpoint will not resume exactly: {notice}")
    for worker in state["workers"]:
        if isinstance(reason := (worker["sampler"] or {}).get("envs"), str):
            say_once(
                f"The environment's state is not saved, because {reason}. A resumed run starts "
                "new episodes, unless the environment is given get_state and set_state."
            )
    files, policies = {}, {}
    for number, (name, policy) in enumerate(_policies(trainer).items()):
        role = f"weights-{number}.safetensors"
        weights = state["workers"][0]["policies"][name].pop("weights")
        files[role] = safetensors.save({n: np.array(w, order="C") for n, w in weights.items()})
        policies[name] = {**describe_policy(policy), "weights": role}
    encoder = Encoder(_workers(trainer))
    files["state.json"] = json.dumps(encoder.encode(state), separators=(",", ":")).encode()
    files["state.safetensors"] = safetensors.save(encoder.arrays)
    contents = {
        "rollflow_version": rollflow.__version__,
        "trainer": type(trainer).__name__,
        "training_iteration": trainer.iteration,
        "config": describe_value(trainer.config),
        "policies": policies,
    }
    write_checkpoint(folder, contents, files)


def restore_trainer(trainer: Any, folder: str | Path) -> None:
    files = CheckpointFiles(folder)
    if misfit := _misfit(files.manifest["policies"], _policies(trainer)):
        raise files.refusal(misfit)
    data, arrays = json.loads(files.read("state.json")), files.read("state.safetensors")
    weights = {name: read_weights(files, name) for name in _policies(trainer)}
    try:
        with _scaling_actions_as(files.manifest, trainer):
            state = decode(data, safetensors.load(arrays), _workers(trainer))
            for name, saved in weights.items():
                state["workers"][0]["policies"][name]["weights"] = saved
            set_trainer_state(trainer, state, files.manifest["config"])
    except Exception as error:
        reason = " ".join([str(error).rstrip(".") or repr(error), *getattr(error, "__notes__", ())])
        raise files.refusal(reason) from error


@contextlib.contextmanager
def _scaling_actions_as(manifest: Mapping[str, Any], trainer: Any) -> Iterator[None]:
    """Gives the trainer the checkpoint's `normalize_actions`, unless the block fails.

    The saved weights would mean other actions without it. A trainer that was told the opposite
    is refused, but for format 1, whose programs could not say.
    """
    key = "normalize_actions"
    if not _scaled_otherwise(manifest, trainer):
        yield
        return
    saved, own = manifest["config"][key], trainer.config[key]
    refusal = ValueError(f"its {key!r} differs from this trainer's. Set it as it was then")
    if key in trainer._given and manifest["version"] > 1:
        raise refusal
    before, described = copy_trainer_state(trainer), describe_value(trainer.config)
    trainer._adopt_settings({key: saved})
    try:
        if _scaled_otherwise(manifest, trainer):  # A policy has a setting of its own.
            raise refusal
        yield
    except BaseException:
        trainer._adopt_settings({key: own})
        set_trainer_state(trainer, before, described)
        raise


def _scaled_otherwise(manifest: Mapping[str, Any], trainer: Any) -> bool:
    for name, policy in _policies(trainer).items():
        enabled = manifest["policies"][name]["config"]["normalize_actions"]
        saved = ActionScaling(policy.action_layout, enabled and policy.rescales_actions)
        if saved.is_identity != policy.action_scaling.is_identity:
            return True
    return False


def _misfit(saved: Mapping[str, Any], policies: Mapping[str, Policy]) -> str | None:
    if saved.keys() != policies.keys():
        return f"it has the policies {sorted(saved)}, but this trainer has {sorted(policies)}"
    for name, policy in policies.items():
        if saved[name]["name"] != type(policy).__name__:
            return (
                f"it holds a {saved[name]['name']}, but this trainer has a {type(policy).__name__}."
                " To take the weights alone, use load_policy and set_weights"
            )
        for key in ("observation_space", "action_space"):
            if saved[name][key] != describe_space(own := getattr(policy, key)):
                theirs = space_from(saved[name][key])
                return f"its {key} is {theirs}, but this trainer's is {own}".replace("\n", "")
    return None


def set_trainer_state(trainer: Any, state: dict[str, Any], saved_config: Mapping[str, Any]) -> None:
    """`saved_config` describes the config that `state` was reached with."""
    workers, local = trainer.workers, trainer.workers.local_worker()
    for name, policy in local.policy_map.items():
        saved_weights = state["workers"][0]["policies"][name]["weights"]
        fitting_weights(saved_weights, policy.get_weights(), np.asarray)
    states, notices = _adapted(state["workers"], saved_config, trainer.config)
    statistics = pooled(one.get("env_statistics") or {} for one in states)
    before = copy_trainer_state(trainer)
    try:
        workers.call_each("set_learned_state", states)
        notices += trainer.plan.set_state(state["plan"])
        trainer.set_own_state(state["trainer"])
        reasons = workers.call_each("set_sampling_state", states)
    except BaseException:
        workers.call_each("set_learned_state", before["workers"])
        trainer.plan.set_state(before["plan"])
        trainer.set_own_state(before["trainer"])
        raise
    finally:
        workers.forget_changes()
    if added := workers.remote_workers()[len(states) - 1 :]:
        workers.share_learner_state(added)
        workers.sync_weights(global_vars=local.global_vars, to=added)
    if statistics:  # For the workers that sample now and did not then.
        had_envs = [index for index, one in enumerate(states) if one["sampler"] is not None]
        new = [w for index, w in enumerate(_workers(trainer)) if index not in had_envs]
        sampling = [worker for worker in new if worker in workers.sampling_workers()]
        call_all(sampling, "set_env_statistics", statistics)
    notices += [
        f"Environments start new episodes, because {reason}." for reason in reasons if reason
    ]
    for notice in notices:
        say_once(notice)


def _adapted(
    states: list[dict[str, Any]], saved: Mapping[str, Any], config: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], list[str]]:
    """The workers' states, less whatever would override a setting of the new config."""
    notices = []
    if saved["num_workers"] != config["num_workers"]:
        notices.append(
            f"The checkpoint has {saved['num_workers']} workers and this run "
            f"{config['num_workers']}. Those without a saved state start new episodes."
        )
    changed = [key for key in ("env", "env_config") if saved[key] != describe_value(config[key])]
    if reseeded := config["seed"] not in (None, saved["seed"]):
        changed.append("seed")
    for state in states:
        if changed and state["sampler"] and state["sampler"]["envs"] is not None:
            state["sampler"]["envs"] = f"{changed[0]!r} has changed"
        if reseeded:
            state["generators"] = None
            for policy in state["policies"].values():
                policy["generators"] = []
    return states, notices


def _policies(trainer: Any) -> dict[str, Policy]:
    return trainer.workers.local_worker().policy_map


def _workers(trainer: Any) -> list[Any]:
    return [trainer.workers.local_worker(), *trainer.workers.remote_workers()]
