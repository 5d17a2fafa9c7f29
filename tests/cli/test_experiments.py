import pytest

from rollflow import ConfigError
from rollflow.cli.documents import format_yaml, parse_json, parse_yaml
from rollflow.cli.experiments import Experiment, read_experiments, trainer_class
from tests.helpers import ROOT

YAML = """\
# Café
mine:
  run: PPO  # The algorithm.
  env: CartPole-v1
  stop: {timesteps_total: 1_000_000}
  config:
    lr: 1e-4
"""
JSON = """\
// A comment
{"mine": {
\t"run": "PPO", /* another */ "env": "CartPole-v1",
\t"stop": {"timesteps_total": 1e6},
\t"config": {"lr":1E-4,},
}}
"""
EXPECTED = Experiment("mine", "PPO", {"env": "CartPole-v1", "lr": 1e-4}, {"timesteps_total": 10**6})


def read(tmp_path, content, name="mine.yaml", **flags):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    flags = {"run": None, "env": None, "config": None, "stop": None} | flags
    return read_experiments(tmp_path / name, **flags)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", YAML), ("a.JSON", JSON)], ids=["yaml", "json"]
)
def test_files_as_people_save_them(tmp_path, name, text, line_end, encoding):
    assert read(tmp_path, text.replace("\n", line_end).encode(encoding), name) == [EXPECTED]


def test_values_mean_what_they_look_like():
    text = '[010, 1:30, 2020-01-01, "1e3", .5, -2e+3, None, 0x10, 1_0.5, "\\ud83d\\ude00"]'
    expected = [10, "1:30", "2020-01-01", "1e3", 0.5, -2000, None, 16, 10.5, "😀"]
    assert parse_yaml(text, "text") == expected
    assert parse_yaml("{<<: {a: 1, b: 1}, b: 2}", "text") == {"a": 1, "b": 2}
    assert parse_json('{"a": "x//y/*z*/"}', "text") == {"a": "x//y/*z*/"}


def test_flags_override_a_file_which_needs_no_name(tmp_path):
    text = "run: A2C\nconfig: {env: Acrobot-v1, lr: 1}\nstop:\n"
    flags = {"run": "PPO", "env": "CartPole-v1", "config": '{"lr": 1e-4}'}
    assert read(tmp_path, text, stop='{"timesteps_total": 1_000_000}', **flags) == [EXPECTED]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(25)
)
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (YAML + "    lr: 1\n", "line 8: the key 'lr' is given twice .first on line 7"),
        (YAML + "#" * 2**20, "over 1 MiB"),
        (BOMB, "more than 20,000 values"),
        (CHAIN, "32 levels"),
        ("[" * 500_000, "32 levels"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 5000}]", "line 2: over 1 MiB of text"),
        (MERGES, "more than 20,000 values"),
        (f"%TAG !a! {'x' * 10_000}\n---\n[{'!a!b 1, ' * 5000}]", "line 3: the tag"),
        ("a: " + "1" * 100_000, "line 1: a number has more than 1,000 digits"),
        ("a: 0x" + "f" * 100_000, "1,000 digits"),
        ("a: !!float " + "1:" * 100_000 + "1", "1,000 digits"),
        ("a: " + "1" * 100_000 + "x", "must be a dictionary"),
        (f"? {'k' * 1000}\n: 1", "a key has more than 256 characters"),
        ("a: !!bool maybe", "cannot be read"),
        ("a: !!set {x}", "only plain data"),
        ("a: &a [*a]", "contains itself"),
        ("a: *nowhere", "undefined alias"),
        ("", "must hold experiments"),
        ("- 1", "must hold experiments"),
        ("a:\n\trun: PPO", "line 2.*spaces"),
        (YAML.replace("run: ", "run:\xa0"), "Line 3 has a no-break space"),
        ("a: \0", "cannot be read"),
        (YAML + "---\n" + YAML, "single document"),
        (YAML.replace("CartPole", "Café").encode("cp1252"), "line 4.*not UTF-8"),
        (YAML.replace("stop", "stopp"), "Did you mean 'stop'"),
        (YAML.replace("run: PPO", "run:"), "No algorithm"),
        (YAML + "    env: Other-v0\n", "'env' is both"),
        (YAML + "  seeds: 0\n", "'seeds' must be a whole number"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1,\n"b": {},\n"a": 2}', "line 3: the key 'a' is given twice .first on line 1"),
        ('{"a": 1\n"b": 2}', "line 2: Missing a comma"),
        ("", "line 1: The document is empty"),
        ("[" * 500_000, "line 1: nested more than 32 levels"),
        ('{\n"a":' + "[" * 40 + "]" * 40 + "}", "line 2: nested more than 32 levels"),
        ('{\n"a": [' + "0," * 30_000 + "]}", "line 2: more than 20,000 values"),
        ('{\n"a": ' + "1" * 2000 + "}", "line 2: a number has more than 1,000 digits"),
        ('{\n"a": ' + "1" * 100_000 + "}", "line 2: a number has more than 1,000 digits"),
        ('{"' + "k" * 1000 + '": 1}', "a key has more than 256 characters"),
        ('{\n"env": "Café"}'.encode("cp1252"), "line 2.*not UTF-8"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_json_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content, "mine.json")


def test_text_that_looks_like_a_value_is_written_as_text():
    data = ["1e-4", 1e-4, "None", None, "no", False, "", "<<", "010", 1e20, float("inf"), "1:30"]
    assert parse_yaml(format_yaml(data), "text") == data


def test_parsing_runs_no_code(tmp_path):
    with pytest.raises(ConfigError, match="only plain data"):
        read(tmp_path, f"a: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("file", sorted(ROOT.glob("experiments/**/*.yaml")), ids=lambda f: f.stem)
def test_the_shipped_experiments_are_valid(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its log to the current folder.
    [experiment] = read_experiments(file, None, None, None, None)
    assert experiment.name == file.stem
    trainer_class(experiment.run.lower()).check_config(experiment.config)
