"""A plan's state: its metrics, and each stage that has any, under that stage's key."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from rollflow.dataflow.metrics import MetricsContext
from rollflow.dataflow.stage import Stage


def get_plan_state(last: Stage, metrics: MetricsContext) -> dict[str, Any]:
    """Returns the state of the plan that ends in `last`. Its `unsaved` lists what is left out."""
    stages = {key: stage.get_state() for key, stage in _keyed(last).items()}
    unsaved = [notice for stage in last.upstream() for notice in stage.unsaved()]
    return {"stages": stages, "metrics": _get_metrics(metrics), "unsaved": unsaved}


def set_plan_state(last: Stage, metrics: MetricsContext, state: Mapping[str, Any]) -> list[str]:
    """Restores what `get_plan_state` gave, and returns notices for the user."""
    stages, saved, notices = _keyed(last), state["stages"], list(state["unsaved"])
    for key, stage in stages.items():
        if key in saved:
            try:
                notices += stage.set_state(saved[key]) or ()
            except Exception as error:
                error.add_note(f"While restoring the stage {stage}")
                raise
        elif not stage.state_is_optional:
            notices.append(f"The checkpoint has no state for {key}, so it starts fresh.")
    notices += [
        f"The plan has no stage {key}, so its state is left out." for key in saved.keys() - stages
    ]
    _set_metrics(metrics, state["metrics"])
    if saved.keys() - stages:  # What such a stage recorded would be reported for ever.
        _clear_info(metrics)
    return list(dict.fromkeys(notices))


def _clear_info(metrics: MetricsContext) -> None:
    metrics.info.clear()
    for scope in metrics.scopes.values():
        _clear_info(scope)


def _keyed(last: Stage) -> dict[str, Stage]:
    """Returns the stateful stages by scope and name, so that other stages may come and go."""
    scopes = {last: ""}
    graph = last.upstream()
    for stage in reversed(graph):
        for source in stage.inputs:
            scopes.setdefault(source, scopes[stage] + stage.key_prefix)
    keyed, uses = {}, Counter[str]()
    for stage in graph:
        if stage.has_state:
            key = scopes[stage] + stage.state_key
            uses[key] += 1
            keyed[key if uses[key] == 1 else f"{key}#{uses[key]}"] = stage
    return keyed


def _get_metrics(metrics: MetricsContext) -> dict[str, Any]:
    scopes = {name: _get_metrics(scope) for name, scope in metrics.scopes.items()}
    return {"counters": dict(metrics.counters), "info": dict(metrics.info), "scopes": scopes}


def _set_metrics(metrics: MetricsContext, state: Mapping[str, Any]) -> None:
    # In place, because scopes and shared stages hold these very dictionaries.
    for own, saved in ((metrics.counters.own, state["counters"]), (metrics.info, state["info"])):
        own.clear()
        own.update(saved)
    for name in metrics.scopes.keys() | state["scopes"].keys():
        empty: dict[str, Any] = {"counters": {}, "info": {}, "scopes": {}}
        _set_metrics(metrics.scope(name), state["scopes"].get(name, empty))
