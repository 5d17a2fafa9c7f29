"""Writes rllib-keys.md from the lists that say what becomes of each of RLlib's keys."""

from pathlib import Path

from rollflow.rllib.configs.keys import CHANGES_NOTHING, ONLY_VALUES, OURS, REFUSED, TAKES_EFFECT
from rollflow.rllib.members import MISSING, NEVER_CALLED

PAGE = Path(__file__).with_name("rllib-keys.md")
INTRODUCTION = """\
# RLlib's keys and methods

<!-- Written by `make docs`. Change rollflow/rllib/configs/keys.py, not this page. -->

This is what becomes of each key of RLlib 1.13's default configs under
[`rollflow.rllib`](migration.md). A nested key is written with a dot. Any other key is an error,
unless your own trainer declares it.
"""


def listed(items):
    return ", ".join(f"`{item}`" for item in items)


def table(heading, notes, first="Key"):
    """Keys with the same note share a row."""
    rows = {note: [key for key in notes if notes[key] == note] for note in notes.values() if note}
    return [
        f"| {first} | {heading} |",
        "|---|---|",
        *(f"| {listed(k)} | {n} |" for n, k in rows.items()),
    ]


def page():
    limited = {key: f"{listed(values)}. {advice}" for key, (values, advice) in ONLY_VALUES.items()}
    plain = sorted(key for key, note in TAKES_EFFECT.items() if not note and key not in limited)
    lines = [INTRODUCTION, f"## Keys that take effect ({len(TAKES_EFFECT)})", ""]
    lines += [
        f"These mean what they mean in RLlib: {listed(plain)}.",
        "",
        "These differ a little.",
        "",
    ]
    lines += [*table("Note", TAKES_EFFECT), "", "These take only some values.", ""]
    lines += [
        *table("Values", limited),
        "",
        f"## Keys that change nothing ({len(CHANGES_NOTHING)})",
        "",
    ]
    lines += [*table("Why", CHANGES_NOTHING), "", f"## Keys that are refused ({len(REFUSED)})", ""]
    lines += ["These may be given only with RLlib's default value.", "", *table("Why", REFUSED)]
    lines += [
        "",
        "## Rollflow's keys",
        "",
        f"A config may also have [these](config.md): {listed(OURS)}.",
    ]
    for title, members in (
        ("Hooks that are refused", NEVER_CALLED),
        ("Missing attributes", MISSING),
    ):
        named = {f"{kind}.{name}": own[name] for kind, own in members.items() for name in own}
        lines += ["", f"## {title}", "", *table("Instead", named, "Name")]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
