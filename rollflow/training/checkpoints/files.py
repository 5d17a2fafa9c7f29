"""A checkpoint's folder: written atomically, and verified when it is read."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from rollflow.core.errors import CheckpointError, describe
from rollflow.training.checkpoints.migrations import upgraded_manifest

MANIFEST = "checkpoint.json"
FORMAT = "rollflow-checkpoint"
VERSION = 2
FOLDER_IN_A_RUN = "checkpoint"

_OUR_FILE = re.compile(r"(weights-\d+|state)\.[0-9a-f]{16}\.(safetensors|json)(\.partial)?")


def write_checkpoint(folder: Path, contents: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """Each file is named by its hash, so it never replaces part of the checkpoint before.

    Replacing the manifest is the one moment at which the new checkpoint takes over.
    """
    folder.mkdir(parents=True, exist_ok=True)
    entries = {}
    for role, data in files.items():
        digest, (stem, suffix) = _digest(data), role.split(".")
        entries[role] = {"name": f"{stem}.{digest[:16]}.{suffix}", "sha256": digest}
    manifest = {"format": FORMAT, "version": VERSION, **contents, "files": entries}
    manifest["sha256"] = _manifest_digest(manifest)
    before = set(os.listdir(folder))
    try:
        for role, data in files.items():
            write_atomically(folder / entries[role]["name"], data)
        _sync(folder)
        write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
    except OSError:
        _remove(folder, set(os.listdir(folder)) - before)
        raise
    _sync(folder)
    _remove(folder, set(os.listdir(folder)) - {entry["name"] for entry in entries.values()})


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(folder: Path, names: set[str]) -> None:
    for name in filter(_OUR_FILE.fullmatch, names):
        (folder / name).unlink(missing_ok=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _manifest_digest(manifest: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "sha256"}
    return _digest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def local_folder(checkpoint: Any) -> contextlib.AbstractContextManager[Any]:
    """The folder of a path, or of a Tune result or checkpoint, which is fetched if it is remote."""
    if isinstance(checkpoint, str | PurePath):
        return contextlib.nullcontext(checkpoint)
    checkpoint = getattr(checkpoint, "checkpoint", checkpoint)
    if not hasattr(checkpoint, "as_directory"):
        raise CheckpointError(f"Wanted a checkpoint or its folder, not {describe(checkpoint)}.")
    return checkpoint.as_directory()


class CheckpointFiles:
    """A checkpoint on disk whose manifest is sound. `folder` may also be a run that holds one."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if self.folder.name == MANIFEST:
            self.folder = self.folder.parent
        elif not (self.folder / MANIFEST).exists() and (self.folder / FOLDER_IN_A_RUN).is_dir():
            self.folder /= FOLDER_IN_A_RUN
        self.manifest = upgraded_manifest(self._read_manifest())

    def refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"Cannot use the checkpoint in {self.folder}: {reason}.")

    def _read_manifest(self) -> dict[str, Any]:
        if not self.folder.is_dir():
            raise self.refusal("there is no such folder")
        if not (self.folder / MANIFEST).exists():
            inside = sorted(path.parent.name for path in self.folder.glob(f"*/{MANIFEST}"))
            hint = f" (but its folder {inside[-1]} is)" if inside else ""
            raise self.refusal(f"it has no {MANIFEST}, so it is not a Rollflow checkpoint{hint}")
        try:
            manifest = json.loads(self._bytes(MANIFEST))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise self.refusal(f"{MANIFEST} is truncated or is not JSON") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise self.refusal("it is not a Rollflow checkpoint")
        if isinstance(version := manifest.get("version"), int) and version > VERSION:
            raise self.refusal(
                f"its format version, {version}, is newer than this Rollflow's, {VERSION}. "
                "Upgrade Rollflow"
            )
        if manifest.get("sha256") != _manifest_digest(manifest):
            raise self.refusal(f"{MANIFEST} has been altered")
        return manifest

    def read(self, role: str) -> bytes:
        entry = self.manifest["files"][role]
        if not _OUR_FILE.fullmatch(entry["name"]):
            raise self.refusal(f"{entry['name']!r} is not a name that Rollflow gives a file")
        data = self._bytes(entry["name"])
        if _digest(data) != entry["sha256"]:
            raise self.refusal(f"{entry['name']} is truncated or has been altered")
        return data

    def _bytes(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise self.refusal(f"{name} cannot be read ({error.strerror})") from None
