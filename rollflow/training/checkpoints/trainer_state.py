"""A trainer's state as a checkpoint's contents, and back into a trainer: all of it or none."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import rollflow
from rollflow.core.errors import ConfigError
from rollflow.core.files import SHARED
from rollflow.core.notices import warn_once
from rollflow.core.object_state import shared_objects
from rollflow.core.trust import EVERYTHING, Trust, Untrusted
from rollflow.dataflow.state import get_plan_state
from rollflow.envs.snapshots import why_not_exact
from rollflow.policies import Policy
from rollflow.policies.action_scaling import ActionScaling
from rollflow.policies.model_runner import fitting_weights
from rollflow.sampling.env_statistics import pooled
from rollflow.training.checkpoints import migrations
from rollflow.training.checkpoints.descriptions import (
    describe_config,
    describe_space,
    shortened,
    space_from,
)
from rollflow.training.checkpoints.encoding import Decoder, Encoder
from rollflow.training.checkpoints.files import CheckpointFiles, Refusal, read_checkpoint, writing
from rollflow.training.checkpoints.policies import SavedPolicies, write_policies
from rollflow.training.checkpoints.settings import write_settings
from rollflow.workers.calls import call_all


def run_objects(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Operators may hold the config and the workers, which are no state of theirs."""
    nested = {f"config {k}": v for k, v in trainer.config.items() if isinstance(v, dict | list)}
    workers = {f"worker {index}": worker for index, worker in enumerate(_workers(trainer))}
    return shared_objects({"config": trainer.config, **nested, **workers})


@contextlib.contextmanager
def _live_state(trainer: Any) -> Iterator[dict[str, Any]]:
    """It holds the trainer's own arrays and unread pages, so encode it within the block."""
    workers, plan = trainer.workers, trainer.plan
    with workers.following_changes(), workers.skipping_unresponsive(), run_objects(trainer):
        workers.local_worker().settle()
        yield {
            "trainer": trainer.get_own_state(),
            "plan": get_plan_state(plan.stage, plan.shared_metrics.get()),
            "workers": workers.get_states(),
        }


@contextlib.contextmanager
def state_set_aside(trainer: Any) -> Iterator[dict[str, Any]]:
    """A copy of the trainer's state. Its replay rows wait in a temporary file."""
    places: dict[str, tuple[int, int]] = {}
    with tempfile.TemporaryFile() as file:

        def write(role: str, data: bytes) -> None:
            places[role] = file.tell(), file.write(data)

        def read(role: str) -> bytes:
            file.seek(places[role][0])
            return file.read(places[role][1])

        with _live_state(trainer) as live:
            Encoder("state", write, _workers(trainer)).save(live)
        decoder = Decoder("state", read, EVERYTHING, _workers(trainer))
        yield decoder.decode(decoder.data(), live)


def save_trainer(
    trainer: Any, place: Any, check: Callable[[Mapping[str, Any]], None] | None = None
) -> None:
    """`check` gets the manifest that is about to be replaced, and may refuse that."""
    with _live_state(trainer) as state, writing(place, check) as writer:
        writer.contents |= _heading(trainer)
        writer.contents |= {"run": trainer.run_id, "config": describe_config(trainer.config)}
        write_policies(writer, _policies(trainer), state["workers"][0]["policies"])
        write_settings(writer, trainer.config, [w["env_statistics"] for w in state["workers"]])
        (encoder := Encoder("state", writer.write, _workers(trainer))).save(state)
    parts = state["plan"], *state["workers"]
    for notice in (*encoder.unsaved, *(notice for part in parts for notice in part["unsaved"])):
        warn_once(f"This checkpoint will not resume exactly: {notice}")
    for worker in state["workers"]:
        envs = (worker["sampler"] or {}).get("envs")
        if envs and (reason := why_not_exact(envs["snapshot"])):
            warn_once(
                f"Part of the environment's state is not saved. {reason}. A resumed run starts "
                "new episodes, unless the environment is given get_state and set_state."
            )


def save_policies(trainer: Any, place: Any) -> None:
    """A checkpoint to share. It has the policies, and nothing of the run or its environment."""
    local = trainer.workers.local_worker()
    local.settle()
    statistics = trainer.workers.foreach_worker(lambda worker: worker.env_statistics())
    with local.policies_locked(), writing(place, _refuse_a_runs, SHARED) as writer:
        writer.contents |= _heading(trainer)
        states = {name: policy.get_state() for name, policy in local.policy_map.items()}
        write_policies(writer, local.policy_map, states)
        write_settings(writer, {}, statistics)


def _refuse_a_runs(manifest: Mapping[str, Any]) -> None:
    if "state.json" in manifest["files"]:
        raise ConfigError("The export would replace a run's own checkpoint. Choose another folder.")


