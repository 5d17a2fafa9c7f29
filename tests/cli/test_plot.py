import json
import re

import pytest

from rollflow.cli.plot import draw
from rollflow.results.curves import band
from rollflow.results.runs import find_runs, grouped
from tests.cli.commands import rollflow

X, Y = "timesteps_total", "episode_reward_mean"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(folder, points, tail="", **config):
    folder.mkdir(parents=True)
    lines = [json.dumps({X: x, Y: y, "info": {"kl": 0.5}}) + "\n" for x, y in points]
    (folder / "result.json").write_text("".join(lines) + tail)
    if config:
        (folder / "params.json").write_text(json.dumps(config))


def test_seeds_share_a_band_over_the_stretch_that_all_cover(tmp_path):
    write_run(tmp_path / "a", [(0, None), (10, 0), (30, 20), (90, 99)], seed=0, env="E", lr=1)
    write_run(tmp_path / "b", [(10, 4), (20, 4), (30, 4)], '{"half', seed=1, env="E", lr=1)
    write_run(tmp_path / "c", [(10, 7), (20, 8), (20, 9)], seed=0, env="E", lr=2)
    groups = grouped(find_runs([tmp_path, tmp_path / "a"], [X, Y]))
    assert [(label, len(runs)) for label, runs in groups] == [("E, lr=1", 2), ("E, lr=2", 1)]
    x, mean, low, high, _ = band(groups[0][1], X, Y, kind="range")
    assert [list(row) for row in (x, mean, low, high)] == [
        [10, 20, 30],
        [2, 7, 12],
        [0, 4, 4],
        [4, 10, 20],
    ]
    [panel] = draw(groups, X, [Y]).axes
    assert [list(line.get_ydata()) for line in panel.lines] == [[2, 7, 12], [7, 9]]
    assert panel.collections[0].get_paths()[0].vertices[:, 1].max() == 20


def test_it_draws_what_train_wrote(tmp_path):
    for seed in (0, 1):
        config = json.dumps({"seed": seed, "train_batch_size": 256, "num_sgd_iter": 1})
        flags = "--run", "PPO", "--env", "CartPole-v1", "--stop", '{"training_iteration": 2}'
        rollflow("train", *flags, "--config", config, "--out", f"runs/{seed}")
    kl = "info/learner/default_policy/learner_stats/kl"
    done = rollflow("plot", "runs", "--y", Y, "--y", kl, "--out", "c.svg")
    assert done.exit_code == 0
    assert (tmp_path / "c.svg").read_text().count("PPO, CartPole-v1 (2 runs)") == 2
    assert rollflow("plot", "runs/0").exit_code == 0
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_names_stay_text(tmp_path):
    write_run(tmp_path / r"_a $\oops$ <b>", [(1, 1), (2, 2)])
    assert rollflow("plot", ".", "--out", "c.svg").exit_code == 0
    assert r"_a $\oops$ &lt;b&gt;" in (tmp_path / "c.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "no folder missing"),
        (["empty"], "holds no run"),
        (["good", "--y", "episode_reward"], "episode_reward_mean"),
        (["broken"], "line 2"),
        (["early"], "yet"),
        (["falling"], "only rises"),
        (["good", "--out", "good/result.json"], r"must end in \.png"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(tmp_path, arguments, cause):
    (tmp_path / "empty").mkdir()
    write_run(tmp_path / "good", [(1, 1)])
    write_run(tmp_path / "broken", [(1, 1)], "[]\n", seed=0)
    write_run(tmp_path / "early", [(1, None)])
    write_run(tmp_path / "falling", [(2, 1), (1, 1)])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    done = rollflow("plot", *arguments)
    assert done.exit_code == 2
    assert re.search(cause, done.stderr)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_links_restores_other_programs_files_and_addresses(tmp_path, caplog):
    for name, settings in {
        "a": "<f at 0x1>, 1",
        "b": "<f at 0x2>, 2",
        "c": "<f at 0x3>, 2",
    }.items():
        write_run(tmp_path / name, [(1, 1)], wrappers=settings, seed=0)
    again = [{"training_iteration": n, X: n, Y: y} for n, y in [(1, 0), (2, 0), (3, 0), (2, 5)]]
    (tmp_path / "a/result.json").write_text("\n".join(map(json.dumps, again)))
    write_run(tmp_path / "all/other", [], "{\n}\n")
    for name, target in {"a": "../a", "b": "../b", "c": "../c", "loop": "."}.items():
        (tmp_path / "all" / name).symlink_to(target)
    (_, first), (_, others) = grouped(find_runs([tmp_path / "all"], [X, Y]))
    assert (list(band(first, X, Y).mean), len(others)) == ([0, 5], 2)
    assert "have one seed" in caplog.text and "other has no results" in caplog.text
