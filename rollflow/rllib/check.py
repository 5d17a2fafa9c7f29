"""Finding what will not work in RLlib 1.x's programs and experiment files, without running them."""

import ast
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rollflow.cli.documents import read_text
from rollflow.core.errors import ConfigError, suggest
from rollflow.core.files import os_errors_explained
from rollflow.rllib.configs.keys import REFUSED, check_keys, dotted, refusal
from rollflow.rllib.env_ids import todays_id
from rollflow.rllib.experiments import as_tune_arguments, read_experiments, variants
from rollflow.rllib.members import MISSING, NEVER_CALLED
from rollflow.rllib.paths import NAMES, PACKAGE
from rollflow.rllib.policies.building import UNSUPPORTED
from rollflow.rllib.trainers import TRAINERS

_MOST_BYTES = 2**22
_SUFFIXES = ".py", ".yaml", ".yml"
_MAY_NAME_CODE = "env", "callbacks", "custom_model", "custom_action_dist", "custom_preprocessor"
_LAYER = re.compile(r"(?:ray|rollflow)\.rllib\b\.?(.*)")
_OLD_TUNE = "Write `from rollflow.rllib import tune`, which has it."
_NO_GRAPHS = "There are no TensorFlow 1 graphs. Use Keras layers, which run eagerly."
_ALL_ROWS = "`training_enabled` in an `info` drops no rows. Drop them in postprocess_trajectory."
_GONE = {
    "ray.tune.get_trial_dir": _OLD_TUNE,
    "ray.tune.logger.Logger": "Import it from rollflow.rllib.tune.logger.",
    "ray.tune.logger.NoopLogger": "Import it from rollflow.rllib.tune.logger.",
    "ray.tune.logger.LegacyLoggerCallback": "Import it from rollflow.rllib.tune.logger.",
    "ray.tune.utils.placement_groups": "Import it from ray.tune.",
    "ray.util.iter": "Import it from rollflow.dataflow.",
    "ray.util.iter_metrics": "Import it from rollflow.dataflow.",
    "ray._private.utils.get_user_temp_dir": "Write tempfile.gettempdir().",
    "numpy.product": "Write np.prod.",
    **{f"numpy.{name}": f"Write {name}." for name in ("float", "int", "object", "str")},
    **{
        f"collections.{n}": "Import it from collections.abc."
        for n in ("Iterable", "Mapping", "Sequence")
    },
    **{
        f"tf1.{n}": _NO_GRAPHS
        for n in ("placeholder", "variable_scope", "get_variable", "layers", "Session")
    },
}
# `filters` is too common a name to say anything about.
_ATTRIBUTES = {n: why for own in MISSING.values() for n, why in own.items() if n != "filters"}


class Finding(NamedTuple):
    """One thing that will not work, and what to write instead."""

    path: Path
    line: int
    message: str


def check_path(path: Path) -> list[Finding]:
    """Returns the findings in a file, or in the programs and YAML files under a folder."""
    if not path.exists():
        raise ConfigError(f"There is no {path}.")
    files = (
        [path]
        if path.is_file()
        else [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix in _SUFFIXES and file.is_file()
            if not any(
                part.startswith(".") or part == "site-packages"
                for part in file.relative_to(path).parts
            )
        ]
    )
    found = ((file, _in_file(file, must_hold_experiments=file == path)) for file in files)
    return [Finding(file, *one) for file, each in found for one in sorted(set(each))]


def _in_file(file: Path, must_hold_experiments: bool) -> Iterator[tuple[int, str]]:
    try:
        if file.suffix != ".py":
            yield from _in_experiments(file, must_hold_experiments)
            return
        with os_errors_explained("read", file), file.open("rb") as opened:
            source = opened.read(_MOST_BYTES + 1)
        if len(source) > _MOST_BYTES:
            raise ConfigError("It is over 4 MiB, and was not read.")
        yield from _in_program(ast.parse(source))
    except SyntaxError as error:
        yield error.lineno or 1, f"Python cannot read it: {error.msg}."
    except (ConfigError, RecursionError, MemoryError) as error:
        yield 1, str(error) or "It is nested too deeply to be read."


