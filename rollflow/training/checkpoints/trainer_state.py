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
from rollflow.execution.sharded_replay import ShardLost
from rollflow.policies import Policy
from rollflow.policies.model_runner import fitting_weights
from rollflow.sampling.env_statistics import observation_normalizers, pooled
from rollflow.training.checkpoints.descriptions import (
    describe_config,
    describe_space,
    shortened,
    space_from,
)
from rollflow.training.checkpoints.encoding import Decoder, Encoder
from rollflow.training.checkpoints.files import (
    CheckpointFiles,
    CheckpointWriter,
    UnusableCheckpointError,
    read_checkpoint,
    writing,
)
from rollflow.training.checkpoints.league import (
    NO_CHANGES,
    config_to_evaluate,
    league_settings,
    saved_league,
)
from rollflow.training.checkpoints.policies import (
    saved_policy,
    saved_weights,
    scales_actions_alike,
    write_policies,
)
from rollflow.workers.calls import call_all
from rollflow.workers.policy_setup import Specs


def run_objects(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Declares the config and the workers as the run's, so that no operator saves them."""
    nested = {f"config {k}": v for k, v in trainer.config.items() if isinstance(v, dict | list)}
    workers = {f"worker {index}": worker for index, worker in enumerate(_workers(trainer))}
    return shared_objects({"config": trainer.config, **nested, **workers})


@contextlib.contextmanager
def _live_state(trainer: Any) -> Iterator[dict[str, Any]]:
    """Gives the trainer's state uncopied. It must be encoded before the block ends."""
    workers, plan = trainer.workers, trainer.plan
    with workers.following_changes(), workers.skipping_unresponsive(), run_objects(trainer):
        workers.local_worker().settle_threads()
        yield {
            "trainer": trainer.get_own_state(),
            "plan": get_plan_state(plan.stage, plan.shared_metrics.get()),
            "workers": workers.get_states(),
            "league": league_settings(workers),
        }


@contextlib.contextmanager
def state_set_aside(trainer: Any) -> Iterator[dict[str, Any]]:
    """Gives a copy of the trainer's state. Its replay rows wait in a temporary file."""
    places: dict[str, tuple[int, int]] = {}
    with tempfile.TemporaryFile() as file:

        def write(role: str, data: bytes) -> None:
            places[role] = file.tell(), file.write(data)

        def read(role: str) -> bytes:
            file.seek(places[role][0])
            return file.read(places[role][1])

        with _live_state(trainer) as live:
            # Nothing in these is ever changed in place, so they need no copy.
            kept = {"league": live.pop("league"), "members": trainer.workers.local_worker().league}
            Encoder("state", write, _workers(trainer)).save(live)
        decoder = Decoder("state", read, EVERYTHING, _workers(trainer))
        yield decoder.decode(decoder.data, live) | kept


def save_trainer(
    trainer: Any, place: Any, check: Callable[[Mapping[str, Any]], None] | None = None
) -> None:
    """Writes a whole checkpoint. `check` may refuse to replace the manifest that is there."""
    while True:
        with contextlib.suppress(ShardLost):  # The next try leaves that replay actor out.
            return _save_trainer(trainer, place, check)


def _save_trainer(trainer: Any, place: Any, check: Any) -> None:
    with _live_state(trainer) as state, writing(place, check) as writer:
        writer.manifest |= {"run": trainer.run_id, "config": describe_config(trainer.config)}
        config = config_to_evaluate(trainer.config, trainer.workers)
        _write_policies_and_config(writer, trainer, state["workers"], config)
        (encoder := Encoder("state", writer.write, _workers(trainer))).save(state)
    parts = state["plan"], *state["workers"]
    for notice in (*encoder.unsaved, *(notice for part in parts for notice in part["unsaved"])):
        warn_once(f"This checkpoint will not resume exactly: {notice}")
    for worker in state["workers"]:
        envs = (worker["sampler"] or {}).get("envs")
        if isinstance(envs, dict) and (reason := why_not_exact(envs["snapshot"])):
            warn_once(
                f"Part of the environment's state is not saved. {reason}. A resumed run starts "
                "new episodes, unless the environment is given get_state and set_state."
            )


def save_policies(trainer: Any, place: Any) -> None:
    """Writes a checkpoint to share, with the policies and nothing of the run or its environment."""
    local = trainer.workers.local_worker()
    local.settle_threads()
    states = trainer.workers.foreach_worker(lambda w: {"env_statistics": w.env_statistics()})
    with local.policies_locked(), writing(place, _refuse_a_runs, SHARED) as writer:
        states[0]["policies"] = {name: p.get_state() for name, p in local.policy_map.items()}
        _write_policies_and_config(writer, trainer, states, {})


def _refuse_a_runs(manifest: Mapping[str, Any]) -> None:
    if "state.json" in manifest["files"]:
        raise ConfigError("The export would replace a run's own checkpoint. Choose another folder.")


def _write_policies_and_config(
    writer: CheckpointWriter, trainer: Any, states: list[dict[str, Any]], config: Mapping[str, Any]
) -> None:
    """Writes all that `load_policy`, `evaluate` and `export` read. `states` are the workers'."""
    writer.manifest["rollflow_version"] = rollflow.__version__
    writer.manifest |= {"trainer": type(trainer).__name__, "training_iteration": trainer.iteration}
    write_policies(writer, trainer.workers.local_worker(), states[0]["policies"])
    statistics = [state["env_statistics"] for state in states]
    of_envs = {"env_statistics": statistics, "normalizers": observation_normalizers(statistics)}
    Encoder("config", writer.write).save({"config": config, **of_envs})


def restore_trainer(trainer: Any, place: Any, trust: Any) -> Mapping[str, Any]:
    """Restores all of a checkpoint or none of it, and returns its manifest."""

    def restore(files: CheckpointFiles) -> Mapping[str, Any]:
        try:
            _restore(trainer, files)
        except UnusableCheckpointError:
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
    entries, policies = files.manifest["policies"], trainer.workers.local_worker().policy_map
    described = {
        n: saved_policy(files, n).data for n, one in entries.items() if not one.get("added")
    }
    if misfit := _misfit(described, policies.configured, policies):
        raise files.refusal(misfit)
    config = {key: shortened(value) for key, value in files.manifest["config"].items()}
    decoder = files.part("state", _workers(trainer))
    own_config = describe_config(trainer.config)
    with state_set_aside(trainer) as before:
        state = {"league": NO_CHANGES} | decoder.decode(decoder.data, before)
        state["members"] = saved_league(files, state["league"], trainer)
        for name, saved in state["workers"][0]["policies"].items():
            saved["weights"] = saved_weights(files, name)
            if name in described and name in policies:
                weights = policies[name].completed_weights(saved["weights"])
                fitting_weights(weights, policies[name].get_weights(), np.asarray)
        try:
            _adopt_action_scaling(trainer, described, config.get("normalize_actions"))
            notices = decoder.left_out + set_trainer_state(trainer, state, config)
        except BaseException:
            if trainer.config["normalize_actions"] != own_config["normalize_actions"]:
                trainer._adopt_settings({"normalize_actions": own_config["normalize_actions"]})
            set_trainer_state(trainer, before, own_config)
            raise
    for key in ("frozen_weights", "freeze_filter"):
        if config.get(key) and not trainer.config.get(key):
            notices.append(f"The checkpoint's run had {key!r}, and this trainer's config has not.")
    for notice in notices:
        warn_once(notice)


def _adopt_action_scaling(trainer: Any, saved: Mapping[str, Any], setting: bool | None) -> None:
    """Gives the trainer the checkpoint's `normalize_actions`, which its weights depend on.

    A trainer that was told the opposite is refused, unless the checkpoint is older than the key.
    """

    def differs() -> bool:
        both = saved.keys() & (policies := _policies(trainer)).keys()
        return not all(scales_actions_alike(policies[name], saved[name]) for name in both)

    if differs() and (setting is None or "normalize_actions" not in trainer._given):
        trainer._adopt_settings({"normalize_actions": bool(setting)})
    if differs():
        raise ValueError(
            "its 'normalize_actions' differs from this trainer's. Set it as it was then"
        )


def _misfit(saved: Mapping[str, Any], specs: Specs, policies: Mapping[str, Policy]) -> str | None:
    """Returns why the policies that the saved config listed do not fit this one's, or None."""
    if not saved.keys() <= specs.keys():
        return f"it has the policies {sorted(saved)}, but this trainer has {sorted(specs)}"
    for name in saved:
        policy, own_name = policies.get(name, specs[name]), specs[name].policy_class.__name__
        if saved[name]["name"] != own_name:
            return (
                f"it holds a {saved[name]['name']}, but this trainer has a {own_name}. "
                "To take the weights alone, set 'init_checkpoint'"
            )
        for key in ("observation_space", "action_space"):
            if saved[name][key] != describe_space(own := getattr(policy, key)):
                theirs = space_from(saved[name][key])
                return f"its {key} is {theirs}, but this trainer's is {own}".replace("\n", "")
    return None


def set_trainer_state(
    trainer: Any, state: dict[str, Any], saved_config: Mapping[str, Any]
) -> list[str]:
    """Sets a state, and returns notices for the user. `saved_config` describes its config."""
    workers, local = trainer.workers, trainer.workers.local_worker()
    states, notices = _adapted(state["workers"], saved_config, trainer)
    statistics = pooled(one.get("env_statistics") or {} for one in states)
    workers.set_league(state["members"], state["league"]["given_configs"])
    task = trainer.first_task if (task := state["league"]["task"]) is None else task
    if task is not None or workers.task is not None:
        workers.restore_task(task)
    fresh = [name for name in local.policy_map if name not in states[0]["policies"]]
    notices += [f"The checkpoint has no policy {name!r}, so that stays as it is." for name in fresh]
    with run_objects(trainer):
        for said in workers.call_each("set_learned_state", states):
            notices += said
        notices += trainer.plan.set_state(state["plan"])
        trainer.set_own_state(state["trainer"])
        reasons = workers.call_each("set_sampling_state", states)
    workers.set_reported_episodes(states)
    if fresh:
        workers.send_unmerged(fresh)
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
    states: list[dict[str, Any]], saved: Mapping[str, Any], trainer: Any
) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns the workers' states less whatever would override the new config, and notices."""
    notices, config = [], trainer.config
    if saved["num_workers"] != config["num_workers"]:
        notices.append(
            f"The checkpoint has {saved['num_workers']} workers and this run "
            f"{config['num_workers']}. Those without a saved state start new episodes."
        )
    of_envs = {key: config[key] for key in trainer.env_keys}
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
