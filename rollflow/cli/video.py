"""Recording episodes. Each frame is written as it comes, so a long one takes no more memory."""

import contextlib
import inspect
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from rollflow.core.errors import ConfigError, describe
from rollflow.core.files import replacing
from rollflow.core.imports import import_extra, import_object
from rollflow.core.notices import warn_once
from rollflow.envs.creation import is_atari

_USUAL_RATE = 30
_LEAST_GIF_MS = 20  # Browsers show a shorter frame for 100.
_COLOURS = 3
_MODE = "rgb_array"
_PATH = r"[\w.]+:[\w.]+"

Write = Callable[[np.ndarray], None]


@contextlib.contextmanager
def recording(path: Path | None) -> Iterator[Callable[[Any, Any], None] | None]:
    """Records a video to `path`, if there is one. Gives `show(env, episode)` to add a frame."""
    if path is None:
        yield None
        return
    with replacing(path, (".gif", ".mp4")) as draft, contextlib.ExitStack() as stack:
        if draft.suffix == ".gif":
            import_extra("PIL", "video", "A .gif")
        elif shutil.which("ffmpeg") is None:
            raise ConfigError("An .mp4 needs the program ffmpeg. Install that, or record a .gif.")
        opened: list[tuple[Write, tuple[int, ...]]] = []

        def show(env: Any, episode: Any) -> None:
            frame = _frame(env, episode)
            if not opened:
                rate = getattr(env, "metadata", {}).get("render_fps") or _USUAL_RATE
                writer = _gif if draft.suffix == ".gif" else _mp4
                opened.append((stack.enter_context(writer(draft, frame.shape, rate)), frame.shape))
            [(write, shape)] = opened
            if frame.shape != shape:
                raise ConfigError(f"The environment's frames went from {shape} to {frame.shape}.")
            write(frame)

        yield show


def settings_for_drawing(env: Any) -> dict[str, Any]:
    """Returns what to add to `env_config`, for an environment that must be told to render."""
    if isinstance(env, str) and not is_atari(env):
        if env in gymnasium.registry:
            env = gymnasium.registry[env].entry_point
            env = load_env_creator(env) if isinstance(env, str) else env
        elif re.fullmatch(_PATH, env):
            env = import_object(env)
    takes_it = inspect.isclass(env) and "render_mode" in inspect.signature(env).parameters
    return {"render_mode": _MODE} if takes_it else {}


def _frame(env: Any, episode: Any) -> np.ndarray:
    """Returns the environment's frame, or else its observation, as [height, width, 3] bytes."""
    drawn = _rendered(env)
    drawn = drawn[0] if isinstance(drawn, list | tuple) and drawn else drawn
    if _is_image(drawn):
        has_colours = drawn.ndim == 3 and drawn.shape[-1] >= _COLOURS
        return drawn[..., :_COLOURS] if has_colours else _newest_frame(drawn)
    if _is_image(obs := episode.last_obs):
        warn_once("The environment draws no frames, so the video shows its observations.")
        return _newest_frame(obs)
    raise ConfigError(
        f"{env} cannot be recorded: with render_mode {_MODE!r}, its render() must give an image "
        f"of bytes, not {describe(drawn)}."
    )


def _rendered(env: Any) -> Any:
    if not hasattr(env, "render"):
        return None
    layer = env
    while layer is not None:  # Wrappers of PettingZoo's keep a copy.
        with contextlib.suppress(AttributeError):
            layer.render_mode = _MODE
        layer = vars(layer).get("env", vars(layer).get("aec_env"))
    is_old_gyms = "mode" in inspect.signature(env.render).parameters
    try:
        return env.render(mode=_MODE) if is_old_gyms else env.render()
    except gymnasium.error.DependencyNotInstalled as error:
        raise ConfigError(f"{error} Rollflow's 'video' extra has it.") from error
    except NotImplementedError:
        return None


def _is_image(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3, 4)


def _newest_frame(value: np.ndarray) -> np.ndarray:
    if value.ndim == 4:
        value = value[-1]
    if value.ndim == 3 and value.shape[-1] != _COLOURS:
        if value.shape[0] == _COLOURS:
            return value.transpose(1, 2, 0)
        value = value[-1] if value.shape[0] < value.shape[-1] else value[..., -1]
    return value if value.ndim == 3 else np.stack([value] * _COLOURS, -1)


@contextlib.contextmanager
def _gif(path: Path, shape: tuple[int, ...], rate: float) -> Iterator[Write]:
    """Gives a function that appends a frame. Pillow's `save` would hold them all in memory."""
    from PIL import GifImagePlugin, Image

    frame_ms = max(round(1000 / rate, -1), _LEAST_GIF_MS)
    with path.open("wb") as file:

        def write(frame: np.ndarray) -> None:
            image = Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE)
            if not file.tell():
                file.writelines(GifImagePlugin.getheader(image, info={"loop": 0})[0])
            file.writelines(
                GifImagePlugin.getdata(image, duration=frame_ms, include_color_table=True)
            )

        yield write
        file.write(b";")


@contextlib.contextmanager
def _mp4(path: Path, shape: tuple[int, ...], rate: float) -> Iterator[Write]:
    source = f"-f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {float(rate)} -i pipe:0"
    # Players want this pixel format, and it wants even sides.
    target = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p"
    command = ["ffmpeg", "-y", "-v", "error", *source.split(), *target.split(), f"file:{path}"]
    with tempfile.TemporaryFile() as said:
        ffmpeg: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=said)
        try:
            with contextlib.suppress(BrokenPipeError), ffmpeg.stdin:
                yield lambda frame: ffmpeg.stdin.write(frame.tobytes())
        finally:
            ffmpeg.wait()
        if ffmpeg.returncode:
            said.seek(0)
            raise ConfigError(f"ffmpeg failed: {said.read().decode(errors='replace').strip()}")
