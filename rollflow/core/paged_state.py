"""Large state that is saved and restored a page at a time, so that it is never in memory twice."""

from collections.abc import Callable, Iterator
from typing import Any


class Pages:
    """A sequence of `count` pages, each made by `page(number)` when it is reached.

    Read them before their source changes.
    """

    def __init__(self, count: int, page: Callable[[int], Any]) -> None:
        self._count, self._page = count, page

    def __iter__(self) -> Iterator[Any]:
        return map(self._page, range(self._count))


def with_pages_read(state: Any) -> Any:
    """Returns the state with a list in place of each `Pages`, so that it can be kept."""
    if type(state) is dict:
        return {key: with_pages_read(value) for key, value in state.items()}
    return [with_pages_read(x) for x in state] if type(state) in (list, Pages) else state
