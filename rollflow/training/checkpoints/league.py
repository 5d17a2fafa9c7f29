"""The league and the task in a checkpoint. Its policies have parts of their own."""

from collections.abc import Mapping
from typing import Any

from rollflow.core.settings import Config, merged
from rollflow.training.checkpoints.files import CheckpointFiles
from rollflow.training.checkpoints.policies import saved_copy
from rollflow.workers import WorkerSet
from rollflow.workers.league import League

NO_CHANGES: dict[str, Any] = {"removed": (), "given_configs": {}, "configs_of_copies": {}}
"""What stands for `league_settings` in a checkpoint from before there were any."""
NO_CHANGES |= dict.fromkeys(("policy_mapping_fn", "policies_to_train", "task"))
_NAMING_CODE = "custom_model", "custom_action_dist"


def league_settings(workers: WorkerSet) -> dict[str, Any]:
    """Returns what a checkpoint's state holds of the league, which is all but its policies."""
    league = workers.local_worker().league
    settings = {
        key: getattr(league, key) for key in ("removed", "policy_mapping_fn", "policies_to_train")
    }
    given = {name: workers.given_configs[name] for name in league.added}
    copies = {name: spec.config for name, spec in league.added.items() if given[name] is None}
    return settings | {"given_configs": given, "configs_of_copies": copies, "task": workers.task}


def saved_league(files: CheckpointFiles, settings: Mapping[str, Any], trainer: Any) -> League:
    """Returns a checkpoint's league, given its `league_settings`."""
    policies = trainer.workers.local_worker().policy_map
    classes = [
        *(spec.policy_class for spec in policies.configured.values()),
        *map(type, policies.values()),
    ]
    known = {cls.__name__: cls for cls in classes}
    added, snapshots = {}, {}
    for name, entry in files.manifest["policies"].items():
        if entry.get("added"):
            saved = saved_copy(files, name, known, trainer.config["framework"])
            if entry.get("frozen"):
                snapshots[name] = saved
            else:
                added[name] = saved.spec._replace(config=settings["configs_of_copies"].get(name))
    configs = [*settings["given_configs"].values(), *(spec.config for spec in added.values())]
    configs += [snapshot.spec.config for snapshot in snapshots.values()]
    names = [
        config.get("model", {}).get(key) for config in configs if config for key in _NAMING_CODE
    ]
    # A worker would import these names, and knows nothing of what the caller trusts.
    for name in (*names, settings["policy_mapping_fn"]):
        if isinstance(name, str) and ":" in name:
            files.trust.find(name)
    gone = {*settings["removed"], *added, *snapshots}
    removed = tuple(name for name in policies.configured if name in gone)
    return League(
        added, snapshots, removed, settings["policy_mapping_fn"], settings["policies_to_train"]
    )


def config_to_evaluate(config: Config, workers: WorkerSet) -> dict[str, Any]:
    """Returns the run's config with the mapping and the task that evaluation would have now."""
    config, local = merged(config, {}), workers.local_worker()
    if local.league.is_changed:
        mapping = local.policy_mapping_fn
        config["multiagent"] = {**(config["multiagent"] or {}), "policy_mapping_fn": mapping}
    if local.task is not None:
        config["evaluation_config"] = {"task": local.task, **config["evaluation_config"]}
    return config
