"""Runs the C compiler beside this process, and keeps its libraries on disk for later runs."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from pathlib import Path

# No -ffast-math: a NaN must reach the check of the gradient's norm.
_FLAGS = "-O2 -fopenmp-simd -fno-math-errno -fno-trapping-math -fno-strict-aliasing -fPIC -shared"
_MOST_LIBRARIES_KEPT = 500


class NoCompiler(RuntimeError):
    """This machine has no C compiler."""


@functools.cache
def start_building(source: str) -> "Future[ctypes.CDLL]":
    """Starts to compile `source`, which may use `runtime.c`, unless that has been done before."""
    thread = ThreadPoolExecutor(1, "rollflow-compiler")
    library = thread.submit(_build, source)
    thread.shutdown(wait=False)
    return library


def _build(source: str) -> ctypes.CDLL:
    command, target = _compiler()
    source = resources.files(__package__).joinpath("runtime.c").read_text() + source
    name = hashlib.sha256(f"{command}{target}{source}".encode()).hexdigest()[:32]
    folder = _cache_folder()
    for library in folder.glob(f"{name}.*.so"):
        with contextlib.suppress(OSError):  # Another process may have removed it.
            if library.name == _file_name(name, library):  # Loading a damaged one can crash.
                return ctypes.CDLL(str(library))
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        draft = Path(drafts, f"{name}.so")
        _run([*command, "-x", "c", "-", "-o", str(draft), "-lm"], source)
        loaded = ctypes.CDLL(str(draft))
        draft.replace(folder / _file_name(name, draft))
    _drop_oldest(folder)
    return loaded


def _file_name(name: str, library: Path) -> str:
    return f"{name}.{zlib.crc32(library.read_bytes()):08x}.so"


@functools.cache
def _compiler() -> tuple[list[str], str]:
    """The command, and its predefined macros, which name its version and this CPU's features."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS.split()]
    for tuning in (["-march=native"], []):  # Some compilers for ARM do not take it.
        with contextlib.suppress(OSError, RuntimeError):
            macros = _run([*command, *tuning, "-dM", "-E", "-x", "c", "-"], "")
            # PyTorch on Linux has loaded GCC's OpenMP, and another one beside it can crash.
            shares_openmp = "__linux__" in macros and "__clang__" not in macros
            return [*command, *tuning, *["-fopenmp"] * shares_openmp], macros
    raise NoCompiler("no C compiler was found; install gcc or clang, or set CC")


def _run(command: list[str], source: str) -> str:
    # In a session of its own, so that Ctrl-C, after which a run still saves, does not reach it.
    done = subprocess.run(
        command, input=source, capture_output=True, text=True, start_new_session=True
    )
    if done.returncode:
        errors = (line for line in done.stderr.splitlines() if "error" in line)
        raise RuntimeError(next(errors, f"{command[0]} ended with status {done.returncode}"))
    return done.stdout


def _cache_folder() -> Path:
    """A folder that only this user can write to, since what is in it is run."""
    with contextlib.suppress(OSError, RuntimeError):
        caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(os.environ.get("ROLLFLOW_CACHE_DIR") or Path(caches, "rollflow"), "steps")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if (
            status.st_uid == os.getuid()
            and not status.st_mode & 0o022
            and os.access(folder, os.W_OK)
        ):
            return folder
    own = tempfile.mkdtemp(prefix="rollflow-")
    atexit.register(shutil.rmtree, own, ignore_errors=True)
    return Path(own)


def _drop_oldest(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        by_age = sorted(folder.glob("*.so"), key=lambda path: path.stat().st_mtime)
        for path in by_age[:-_MOST_LIBRARIES_KEPT]:
            path.unlink()