def _in_program(tree: ast.Module) -> Iterator[tuple[int, str]]:
    imported = {"tf1": "tf1"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                is_from = isinstance(node, ast.ImportFrom)
                name = (
                    f"{node.module}.{alias.name}"
                    if isinstance(node, ast.ImportFrom)
                    else alias.name
                )
                first = alias.name.partition(".")[0]
                imported[alias.asname or first] = name if is_from or alias.asname else first
                yield from ((alias.lineno, message) for message in _of_a_name(name))
    for node in ast.walk(tree):  # A name that is assigned to may be anything.
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id != "tf1":
            imported.pop(node.id, None)

    def full_name(node: Any) -> str:
        if isinstance(node, ast.Attribute):
            return (parent := full_name(node.value)) and f"{parent}.{node.attr}"
        return imported.get(getattr(node, "id", ""), "")

    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if node.attr in _ATTRIBUTES:
                yield node.lineno, f"There is no `{node.attr}`. {_ATTRIBUTES[node.attr]}"
            elif not any(_of_a_name(full_name(node.value))):
                yield from ((node.lineno, message) for message in _of_a_name(full_name(node)))
            if (getattr(node.value, "attr", None), node.attr) == ("checkpoint", "value"):
                yield node.lineno, "In today's Tune, that is `checkpoint.path`."
        elif isinstance(node, ast.ClassDef):
            yield from _in_a_class(node)
        elif isinstance(node, ast.Call):
            yield from _in_a_call(node, full_name(node.func))
        elif isinstance(node, ast.Dict):
            yield from _in_a_dictionary(node, "")
        elif isinstance(node, ast.Constant) and node.value == "training_enabled":
            yield node.lineno, _ALL_ROWS
        elif isinstance(node, ast.Assign) and (key := _assigned_key(node.targets[0])):
            yield from _of_a_key(key, node.value, node.lineno)


def _of_a_name(name: str) -> Iterator[str]:
    """Yields why a dotted name is not there, if it is not."""
    for gone in (gone for gone in _GONE if name == gone or name.startswith(f"{gone}.")):
        yield f"`{name}` is gone. {_GONE[gone]}"
    if not (match := _LAYER.fullmatch(name)) or not match[1]:
        return
    path = ""
    for part in match[1].split("."):
        if part in NAMES[path] or part == "*":
            return
        if (inner := f"{path}.{part}".lstrip(".")) not in NAMES:
            below = [p.rpartition(".")[2] for p in NAMES if p and p.rpartition(".")[0] == path]
            homes = [p for p in NAMES if match[1].rpartition(".")[2] in NAMES[p]]
            advice = (
                f"Import it from {PACKAGE}.{homes[-1]}."
                if homes
                else suggest(part, [*NAMES[path], *below])
            )
            if part == "examples":
                advice = "RLlib's examples are not included. Copy the file into your project."
            yield f"There is no `{PACKAGE}.{inner}`. {advice}"
            return
        path = inner


def _in_a_class(node: ast.ClassDef) -> Iterator[tuple[int, str]]:
    bases = tuple(map(ast.unparse, node.bases))
    for kind, hooks in NEVER_CALLED.items():
        for method in node.body if any(base.endswith(kind) for base in bases) else ():
            if (name := getattr(method, "name", "")) in hooks:
                yield method.lineno, f"`{name}` would never be called. {hooks[name]}"


def _in_a_call(call: ast.Call, name: str) -> Iterator[tuple[int, str]]:
    for keyword in call.keywords:
        written = ast.unparse(keyword.value)
        if keyword.arg in UNSUPPORTED and written != "None":
            yield keyword.lineno, f"`{keyword.arg}` is refused. {UNSUPPORTED[keyword.arg]}"
        if keyword.arg == "local_mode" and written == "True":
            yield keyword.lineno, "Ray has no `local_mode`. Set 'num_workers' to 0 to debug."
        if keyword.arg == "local_dir" and name == "ray.tune.run":
            yield keyword.lineno, f"Today's Tune has no `local_dir`. {_OLD_TUNE}"
    if name == "ray.tune.report" and call.keywords:
        yield call.lineno, f"Today's Tune takes no keywords in `report`. {_OLD_TUNE}"
    first = getattr(call.args[0], "value", None) if call.args else None
    if (
        name.endswith(("tune.run", "get_trainer_class"))
        and isinstance(first, str)
        and first not in TRAINERS
    ):
        yield (
            call.lineno,
            f"Unless you register it, there is no algorithm {first!r}. {suggest(first, TRAINERS)}",
        )


def _assigned_key(target: ast.expr) -> str | None:
    """Returns the dotted key of `config["model"]["dim"]`."""
    keys: list[str] = []
    while isinstance(target, ast.Subscript) and isinstance(
        getattr(target.slice, "value", None), str
    ):
        target, keys = target.value, [target.slice.value, *keys]  # type: ignore[attr-defined]
    return ".".join(keys) if "conf" in ast.unparse(target).lower() else None


def _in_a_dictionary(node: ast.Dict, prefix: str) -> Iterator[tuple[int, str]]:
    for key, value in zip(node.keys, node.values, strict=True):
        if isinstance(key, ast.Constant) and isinstance(key.value, str):
            yield from _of_a_key(prefix + key.value, value, key.lineno)


def _of_a_key(key: str, value: ast.expr, line: int) -> Iterator[tuple[int, str]]:
    if isinstance(value, ast.Dict) and key not in REFUSED:
        yield from _in_a_dictionary(value, f"{key}.")
        return
    try:
        given = ast.literal_eval(value)
    except (ValueError, TypeError):
        # What a variable holds is not known, but these are no default whatever they hold.
        if key != "sample_collector" and not isinstance(value, ast.Lambda | ast.Dict):
            return
        given = ast.unparse(value)
    found: list[tuple[int, str]] = []
    with _as_finding(line, found):
        if key == "env" and isinstance(given, str):
            todays_id(given)
    yield from found
    if reason := refusal(key, given):
        yield line, reason


@contextlib.contextmanager
def _as_finding(line: int, found: list[tuple[int, str]]) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        found.append((line, str(error)))


def _in_experiments(file: Path, is_named: bool) -> Iterator[tuple[int, str]]:
    try:
        entries = read_experiments(file)
    except ConfigError:
        if is_named or "run:" in read_text(file):
            raise
        return
    lines = (
        dict(_lines(yaml.compose(read_text(file), yaml.SafeLoader), ""))
        if file.suffix in _SUFFIXES
        else {}
    )
    for name, entry in entries.items():
        if not (is_named or (isinstance(entry, dict) and "run" in entry)):
            continue
        found: list[tuple[int, str]] = []
        with _as_finding(lines.get(name, 1), found):
            arguments = as_tune_arguments(name, entry, {})
            trainer = arguments["run_or_experiment"]
            for config in variants(arguments["config"]):
                for key, value in dotted(config):
                    parent, _, inner = key.partition(".")
                    line = lines.get(f"{name}.config.{key}") or lines.get(name, 1)
                    with _as_finding(line, found):
                        alone = {parent: {inner: value}} if inner else {key: value}
                        check_keys(alone, trainer.get_default_config())
                if not found:
                    trainer.check_names(_without_imports(config))
        yield from found


def _without_imports(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config less the values that name the user's code, since importing would run it."""
    kept: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            kept[key] = _without_imports(value)
        elif not (key in _MAY_NAME_CODE and isinstance(value, str) and re.search("[.:]", value)):
            kept[key] = value
        elif key == "env":
            kept[key] = "CartPole-v1"
    return kept


def _lines(node: Any, prefix: str, depth: int = 0) -> Iterator[tuple[str, int]]:
    """Yields the line of each dotted key, down to those within a config's sections."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) and depth < 4 else ():
        yield f"{prefix}{key.value}", key.start_mark.line + 1
        yield from _lines(value, f"{prefix}{key.value}.", depth + 1)
