"""Saving replay buffers page by page, and sharing saved rows among any number of them."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rollflow.core.paged_state import Pages

Call = Callable[..., Any]
"""`call(method, *arguments)` runs a method of one buffer, in this process or in an actor."""


def paged_state(call: Call) -> dict[str, Any]:
    """Returns a state for `set_state` whose pages read their rows only on demand."""
    state = call("get_outline")

    def page(name: str, start: int, rows: int, number: int) -> Any:
        return call("get_page", name, start + number * rows, start + (number + 1) * rows)

    state["pages"] = {}
    for name, (start, stop, rows) in state["held"].items():
        count = math.ceil((stop - start) / rows)
        state["pages"][name] = Pages(count, functools.partial(page, name, start, rows))
    return state


class _Span(NamedTuple):
    """Rows of one saved shard, by serial number, and the buffer that gets them."""

    start: int
    stop: int
    target: int


def restore_shards(states: Sequence[Mapping[str, Any]], calls: Sequence[Call]) -> None:
    """Restores saved shards into these buffers. If not all rows fit, the newest are kept."""
    states = [_with_pages(state) for state in states]
    capacities = [call("get_outline")["capacity"] for call in calls]
    episodes = sum((Counter(state["episodes"]) for state in states), Counter())
    shares = {name: math.ceil(count / len(calls)) for name, count in episodes.items()}
    is_alike = len(states) == len(calls)
    for index, call in enumerate(calls):
        saved = states[index % len(states)] if states else {"batches": 0}
        generator = saved["generator"] if index < len(states) else None
        call("clear", saved["episodes"] if is_alike else shares, saved["batches"], generator)
    for name in dict.fromkeys(name for state in states for name in state["held"]):
        held = [state["held"].get(name, (0, 0))[:2] for state in states]
        sizes = [stop - start for start, stop in held]
        is_exact = is_alike and all(map(operator.le, sizes, capacities))
        if is_exact:
            spans = [[_Span(start, stop, index)] for index, (start, stop) in enumerate(held)]
        else:
            spans = _shared_out(held, capacities)
        # A shard has had its share of all the rows ever added, which `learning_starts` counts.
        dropped = sum(stop for _, stop in held) - min(sum(sizes), sum(capacities))
        for state, own in zip(states, spans, strict=True):
            for page in state["pages"].get(name, ()):
                first, last = _serials_of(page)
                for start, stop, target in own:
                    if start < last and first < stop:
                        before = start if is_exact else math.ceil(dropped / len(calls))
                        calls[target]("add_page", name, page, start, stop, before)


def _with_pages(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Converts a `get_state` result, which has all of a policy's rows in one page."""
    if "pages" in state:
        return state
    held = {name: _serials_of(page) for name, page in state["policies"].items()}
    return {**state, "held": held, "pages": {n: [page] for n, page in state["policies"].items()}}


def _serials_of(page: Any) -> tuple[int, int]:
    rows, _ = page
    return rows["added"] - len(rows["following"]), rows["added"]


def _shared_out(held: Sequence[Sequence[int]], capacities: Sequence[int]) -> list[list[_Span]]:
    """Splits each saved shard's range of rows among buffers with these capacities."""
    sizes = [stop - start for start, stop in held]
    total = min(sum(sizes), sum(capacities))
    room, target, spans = _in_proportion(total, capacities), 0, []
    for (_, stop), kept in zip(held, _in_proportion(total, sizes), strict=True):
        start, own = stop - kept, []
        while start < stop:
            if count := min(stop - start, room[target]):
                own.append(_Span(start, start + count, target))
            start, room[target] = start + count, room[target] - count
            target += not room[target]
        spans.append(own)
    return spans


def _in_proportion(total: int, weights: Sequence[int]) -> list[int]:
    """Splits `total` into whole numbers in proportion to `weights`."""
    bounds = [total * sum(weights[:n]) // max(sum(weights), 1) for n in range(len(weights) + 1)]
    return [bounds[n + 1] - bounds[n] for n in range(len(weights))]
