"""Bringing what an earlier format stored up to today's, as it is read."""

from typing import Any


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest with today's keys. Its `version` stays the one that it was written with."""
    if manifest["version"] == 1:  # No action was rescaled then.
        for holder in (manifest, *manifest["policies"].values()):
            holder["config"]["normalize_actions"] = False
    return manifest
