"""`rollflow compare`."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from rollflow.core.errors import ConfigError, check_choice, check_count
from rollflow.core.notices import printable
from rollflow.results.runs import find_runs, grouped
from rollflow.results.scores import Score, score


def compare_runs(
    folders: Sequence[Path], x: str, y: str, last: int, at: float | None, form: str
) -> str:
    """Returns a table of the final scores of these folders' runs, by setting, highest first."""
    check_choice("--format", form, _FORMATS)
    last = check_count("--last", last)
    groups = grouped(find_runs(folders, [x, y]))
    scores = [score(label, runs, x, y, last, at) for label, runs in groups]
    if not any(one.runs for one in scores):
        raise ConfigError("No run has a score yet. --at compares unfinished runs at one step.")
    scores.sort(key=lambda one: (-one.iqm if one.runs else math.inf, one.setting))
    return _FORMATS[form](scores, x, y)


def _cells(scores: Sequence[Score], x: str, y: str) -> list[list[str]]:
    """Returns the headings, and a row of text for each setting."""
    largest = max(abs(one.iqm) for one in scores if one.runs) or 1
    decimals = max(1, 3 - math.floor(math.log10(largest)))

    def shown(*values: float, form: str = f",.{decimals}f") -> str:
        texts = dict.fromkeys(format(value, form) for value in values)
        return "-" if math.isnan(values[0]) else " to ".join(texts)

    rows = [["setting", "runs", f"IQM of {y}", "95% interval", "mean", x]]
    for one in scores:
        runs = f"{one.runs} of {one.runs + one.left_out}" if one.left_out else str(one.runs)
        ends = shown(one.first_end, one.last_end, form=",.10g")
        rows.append(
            [one.setting, runs, shown(one.iqm), shown(one.low, one.high), shown(one.mean), ends]
        )
    return [[*map(printable, row)] for row in rows]


def _as_text(scores: Sequence[Score], x: str, y: str) -> str:
    rows = _cells(scores, x, y)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([n.ljust(first), *map(str.rjust, row, widths)]) for n, *row in rows)


def _as_markdown(scores: Sequence[Score], x: str, y: str) -> str:
    escaped = r"[\\`*\[\]<>|&~$@:]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])"
    head, *rows = ([re.sub(escaped, _entity, c) for c in row] for row in _cells(scores, x, y))
    rule = ["---"] + ["--:"] * (len(head) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))


def _entity(match: re.Match[str]) -> str:
    """Every kind of Markdown reads an entity as text, and they differ on backslashes."""
    is_plain = match[0] == ":" and match.string[match.end() :].startswith(" ")
    return match[0] if is_plain else f"&#{ord(match[0])};"


def _as_csv(scores: Sequence[Score], x: str, y: str) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(Score._fields)
    for setting, *figures in scores:
        # A spreadsheet runs a cell that begins with one of these as a formula, even in quotes.
        name = re.sub(r"^(?=\s*[-=+@])", "'", printable(setting))
        writer.writerow([name, *("" if math.isnan(value) else value for value in figures)])
    return text.getvalue().rstrip("\n")


_FORMATS: dict[str, Callable[[Sequence[Score], str, str], str]] = {
    "text": _as_text,
    "markdown": _as_markdown,
    "csv": _as_csv,
}
