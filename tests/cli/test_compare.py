import csv
import json
from html import unescape

import markdown
import numpy as np
import pytest
from scipy import stats

from rollflow import load_results
from rollflow.results.curves import band
from rollflow.results.intervals import bootstrap_interval, interquartile_mean
from rollflow.results.runs import find_runs
from tests.cli.commands import rollflow

X, Y = "timesteps_total", "episode_reward_mean"


def write_run(folder, scores, goal=None, name=None, **config):
    folder.mkdir(parents=True)
    lines = [{"training_iteration": n, X: 10 * n, Y: y} for n, y in enumerate(scores, 1)]
    (folder / "result.json").write_text("".join(json.dumps(line) + "\n" for line in lines))
    params = {"run": "PPO", "stop": {X: goal or 10 * len(scores)}, "config": config, "name": name}
    (folder / "params.json").write_text(json.dumps(params))


def table(*arguments):
    done = rollflow("compare", *arguments, "--format", "csv")
    assert done.exit_code == 0, done.stderr
    return list(csv.DictReader(done.stdout.splitlines()))


@pytest.mark.parametrize("seeds", [2, 3, 5, 10, 37])
def test_the_mean_and_its_interval_are_scipys(seeds):
    scores = np.random.default_rng(seeds).normal(100, 20, seeds)

    def iqm(values, axis=0):
        return stats.trim_mean(values, 0.25, axis=axis)

    theirs = stats.bootstrap([scores], iqm, n_resamples=50_000, method="percentile", rng=1)
    assert interquartile_mean(scores) == pytest.approx(iqm(scores), rel=1e-12)
    low, high = theirs.confidence_interval
    # Both are drawn at random, so they agree only to a small part of the width.
    assert bootstrap_interval(scores) == pytest.approx([low, high], abs=0.02 * (high - low))
    assert (bootstrap_interval(scores[::-1]) == bootstrap_interval(scores)).all()


def test_an_unfinished_run_is_left_out_unless_all_are_scored_at_one_step(tmp_path):
    for seed, scores in enumerate([[1, 2, 0], [1, 4, 10], [1, 6, 20], [1, 8, 990]]):
        write_run(tmp_path / f"a{seed}", scores, seed=seed, lr=1)
    write_run(tmp_path / "crashed", [1, 10], goal=30, seed=4, lr=1)
    write_run(tmp_path / "never began", [], goal=30, seed=5, lr=1)
    write_run(tmp_path / "b", [50, 60, None], seed=0, lr=2)
    alone, many = table(tmp_path)
    assert (alone["setting"], alone["iqm"], alone["low"]) == ("PPO, lr=2", "60.0", "")
    assert [many[key] for key in ("runs", "left_out", "iqm", "mean")] == ["4", "2", "15.0", "255.0"]
    early = table(tmp_path, "--at", 20, "--last", 2)[1]
    assert [early[key] for key in ("runs", "iqm", "last_end")] == ["5", "3.5", "20.0"]
    assert "4 of 6" in rollflow("compare", tmp_path).stdout


@pytest.mark.parametrize(
    "name", ["=1+1", "+1", "-1", "@a", " =1", "a|b\n<i>*c*</i> [d](e) _f_ &lt;"]
)
def test_a_settings_name_stays_text(tmp_path, name):
    write_run(tmp_path / "run", [-5], name=name, seed=0)
    [row] = table(tmp_path)
    shown = name.replace("\n", "\\n") + ": PPO"
    assert (row["setting"], row["iqm"]) == ("'" * (name[0] != "a") + shown, "-5.0")
    text = rollflow("compare", tmp_path, "--format", "markdown").stdout
    html = markdown.markdown(text, extensions=["tables"])
    cell = html.split("<td>")[1].split("</td>")[0]
    assert "<" not in cell and unescape(cell) == shown.strip()


def test_a_name_from_an_experiment_file_reaches_the_table(tmp_path):
    entry = {"run": "PPO", "env": "CartPole-v1", "stop": {"training_iteration": 1}}
    (tmp_path / "one.json").write_text(json.dumps({"=1+1": entry}))
    rollflow(
        "train", tmp_path / "one.json", "--set", "train_batch_size=256", "--out", tmp_path / "r"
    )
    assert table(tmp_path / "r")[0]["setting"] == "'=1+1: PPO, CartPole-v1"


def test_a_curve_is_smoothed_run_by_run_and_has_the_tables_figures(tmp_path):
    scores = np.random.default_rng(0).normal(size=(8, 5))
    for seed, own in enumerate(scores):
        write_run(tmp_path / str(seed), own.tolist(), seed=seed)
    drawn = band(find_runs([tmp_path], [X, Y]), X, Y, smooth=3)
    [row] = table(tmp_path, "--last", 3)
    assert drawn.mean[0] == pytest.approx(interquartile_mean(scores[:, 0]))
    assert drawn.mean[-1] == pytest.approx(float(row["iqm"]))
    low, high = float(row["low"]), float(row["high"])
    assert [drawn.low[-1], drawn.high[-1]] == pytest.approx([low, high], abs=0.1 * (high - low))


def test_results_load_as_a_data_frame(tmp_path):
    write_run(tmp_path / "a", [None, 2], seed=0, lr=1, model={"sizes": [4, 4]})
    write_run(tmp_path / "b", [None], seed=1, lr=2)
    frame = load_results(tmp_path)
    assert frame["setting"].str.contains("lr=1").tolist() == [True, True, False]
    assert frame[["seed", "config/lr", X]].values.tolist() == [[0, 1, 10], [0, 1, 20], [1, 2, 10]]
    assert frame["config/model/sizes"][0] == [4, 4]
    assert (frame[Y].dtype, frame[Y].mean()) == (float, 2)
    few = load_results(tmp_path / "b", keys=[Y])
    assert X not in few and few[Y].dtype == float