def _heading(trainer: Any) -> dict[str, Any]:
    return {
        "rollflow_version": rollflow.__version__,
        "trainer": type(trainer).__name__,
        "training_iteration": trainer.iteration,
    }


def restore_trainer(trainer: Any, place: Any, trust: Any) -> Mapping[str, Any]:
    """Returns the checkpoint's manifest."""

    def restore(files: CheckpointFiles) -> Mapping[str, Any]:
        try:
            _restore(trainer, files)
        except Refusal:
            raise
        except Exception as error:
            cause = getattr(error, "cause", error)  # Ray wraps a worker's error.
            notes = () if isinstance(cause, Untrusted) else getattr(cause, "__notes__", ())
            raise files.refusal(
                " ".join([str(cause).rstrip(".") or repr(cause), *notes])
            ) from error
        return files.manifest

    trusted = Trust.of(trust, trainer.config["checkpoint_trust"]).with_config(trainer.config)
    return read_checkpoint(place, trusted, restore)


def _restore(trainer: Any, files: CheckpointFiles) -> None:
    if "state.json" not in files.manifest["files"]:
        raise files.refusal("it is an export, which holds only policies. Use load_policy")
    saved, is_format_1 = SavedPolicies(files), files.manifest["version"] == 1
    described = {name: saved.read(name)[0] for name in saved.entries}
    if misfit := _misfit(described, _policies(trainer)):
        raise files.refusal(misfit)
    config = {key: shortened(value) for key, value in files.manifest["config"].items()}
    decoder = Decoder("state", files.read, files.trust, _workers(trainer))
    data = migrations.state_from_format_1(decoder.data()) if is_format_1 else decoder.data()
    own_config = describe_config(trainer.config)
    with state_set_aside(trainer) as before:
        state = decoder.decode(data, before)
        for name, policy in _policies(trainer).items():
            weights = state["workers"][0]["policies"][name]["weights"] = saved.weights(name)
            fitting_weights(weights, policy.get_weights(), np.asarray)
        try:
            _adopt_action_scaling(trainer, described, config.get("normalize_actions"))
            notices = decoder.left_out + set_trainer_state(trainer, state, config)
        except BaseException:
            if trainer.config["normalize_actions"] != own_config["normalize_actions"]:
                trainer._adopt_settings({"normalize_actions": own_config["normalize_actions"]})
            set_trainer_state(trainer, before, own_config)
            raise
    for notice in notices:
        warn_once(notice)


def _adopt_action_scaling(trainer: Any, saved: Mapping[str, Any], setting: bool | None) -> None:
    """Gives the trainer the checkpoint's `normalize_actions`, which its weights depend on.

    A trainer that was told the opposite is refused, unless the checkpoint is older than the key.
    """

    def differs() -> bool:
        for name, policy in _policies(trainer).items():
            enabled = saved[name]["config"]["normalize_actions"] and policy.rescales_actions
            scaling = ActionScaling(policy.action_layout, enabled)
            if scaling.is_identity != policy.action_scaling.is_identity:
                return True
        return False

    if differs() and (setting is None or "normalize_actions" not in trainer._given):
        trainer._adopt_settings({"normalize_actions": bool(setting)})
    if differs():
        raise ValueError(
            "its 'normalize_actions' differs from this trainer's. Set it as it was then"
        )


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


def set_trainer_state(
    trainer: Any, state: dict[str, Any], saved_config: Mapping[str, Any]
) -> list[str]:
    """Returns what a user should be told. `saved_config` describes the config of `state`."""
    workers, local = trainer.workers, trainer.workers.local_worker()
    states, notices = _adapted(state["workers"], saved_config, trainer.config)
    statistics = pooled(one.get("env_statistics") or {} for one in states)
    with run_objects(trainer):
        for said in workers.call_each("set_learned_state", states):
            notices += said
        notices += trainer.plan.set_state(state["plan"])
        trainer.set_own_state(state["trainer"])
        reasons = workers.call_each("set_sampling_state", states)
    workers.forget_changes()
    if added := workers.remote_workers()[len(states) - 1 :]:
        workers.share_learner_state(added)
        workers.sync_weights(global_vars=local.global_vars, to=added)
    if statistics:  # For the workers that sample now and did not then.
        had_envs = [index for index, one in enumerate(states) if one["sampler"] is not None]
        new = [w for index, w in enumerate(_workers(trainer)) if index not in had_envs]
        sampling = [worker for worker in new if worker in workers.sampling_workers()]
        call_all(sampling, "set_env_statistics", statistics)
    return notices + [f"Environments start new episodes, because {r}." for r in reasons if r]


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
    of_envs = {key: config[key] for key in ("env", "env_config")}
    changed = [k for k, v in describe_config(of_envs).items() if saved[k] != v]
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
