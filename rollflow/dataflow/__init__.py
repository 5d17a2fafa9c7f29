"""Lazy iterators, local and over actors, built as a graph of named stages."""

from rollflow.dataflow.local import LocalIterator
from rollflow.dataflow.metrics import MetricsContext, SharedMetrics, Timer, metrics_context
from rollflow.dataflow.parallel import (
    ParallelIterator,
    from_actors,
    from_items,
    from_iterators,
    from_range,
)
from rollflow.dataflow.profiling import Profile, StageProfile
from rollflow.dataflow.waiting import NotReady, PlanStalledError

__all__ = [
    "LocalIterator",
    "MetricsContext",
    "NotReady",
    "ParallelIterator",
    "PlanStalledError",
    "Profile",
    "SharedMetrics",
    "StageProfile",
    "Timer",
    "from_actors",
    "from_items",
    "from_iterators",
    "from_range",
    "metrics_context",
]
