"""Bringing what an earlier format stored up to today's, as it is read.

Format 1 keeps configs in its manifest, and all else but the weights in the one part `state`.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from rollflow.training.checkpoints.encoding import tagged

# A stock class was named by the file that defined it, and is now found by its public name.
_STOCK_CLASS = re.compile(r'("(?:class|acts_like|v)": "rollflow\.(?:envs|policies))\.\w+(:[A-Z])')


def manifest_from_format_1(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the manifest with today's names of classes, and a part's name for each policy."""
    migrated = json.loads(_STOCK_CLASS.sub(r"\1\2", json.dumps(manifest)))
    for number, entry in enumerate(migrated["policies"].values()):
        entry["part"] = f"policy-{number}"
    return migrated


def parts_from_format_1(manifest: Mapping[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON of each of today's parts, by name. Their arrays are all `state`'s."""
    wrappers = set()
    for worker in state["workers"]:
        saved = worker["callbacks"]
        worker["callbacks"] = {} if saved is None else {"operator": saved}
        sampler = worker["sampler"] or {}
        sampler |= {"unfinished": worker["unfinished"], "running": sampler.pop("games", [])}
        if isinstance(envs := sampler.get("envs"), dict):
            envs["snapshot"]["pickled"] = tagged("pickled", envs["snapshot"]["pickled"])
            wrappers.update(envs["snapshot"]["classes"])
    # The statistics of normalising wrappers were not kept apart from their environments.
    settings = {"env_statistics": [{}], "normalizers": list(wrappers & {"NormalizeObservation"})}
    parts = {"state": state, "config": {"config": _config(manifest["config"]), **settings}}
    for name, entry in manifest["policies"].items():
        acting = {**state["workers"][0]["policies"][name], "learner": None}
        parts[entry["part"]] = {**entry, "config": _config(entry["config"]), "state": acting}
    return parts


def _config(described: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a described config as an encoded one. No action was rescaled in format 1."""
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
