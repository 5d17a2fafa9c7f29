"""Telling result keys that may yet appear from mistyped ones."""

from collections.abc import Mapping
from typing import Any

EPISODES_TO_WAIT = 100
"""A custom metric that none of this many episodes has had is taken for a mistake."""


def awaited_groups(result: Mapping[str, Any], trained: list[str]) -> tuple[str, ...]:
    """Returns the prefixes of the flat keys that a later result may add to this one."""
    learner = result.get("info", {}).get("learner", {})
    groups = [f"info/learner/{name}/" for name in trained if name not in learner]
    if result.get("episodes_total", 0) < EPISODES_TO_WAIT:
        groups.append("custom_metrics/")
    latest = result.get("latest_evaluation")
    if latest is not None and latest["episodes_total"] < EPISODES_TO_WAIT:
        groups += ["evaluation/custom_metrics/", "latest_evaluation/custom_metrics/"]
    return tuple(groups)
