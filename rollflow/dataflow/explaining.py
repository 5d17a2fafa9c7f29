"""A plan's graph as text, Mermaid or DOT."""

import linecache
import os
from collections.abc import Sequence

from rollflow.core.errors import check_choice
from rollflow.core.notices import printable
from rollflow.dataflow.stage import Stage

FORMATS = ("text", "mermaid", "dot")


def explain(last: Stage, format: str) -> str:
    """Returns the graph that ends in `last`, in one of `FORMATS`."""
    check_choice("The format", format, FORMATS)
    stages = last.upstream()
    numbers = {stage: number for number, stage in enumerate(stages, 1)}
    if format == "text":
        rows = []
        for stage, number in numbers.items():
            inputs = ",".join(str(numbers[source]) for source in stage.inputs)
            code = linecache.getline(*stage.site).strip()
            rows.append([str(number), stage.name, inputs, stage.place, short_site(stage), code])
        return table(["#", "stage", "input", "runs on", "built at", "source"], rows)
    labels = {numbers[s]: map(printable, (s.name, s.place, short_site(s))) for s in stages}
    edges = [(numbers[source], numbers[stage]) for stage in stages for source in stage.inputs]
    if format == "mermaid":
        nodes = [f'  s{n}["{"<br/>".join(map(_for_mermaid, p))}"]' for n, p in labels.items()]
        return "\n".join(["flowchart TD", *nodes, *(f"  s{a} --> s{b}" for a, b in edges)])
    line_break = "\\n"
    nodes = [f'  s{n} [label="{line_break.join(map(_for_dot, p))}"];' for n, p in labels.items()]
    arrows = [f"  s{a} -> s{b};" for a, b in edges]
    return "\n".join(["digraph plan {", "  node [shape=box];", *nodes, *arrows, "}"])


def short_site(stage: Stage) -> str:
    return f"{os.path.basename(stage.site.file)}:{stage.site.line}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Returns the rows in aligned columns. Those in `right` are aligned to the right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    forms = [f"{'>' if index in right else '<'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, line, forms)).rstrip() for line in lines)


def _for_mermaid(text: str) -> str:
    return "".join(char if char.isalnum() or char in " .,()" else f"#{ord(char)};" for char in text)


def _for_dot(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
