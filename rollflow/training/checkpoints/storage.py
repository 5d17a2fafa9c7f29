"""The folder that holds a checkpoint: on this machine, or wherever `pyarrow.fs` reaches."""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from rollflow.core.errors import CheckpointError, describe
from rollflow.core.files import PRIVATE, is_address, write_file

LOCK = "checkpoint.lock"


class LocalFolder:
    """A folder on this machine. `address` is its path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.address = self.place = str(self.path)

    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def ages(self) -> dict[str, float]:
        """Returns the seconds since each entry was written, by its name."""
        ages = {}
        for entry in os.scandir(self.path):
            with contextlib.suppress(FileNotFoundError):
                ages[entry.name] = time.time() - entry.stat().st_mtime
        return ages

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write(self, name: str, data: bytes, mode: int = PRIVATE) -> None:
        """Writes a file, which appears whole or not at all."""
        write_file(self.path / name, data, mode)

    def sync(self) -> None:
        """Makes the files' names survive a loss of power, where the file system can."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self, to_write: bool) -> Iterator[bool]:
        """Admits one writer or any readers at a time. Gives false if there are no locks here."""
        with contextlib.ExitStack() as stack:
            try:
                import fcntl

                flags = os.O_RDWR | os.O_CREAT if to_write else os.O_RDONLY
                stack.callback(os.close, descriptor := os.open(self.path / LOCK, flags, PRIVATE))
                fcntl.flock(descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
                # Closing is not enough, if a process has been forked meanwhile.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                is_locked = True
            except (ImportError, OSError):
                is_locked = False
            yield is_locked


class RemoteFolder:
    """A folder in a `pyarrow.fs` file system, with the methods of a `LocalFolder`."""

    def __init__(self, filesystem: Any, path: str, address: str) -> None:
        self._filesystem, self._path, self.address = filesystem, path.rstrip("/"), address
        self.place = self
        """What stands for it in `load_checkpoint`. For a local folder that is its path."""

    def child(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self._filesystem, f"{self._path}/{name}", f"{self.address}/{name}")

    def create(self) -> None:
        self._filesystem.create_dir(self._path)

    def has(self, name: str) -> bool:
        return self._filesystem.get_file_info(f"{self._path}/{name}").type.name != "NotFound"

    def ages(self) -> dict[str, float]:
        from pyarrow.fs import FileSelector

        entries = self._filesystem.get_file_info(FileSelector(self._path))
        return {e.base_name: time.time() - e.mtime_ns / 1e9 if e.mtime_ns else 0 for e in entries}

    def read(self, name: str) -> bytes:
        with self._filesystem.open_input_stream(f"{self._path}/{name}") as file:
            return file.read()

    def write(self, name: str, data: bytes, mode: int = PRIVATE) -> None:
        """Writes a file. One that is there is replaced in one step."""
        draft = f"{name}.{secrets.token_hex(8)}.partial" if self.has(name) else name
        with self._filesystem.open_output_stream(f"{self._path}/{draft}") as file:
            file.write(data)
        if draft != name:
            self._filesystem.move(f"{self._path}/{draft}", f"{self._path}/{name}")

    def sync(self) -> None:
        """Does nothing, since what such storage has taken is safe already."""

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.delete_file(f"{self._path}/{name}")

    def locked(self, to_write: bool) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(False)


Folder = LocalFolder | RemoteFolder


def folder_at(place: Any) -> Folder:
    """Returns the folder at a path, an address like `s3://bucket/run`, or a Tune checkpoint."""
    if isinstance(place, Folder):
        return place
    if isinstance(place, str | PurePath):
        if not is_address(place):
            return LocalFolder(place)
        # `Path` turns the two slashes into one.
        address = re.sub(r"^(?!file)([^:]+):/(?!/)", r"\1://", str(place))
        filesystem, path = _filesystem_at(address)
    elif hasattr(place := getattr(place, "checkpoint", place), "filesystem"):
        filesystem, path, address = place.filesystem, place.path, place.path
    else:
        raise CheckpointError(f"Wanted a checkpoint or its folder, not {describe(place)}.")
    is_local = filesystem.type_name == "local"
    return LocalFolder(path) if is_local else RemoteFolder(filesystem, path, address)


def _filesystem_at(address: str) -> tuple[Any, str]:
    from pyarrow.fs import FileSystem

    try:
        return FileSystem.from_uri(address)
    except (ValueError, OSError, NotImplementedError, ImportError) as error:
        raise CheckpointError(f"Cannot reach {address}: {error}") from error
