"""Where a plan's time goes."""

from typing import NamedTuple

from rollflow.core.notices import printable
from rollflow.dataflow.explaining import short_site, table
from rollflow.dataflow.stage import Stage


class StageProfile(NamedTuple):
    """One stage's name, where it runs and was built, its items and its times."""

    name: str
    place: str
    site: str
    items: int
    own_s: float
    """Time in the stage itself, without its inputs'. On actors, the mean per actor."""
    waiting_s: float
    """Time for which the whole plan slept while this stage awaited something."""


class Profile:
    """A plan's `stages`, inputs first, and its `bottleneck`. Printing it gives a table."""

    def __init__(self, last: Stage) -> None:
        graph = last.upstream()
        self.stages = [
            StageProfile(
                stage.name,
                stage.place,
                short_site(stage),
                stage.items,
                max(stage.own_s, 0) / stage.copies,
                stage.waiting_s / stage.copies,
            )
            for stage in graph
        ]
        # A wait for actors is counted already, as the own time of their stages.
        costs = [
            profile.own_s + (0 if stage.waits_on_stages else profile.waiting_s)
            for stage, profile in zip(graph, self.stages, strict=True)
        ]
        self.bottleneck = self.stages[costs.index(max(costs))] if any(costs) else None
        self._share = max(costs) / (sum(costs) or 1)

    def __repr__(self) -> str:
        rows = [
            [s.name, s.place, f"{s.items:,}", f"{s.own_s:.3f}", f"{s.waiting_s:.3f}", s.site]
            for s in self.stages
        ]
        header = ["stage", "runs on", "items", "own s", "waiting s", "built at"]
        verdict = "Nothing has run yet."
        if slowest := self.bottleneck:
            verdict = f"Bottleneck: {slowest.name} ({slowest.site}), {self._share:.0%} of the time."
        return f"{table(header, rows, right=(2, 3, 4))}\n{printable(verdict)}"
