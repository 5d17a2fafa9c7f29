"""Reading YAML and JSON as people save them. Parsing makes plain data and runs nothing."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from rollflow.core.errors import ConfigError

LARGEST_FILE = 2**20
_DEEPEST_NESTING = 32
_MOST_VALUES = 20_000

_DIGITS = r"[0-9][0-9_]*"
_INTEGER = re.compile(rf"[-+]?(?:{_DIGITS}|0x[0-9a-fA-F_]+)$")
_FLOAT = re.compile(
    rf"(?:[-+]?(?:{_DIGITS}\.?[0-9_]*|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))$"
)
_TAG = "tag:yaml.org,2002:"
_JSON_STRING_OR_FILLER = re.compile(r'("(?:[^"\\\n]|\\.)*"?)|//[^\n]*|/\*.*?(?:\*/|\Z)|\t', re.S)
_UNDECODED = "\ufffd"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_document(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > LARGEST_FILE:
        raise ConfigError(f"{path} is over 1 MiB, which is too large for an experiment file.")
    encoding = next(
        (name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig"
    )
    # Bytes of another encoding do no harm in a comment. In a value they are refused below.
    text = data.decode(encoding, "replace").rstrip("\x1a")
    return parse_document(text, str(path), is_json=path.suffix.lower() in (".json", ".jsonc"))


def format_document(data: Any) -> str:
    """YAML that `parse_document` reads back as the same data."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_document(text: str, origin: str, is_json: bool) -> Any:
    """JSON is read as the YAML that it nearly is, once its comments and tabs are blanked."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if is_json:
        text = _JSON_STRING_OR_FILLER.sub(lambda m: m[1] or re.sub(r"[^\n]", " ", m[0]), text)
    try:
        _check_size(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f", line {mark.line + 1}" if mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        if "\xa0" in text:
            line = text[: text.index("\xa0")].count("\n") + 1
            hint += f" Line {line} has a no-break space, which YAML does not take for a space."
        raise ConfigError(f"{origin}{place}: {problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise ConfigError(f"{origin} cannot be read: {str(error).splitlines()[0]}.") from None


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _check_size(text: str) -> None:
    """Measures the document as it would be with its aliases expanded, without expanding them."""
    anchors: dict[str, tuple[int, int] | None] = {}  # Values and depth; None while still open.
    open_nodes: list[tuple[str | None, int]] = []
    deepest = [0]
    values = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        anchor = getattr(event, "anchor", None)
        if isinstance(event, yaml.AliasEvent):
            if (measured := anchors.get(anchor or "", (1, 0))) is None:
                raise _refusal(f"the alias *{anchor} contains itself", event.start_mark)
            values += measured[0]
            deepest[-1] = max(deepest[-1], len(open_nodes) + measured[1])
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((anchor, values))
            deepest.append(len(open_nodes))
            values += 1
            if anchor:
                anchors[anchor] = None
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, values_before), depth = open_nodes.pop(), deepest.pop()
            deepest[-1] = max(deepest[-1], depth)
            if anchor:
                anchors[anchor] = values - values_before, depth - len(open_nodes)
        if deepest[-1] > _DEEPEST_NESTING:
            raise _refusal(f"nested more than {_DEEPEST_NESTING} levels deep", event.start_mark)
        if values > _MOST_VALUES:
            problem = f"more than {_MOST_VALUES:,} values, counting each use of an alias"
            raise _refusal(problem, event.start_mark)


class _Scalars(yaml.resolver.Resolver):
    """Numbers as people mean them: `1e-4` is a float, `010` is ten, and `1:30` is text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if _INTEGER.match(value):
            return f"{_TAG}int"
        if _FLOAT.match(value):
            return f"{_TAG}float"
        if value == "None":
            return f"{_TAG}null"
        return tag if tag.removeprefix(_TAG) in ("bool", "null", "merge") else f"{_TAG}str"


class _Dumper(_Scalars, yaml.SafeDumper):
    __init__ = yaml.SafeDumper.__init__


class _Loader(_Scalars, yaml.SafeLoader):
    __init__ = yaml.SafeLoader.__init__

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value.replace("_", ""), 16 if "0x" in node.value else 10)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        if _UNDECODED in (text := self.construct_scalar(node)):
            raise _refusal("this text is not UTF-8; save the file as UTF-8", node.start_mark)
        # JSON writes a character beyond U+FFFF as two escapes.
        return text.encode("utf-16", "surrogatepass").decode("utf-16")

    def construct_other(self, node: yaml.Node) -> None:
        raise _refusal(f"the tag {node.tag!r} is not allowed; only plain data is", node.start_mark)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        first_lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in first_lines:
                    first = first_lines[key.value]
                    problem = f"the key {key.value!r} is given twice (first on line {first})"
                    raise _refusal(problem, key.start_mark)
                first_lines[key.value] = key.start_mark.line + 1
        return node


_Loader.add_constructor(f"{_TAG}int", _Loader.construct_integer)
_Loader.add_constructor(f"{_TAG}str", _Loader.construct_text)
for _tag in (None, *(_TAG + name for name in ("binary", "timestamp", "set", "omap", "pairs"))):
    _Loader.add_constructor(_tag, _Loader.construct_other)
