"""Bringing what an earlier format stored up to today's, as it is read.

Format 1 keeps configs in its manifest, and all else but the weights in the one part `state`.
"""

import re
from collections.abc import Mapping
from typing import Any

from rollflow.training.checkpoints.encoding import tagged


def config_from_format_1(described: Mapping[str, Any]) -> dict[str, Any]:
    """No action was rescaled then."""
    return {**_encoded(described), "normalize_actions": False}


def _encoded(described: Any) -> Any:
    if isinstance(described, list):
        return [_encoded(item) for item in described]
    if not isinstance(described, dict):
        return described
    if described.get("$") == "repr":
        return tagged("unsaved", f"{described['v']} is not plain data, so it was not saved")
    if described.get("$") == "array":
        return tagged("values", _encoded(described["v"]))
    return {key: _encoded(item) for key, item in described.items()}


def policy_from_format_1(entry: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """What the part `policy-<n>` holds, from the policy's entry in the manifest and its state."""
    config = config_from_format_1(entry["config"])
    classes = {key: _class_from_format_1(entry[key]) for key in ("class", "acts_like")}
    return {**entry, **classes, "config": config, "state": {**state, "learner": None}}


def state_from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    for worker in state["workers"]:
        saved = worker["callbacks"]
        worker["callbacks"] = {} if saved is None else {"operator": saved}
        sampler = worker["sampler"] or {}
        sampler |= {"unfinished": worker["unfinished"], "running": sampler.pop("games", [])}
        if isinstance(envs := sampler.get("envs"), dict):
            snapshot = envs["snapshot"]
            snapshot["pickled"] = tagged("pickled", snapshot["pickled"])
    return state


def normalizers_from_format_1(state: Mapping[str, Any]) -> list[str]:
    """The wrappers that normalised observations. Their statistics were not kept apart then."""
    each = ((worker["sampler"] or {}).get("envs") for worker in state["workers"])
    classes = {n for envs in each if isinstance(envs, dict) for n in envs["snapshot"]["classes"]}
    return sorted(classes & {"NormalizeObservation"})


def _class_from_format_1(path: str | None) -> str | None:
    """A stock policy was named by the file that defined it. It is found by its public name."""
    return path and re.sub(r"^rollflow\.policies\.\w+:", "rollflow.policies:", path)
