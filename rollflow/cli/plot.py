"""`rollflow plot`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollflow.cli.progress import say
from rollflow.core.errors import ConfigError, check_choice, check_count
from rollflow.core.files import replacing
from rollflow.core.imports import import_extra
from rollflow.core.notices import printable
from rollflow.results.curves import band
from rollflow.results.runs import Run, find_runs, grouped

# Names are users' text, in which a dollar sign starts no formula.
_STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
_DASHES = ("-", "--", ":", "-.")
_COLOURS = 10


def plot_runs(
    folders: Sequence[Path], x: str, ys: Sequence[str], out: Path, smooth: int, kind: str
) -> None:
    """Draws the runs in these folders to the file `out`, with a panel for each key of `ys`."""
    check_choice("--band", kind, ("interval", "range"))
    smooth = check_count("--smooth", smooth)
    matplotlib = import_extra("matplotlib", "plot", "rollflow plot")
    with matplotlib.rc_context(_STYLE):
        groups = grouped(find_runs(folders, [x, *ys]))
        figure = draw(groups, x, ys, smooth, kind)
        with replacing(out, (".png", ".svg", ".pdf")) as draft:
            figure.savefig(draft, dpi=150, bbox_inches="tight")
    say(f"Wrote {out}. Runs: {sum(len(runs) for _, runs in groups)}. Lines: {len(groups)}.")


def draw(
    groups: Sequence[tuple[str, list[Run]]],
    x: str,
    ys: Sequence[str],
    smooth: int = 1,
    kind: str = "interval",
) -> Any:
    """Returns a Matplotlib figure, with a line and a band for each labelled group of runs."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure((7, 1 + 3 * len(ys)))
    panels = figure.subplots(len(ys), sharex=True, squeeze=False)[:, 0]
    for panel, y in zip(panels, ys, strict=True):
        lines, labels = [], []
        for index, (label, runs) in enumerate(groups):
            if (drawn := band(runs, x, y, smooth, kind)) is None:
                continue
            colour, dashes = f"C{index % _COLOURS}", _DASHES[index // _COLOURS % len(_DASHES)]
            marker = "o" if len(drawn.x) == 1 else None
            lines += panel.plot(drawn.x, drawn.mean, color=colour, ls=dashes, marker=marker)
            panel.fill_between(drawn.x, drawn.low, drawn.high, color=colour, alpha=0.2, lw=0)
            labels.append(printable(label) + (f" ({drawn.runs} runs)" if drawn.runs > 1 else ""))
        if not lines:
            raise ConfigError(f"No run has a number under {y!r} yet.")
        legend = panel.legend(lines, [""] * len(lines), frameon=False, bbox_to_anchor=(1, 1), loc=2)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)  # Given to `legend`, one that starts with _ may be dropped.
        panel.set_title(printable(y), loc="left", size="medium")
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel(printable(x))
    panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure
