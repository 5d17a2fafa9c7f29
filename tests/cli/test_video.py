import json
import shutil
import subprocess

import gymnasium
import numpy as np
import pytest
from PIL import Image, ImageSequence
from typer.testing import CliRunner

from rollflow import Callbacks
from rollflow.algorithms import PPOTrainer
from rollflow.cli.commands import app
from rollflow.envs import CountingEnv
from tests.many_agents import simple_spread


class Lamp(CountingEnv):
    """Brighter with each step, and of an odd size."""

    def reset(self, **options):
        self.shade = 0
        return super().reset(**options)

    def step(self, action):
        self.shade += 20
        return super().step(action)

    def render(self):
        return np.full((9, 11, 3), self.shade, np.uint8) if self.render_mode else None


class Canvas(CountingEnv):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, render_mode=None):
        super().__init__()
        if render_mode == "rgb_array":
            self.canvas = np.full((6, 8, 4), [200, 0, 0, 255], np.uint8)

    def render(self):
        return self.canvas


class Cropped(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Lamp())

    def render(self):
        return super().render()[:4, :5]


class CountsSteps(Callbacks):
    def on_episode_step(self, episode):
        episode.custom_metrics["steps"] = episode.length


def evaluate(folder, env, *flags, **config):
    with PPOTrainer({"seed": 0, "num_envs_per_worker": 1, **config}, env) as trainer:
        trainer.save(folder / "saved")
    arguments = ["evaluate", folder / "saved", "--seed", 0, *flags]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def frames(path):
    with Image.open(path) as image:
        return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]


@pytest.mark.parametrize(
    ("env", "shape", "colour"), [(Canvas, (6, 8, 3), [200, 0, 0]), (Cropped, (4, 5, 3), [0, 0, 0])]
)
def test_a_canvas_with_alpha_and_a_wrappers_drawing_are_recorded(tmp_path, env, shape, colour):
    evaluate(tmp_path, env, "--episodes", 1, "--video", tmp_path / "a.gif")
    first = frames(tmp_path / "a.gif")[0]
    assert (first.shape, first[0, 0].tolist()) == (shape, colour)


def test_a_gif_has_every_frame_of_the_episodes_and_changes_no_result(tmp_path):
    flags = "--episodes", 2, "--video", tmp_path / "a.gif"
    result = json.loads(evaluate(tmp_path, Lamp, *flags, callbacks=CountsSteps).stdout)
    shades = 20 * np.arange(int(result["episode_len_mean"]) + 1)
    assert [frame[0, 0, 0] for frame in frames(tmp_path / "a.gif")] == [*shades, *shades]
    plain = evaluate(tmp_path, Lamp, "--episodes", 2, callbacks=CountsSteps)
    assert result == json.loads(plain.stdout)
    assert result["custom_metrics"]["steps_mean"] == result["episode_len_mean"]


@pytest.mark.parametrize(
    ("env", "config", "shape"),
    [
        ("CartPole-v1", {}, (400, 600, 3)),
        (simple_spread, {}, (700, 700, 3)),
        ("ALE/Pong-v5", {"env_config": {"max_num_frames_per_episode": 120}}, (84, 84, 3)),
    ],
)
def test_real_environments_are_recorded(tmp_path, env, config, shape):
    done = evaluate(tmp_path, env, "--episodes", 1, "--video", tmp_path / "a.gif", **config)
    first, *others = frames(tmp_path / "a.gif")
    assert len(others) == json.loads(done.stdout)["episode_len_mean"]
    assert first.shape == shape
    assert (first != others[-1]).any()


@pytest.mark.skipif(shutil.which("ffmpeg") is None, reason="ffmpeg is not installed")
def test_an_mp4_plays_back(tmp_path):
    done = evaluate(tmp_path, Lamp, "--episodes", 1, "--video", tmp_path / "-a:b.mp4")
    read = ["ffmpeg", "-i", tmp_path / "-a:b.mp4", "-f", "rawvideo", "-pix_fmt", "gray", "-"]
    pixels = np.frombuffer(subprocess.run(read, capture_output=True, check=True).stdout, np.uint8)
    shades = 20 * np.arange(json.loads(done.stdout)["episode_len_mean"] + 1)
    assert pixels.reshape(-1, 10, 12)[:, 2, 2] == pytest.approx(shades, abs=8)


@pytest.mark.parametrize(
    ("env", "name", "cause"),
    [
        (CountingEnv, "a.gif", "cannot be recorded"),
        (Lamp, "a.avi", ".gif"),
        (Lamp, "a.mp4", "ffmpeg"),
    ],
)
def test_a_video_that_cannot_be_made_leaves_the_old_file(tmp_path, monkeypatch, env, name, cause):
    monkeypatch.setenv("PATH", "")
    (tmp_path / name).write_text("old")
    done = evaluate(tmp_path, env, "--video", tmp_path / name)
    assert (done.exit_code, cause in done.stderr) == (2, True)
    assert (tmp_path / name).read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == [name, "saved"]
