"""Reading YAML and JSON as plain data, with limits on what a document may expand to."""

import io
import itertools
import json
import re
from pathlib import Path
from typing import Any

import rapidjson
import yaml

from rollflow.core.errors import ConfigError, brief
from rollflow.core.files import os_errors_explained

_MOST_BYTES = 2**20
_MOST_LEVELS = 32
_MOST_VALUES = 20_000
_MOST_DIGITS = 1000
_LONGEST_KEY = 256
_TOO_DEEP = f"nested more than {_MOST_LEVELS} levels deep"
_TOO_LONG_A_NUMBER = f"a number has more than {_MOST_DIGITS:,} digits"

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9][0-9_]*+"  # Possessive, so that matching takes linear time.
# PyYAML's own patterns would read `1e-4` as text, `010` as eight and `1:30` as ninety.
_SCALAR_PATTERNS = {
    "int": rf"[-+]?({_DIGITS}|0x[0-9a-fA-F_]++)",
    "float": rf"[-+]?({_DIGITS}\.?[0-9_]*+|\.{_DIGITS})([eE][-+]?[0-9]++)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "bool": "true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "null": "null|Null|NULL|None|~|",
    "merge": "<<",
}
_RESOLVERS = {None: [(_TAG + tag, re.compile(rf"({p})\Z")) for tag, p in _SCALAR_PATTERNS.items()]}
_PLAIN_TAGS = {_TAG + tag for tag in (*_SCALAR_PATTERNS, "str", "seq", "map")}


def read_document(path: Path) -> Any:
    """Returns the data in a JSON or YAML file. Raises `ConfigError` with the line and the cause."""
    parse = parse_json if path.suffix.lower() in (".json", ".jsonc") else parse_yaml
    return parse(read_text(path), str(path))


def read_text(path: Path) -> str:
    """Returns the text of a document, in whichever Unicode encoding it has."""
    with os_errors_explained("read", path), path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, which is too large for an experiment file.")
    # Bytes of another encoding do no harm in a comment. `_checked_text` refuses them in a value.
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()


def parse_yaml(text: str, origin: str) -> Any:
    """Returns the data in a YAML text. An error's message begins with `origin`."""
    try:
        return yaml.load(text, _YAMLLoader)
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        if "\xa0" in text:
            line = text[: text.index("\xa0")].count("\n") + 1
            hint += f" Line {line} has a no-break space, which YAML does not take for a space."
        raise ConfigError(f"{origin}, line {mark.line + 1}: {problem:.300}.{hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, OverflowError) as error:
        raise ConfigError(f"{origin} cannot be read: {str(error).splitlines()[0]:.300}.") from None


def parse_json(text: str, origin: str) -> Any:
    """Returns the data in a JSON text, which may have comments and trailing commas."""
    decoder = _JSONDecoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)
    try:
        return decoder.decode(text)
    except RecursionError:
        problem = _TOO_DEEP
    except ValueError as error:
        problem = re.sub(r"^Parse error at offset \d+: ", "", str(error)).rstrip(".")
        problem = problem.replace("Invalid integer value", _TOO_LONG_A_NUMBER)
    raise ConfigError(f"{origin}, line {decoder.line}: {problem}.")


def format_yaml(data: Any) -> str:
    """Returns YAML that `parse_yaml` reads back as the same data."""
    return yaml.dump(data, Dumper=_YAMLDumper, sort_keys=False, allow_unicode=True)


def _check_size(levels: int, values: int, characters: int = 0) -> None:
    if levels > _MOST_LEVELS:
        raise ValueError(_TOO_DEEP)
    if values > _MOST_VALUES:
        raise ValueError(f"more than {_MOST_VALUES:,} values, counting each use of an alias")
    if characters > _MOST_BYTES:
        raise ValueError("over 1 MiB of text, counting each use of an alias")


def _add_key(key: str, line: int, first_lines: dict[str, int]) -> None:
    """Notes a key of a mapping in `first_lines`, and refuses one that is there already."""
    if key in first_lines:
        raise ValueError(f"the key {brief(key)} is given twice (first on line {first_lines[key]})")
    if len(key) > _LONGEST_KEY:  # Flattening repeats a key for each value under it.
        raise ValueError(f"a key has more than {_LONGEST_KEY} characters")
    first_lines[key] = line


