"""What a person sees while a run goes on: a live panel, or plain lines when output is piped."""

import contextlib
import logging
import math
import os
import pdb
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rollflow.core.notices import logger, printable
from rollflow.results.files import numbers

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 50
_REWARD = "episode_reward_mean"


def say(text: str) -> None:
    """Prints a line, with any control characters escaped."""
    _print(printable(text), sys.stdout)


def _print(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # The reader has gone, or the log's disk is full. That is no reason to lose a run.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up each time, since the live panel swaps it to print above itself.
        _print(record.getMessage(), sys.stderr)


@contextlib.contextmanager
def notices_shown() -> Iterator[None]:
    """Prints Rollflow's log messages to standard error."""
    handler, level = _Notices(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def progress_display(
    title: str, goals: Mapping[str, float], plain: bool
) -> Iterator[Callable[[Any], None]]:
    """Shows a run's progress towards its `goals`. Gives a function to call with each result."""
    if plain or not sys.stdout.isatty() or (console := Console()).is_dumb_terminal:
        yield lambda result: say(progress_line(result))
        return
    panel = _LivePanel(printable(title), goals)
    with Live(panel.render({}), console=console, refresh_per_second=4) as live:
        enter_debugger = sys.breakpointhook

        def stop_drawing_first(*args: Any, **kwargs: Any) -> None:
            live.stop()
            pdb.Pdb().set_trace(sys._getframe(1))

        if enter_debugger is sys.__breakpointhook__ and "PYTHONBREAKPOINT" not in os.environ:
            sys.breakpointhook = stop_drawing_first
        try:
            yield lambda result: live.update(panel.render(numbers(result)))
        finally:
            sys.breakpointhook = enter_debugger


def progress_line(result: Mapping[str, Any]) -> str:
    """Returns a result's main figures as one line."""
    return "  ".join(f"{name} {text}" for name, text in _headline(numbers(result)).items())


def _headline(values: Mapping[str, float]) -> dict[str, str]:
    seconds = values.get("time_this_iter_s") or math.nan
    figures = {
        "iteration": (values.get("training_iteration"), ".0f"),
        "steps": (values.get("timesteps_total"), ",.0f"),
        "return": (values.get(_REWARD), ".1f"),
        "length": (values.get("episode_len_mean"), ".1f"),
        "episodes": (values.get("episodes_total"), ",.0f"),
        "steps/s": (values.get("timesteps_this_iter", math.nan) / seconds, ",.0f"),
        "seconds": (values.get("time_total_s"), ".1f"),
    }
    return {
        name: "-" if value is None or math.isnan(value) else format(value, form)
        for name, (value, form) in figures.items()
    }


class _LivePanel:
    def __init__(self, title: str, goals: Mapping[str, float]) -> None:
        self._title = title
        self._goals = goals
        self._rewards: deque[float] = deque(maxlen=10_000)
        self._first: dict[str, float] = {}

    def render(self, values: Mapping[str, float]) -> RenderableType:
        headline = _headline(values)
        figures = Table(*headline, box=None, header_style="dim", pad_edge=False)
        figures.add_row(*headline.values(), style="bold")
        details = Table.grid(padding=(0, 2))
        if math.isfinite(reward := values.get(_REWARD, math.nan)):
            self._rewards.append(reward)
            details.add_row("return", Text(_curve(self._rewards), "green"))
        for key, goal in self._goals.items():
            bar = ProgressBar(1, self._share(key, values.get(key, math.nan), goal), _CURVE_WIDTH)
            details.add_row(Text(printable(key)), bar, f"{goal:,.10g}")
        return Panel(Group(figures, "", details), title=Text(self._title), expand=False)

    def _share(self, key: str, value: float, goal: float) -> float:
        if not math.isfinite(value):
            return 0.0
        start = self._first.setdefault(key, min(value, 0))
        return 1.0 if value >= goal else (value - start) / max(goal - start, 1e-12)


def _curve(values: Sequence[float]) -> str:
    width = min(len(values), _CURVE_WIDTH)
    shown = [values[(column + 1) * len(values) // width - 1] for column in range(width)]
    low, span = min(shown), (max(shown) - min(shown)) or 1
    return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in shown)