def _checked_text(text: str) -> str:
    if "\ufffd" in text:
        raise ValueError("this text is not UTF-8; save the file as UTF-8")
    # In YAML's double quotes, as in JSON, two escapes may stand for one character.
    return text.encode("utf-16", "surrogatepass").decode("utf-16")


class _YAMLDumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _RESOLVERS


class _YAMLLoader(yaml.SafeLoader):
    """Checks each node as it is composed, which is before any alias is expanded."""

    yaml_implicit_resolvers = _RESOLVERS
    _levels = _values = _characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        try:
            _check_size(self._levels, self._values)
            self._levels += 1
            node: Any = super().compose_node(parent, index)
            self._levels -= 1
            self._count(node, self._levels, isinstance(event, yaml.AliasEvent))
            if node.tag not in _PLAIN_TAGS:
                raise ValueError(f"the tag {brief(node.tag)} is not allowed; only plain data is")
            if node.tag in (f"{_TAG}int", f"{_TAG}float") and len(node.value) > _MOST_DIGITS:
                raise ValueError(_TOO_LONG_A_NUMBER)
            if node.id == "scalar":
                node.value = _checked_text(node.value)
            if node.id == "scalar" and isinstance(parent, yaml.MappingNode) and index is None:
                key_lines = vars(parent).setdefault("key_lines", {})
                _add_key(node.value, event.start_mark.line + 1, key_lines)
        except ValueError as error:
            raise yaml.MarkedYAMLError(None, None, str(error), event.start_mark) from None
        return node

    def _count(self, node: Any, levels: int, is_aliased: bool) -> None:
        """Adds a node to the totals. What an alias stands for is counted again."""
        if node.end_mark is None:
            raise ValueError("an alias contains itself")
        self._values += 1
        self._characters += len(node.value) if node.id == "scalar" else 0
        _check_size(levels, self._values, self._characters)
        if is_aliased and node.id != "scalar":
            for child in itertools.chain(*node.value) if node.id == "mapping" else node.value:
                self._count(child, levels + 1, is_aliased)

    def construct_integer(self, node: Any) -> int:
        text = self.construct_scalar(node)
        return int(text.replace("_", ""), 16 if "0x" in text else 10)


_YAMLLoader.add_constructor(f"{_TAG}int", _YAMLLoader.construct_integer)


class _JSONObject(dict[str, Any]):
    """A JSON object that is being read, with the line of each key."""

    def __init__(self, decoder: "_JSONDecoder") -> None:
        self._decoder = decoder
        self.key_lines: dict[str, int] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        _add_key(_checked_text(key), self._decoder.line, self.key_lines)
        super().__setitem__(key, value)


class _JSONDecoder(rapidjson.Decoder):
    """Gives rapidjson a line at a time, so that `line` says where any error is."""

    line = _values = 0

    def decode(self, text: str) -> Any:
        self._lines = io.StringIO(text)
        return self._plain(self(self), 0)  # type: ignore[arg-type]

    def read(self, size: int) -> str:
        text = self._lines.readline()
        self.line += bool(text) or not self.line
        return text

    def start_object(self) -> _JSONObject:
        return _JSONObject(self)

    def _plain(self, value: Any, levels: int) -> Any:
        """Returns the value with plain dictionaries in it, once it has passed the limits."""
        self._values += 1
        _check_size(levels, self._values)
        if isinstance(value, int) and abs(value) >= 10**_MOST_DIGITS:
            raise ValueError(_TOO_LONG_A_NUMBER)
        if isinstance(value, list):
            return [self._plain(item, levels + 1) for item in value]
        if not isinstance(value, _JSONObject):
            return _checked_text(value) if isinstance(value, str) else value
        plain = {}
        for key, item in value.items():
            self.line = value.key_lines[key]
            self._values += 1  # A key is a value too, as it is in YAML.
            plain[key] = self._plain(item, levels + 1)
        return plain
