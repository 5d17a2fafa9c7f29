"""A checkpoint's files: written so that a folder always holds one whole checkpoint.

Each save gives its files names of their own, and then replaces the manifest, which lists them
with their hashes. That is the one moment at which the new checkpoint takes over.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

from rollflow.core.errors import CheckpointError
from rollflow.core.files import DRAFT, PRIVATE
from rollflow.core.trust import Trust, Unloadable, Untrusted
from rollflow.training.checkpoints import migrations
from rollflow.training.checkpoints.encoding import Decoder
from rollflow.training.checkpoints.storage import Folder, folder_at

T = TypeVar("T")

MANIFEST = "checkpoint.json"
FORMAT = "rollflow-checkpoint"
VERSION = 2
FOLDER_IN_A_RUN = "checkpoint"

_OUR_FILE = re.compile(r"(config|policy|state|weights)(-\d+)*\.[0-9a-f]{16}\.(safetensors|json)")
_OUR_DRAFT = re.compile(rf"({_OUR_FILE.pattern}|{MANIFEST})(\.[0-9a-f]{{16}})?\.partial|{DRAFT}")
# Without a lock, an unlisted file may be another save's until it is this old.
_LONGEST_SAVE_S = 24 * 3600
_MOST_READS = 50


class CheckpointWriter:
    """Writes one save's files, and lists them in `manifest`, to which its user adds the rest."""

    def __init__(self, folder: Folder, mode: int) -> None:
        self.manifest: dict[str, Any] = {"format": FORMAT, "version": VERSION, "files": {}}
        self._folder, self._mode, self._token = folder, mode, secrets.token_hex(8)

    def write(self, role: str, data: bytes) -> None:
        """Writes the file that `CheckpointFiles.read(role)` gives, such as `state.json`."""
        name = role.replace(".", f".{self._token}.")
        self.manifest["files"][role] = {"name": name, "sha256": _digest(data)}
        self._folder.write(name, data, self._mode)


@contextlib.contextmanager
def writing(
    place: Any, check: Callable[[Mapping[str, Any]], None] | None = None, mode: int = PRIVATE
) -> Iterator[CheckpointWriter]:
    """Gives a writer, whose files replace the checkpoint at `place` if the block ends well.

    `check` gets the manifest that is about to be replaced, and may raise to keep that.
    """
    folder = folder_at(place)
    folder.create()
    writer = CheckpointWriter(folder, mode)
    with folder.locked(to_write=True) as is_alone:
        before: Mapping[str, Any] = {}
        try:
            yield writer
            manifest = writer.manifest | {"sha256": _manifest_digest(writer.manifest)}
            folder.sync()
            if (before := manifest_in(folder)) and check is not None:
                check(before)
            folder.write(MANIFEST, json.dumps(manifest, indent=1).encode(), mode)
            folder.sync()
        finally:
            with contextlib.suppress(OSError):
                _tidy(folder, _names(before) | _names(writer.manifest), is_alone)


def _tidy(folder: Folder, finished: set[str], is_alone: bool) -> None:
    """Removes our files that the manifest does not list, and that no save is still writing."""
    ages = folder.ages()
    if not (listed := _names(manifest_in(folder))) and MANIFEST in ages:
        return  # It is damaged or newer, and its files may yet be wanted.
    for name in ages.keys() - listed:
        is_ours = _OUR_FILE.fullmatch(name) or _OUR_DRAFT.fullmatch(name)
        if is_ours and (is_alone or name in finished or ages[name] > _LONGEST_SAVE_S):
            folder.remove(name)


def manifest_in(folder: Folder) -> Mapping[str, Any]:
    """Returns the folder's manifest, or an empty one if it has none that is sound."""
    try:
        return CheckpointFiles(folder).manifest
    except CheckpointError:
        return {}


def _names(manifest: Mapping[str, Any]) -> set[str]:
    return {entry["name"] for entry in manifest.get("files", {}).values()}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _manifest_digest(manifest: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "sha256"}
    return _digest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


class UnusableCheckpointError(CheckpointError):
    """A `CheckpointError` whose message names the checkpoint already."""


class CheckpointFiles:
    """A checkpoint whose manifest is sound, and what may be loaded from it."""

    def __init__(self, folder: Folder, trust: Trust | None = None) -> None:
        self.folder, self.trust = folder, trust or Trust()
        self.manifest = self._read_manifest()

    def refusal(self, reason: str) -> CheckpointError:
        """Returns the error that refuses this checkpoint for a reason."""
        return UnusableCheckpointError(
            f"Cannot use the checkpoint in {self.folder.address}: {reason}."
        )

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self.folder.read(MANIFEST))
        except (FileNotFoundError, NotADirectoryError):
            raise self.refusal(self._why_no_manifest()) from None
        except OSError as error:
            raise self.refusal(f"{MANIFEST} cannot be read ({error.strerror or error})") from error
        except (ValueError, RecursionError):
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
        return migrations.manifest_from_format_1(manifest) if version == 1 else manifest

    def _why_no_manifest(self) -> str:
        try:
            inside = [n for n in sorted(self.folder.ages()) if self.folder.has(f"{n}/{MANIFEST}")]
        except OSError:
            return "there is no such folder"
        hint = f" (but its folder {inside[-1]} is)" if inside else ""
        return f"it has no {MANIFEST}, so it is not a Rollflow checkpoint{hint}"

    def read(self, role: str) -> bytes:
        """Returns the file with this role, such as `state.json`, once its hash is checked."""
        entry = self.manifest["files"][role]
        if not _OUR_FILE.fullmatch(name := entry["name"]):
            raise self.refusal(f"{name!r} is not a name that Rollflow gives a file")
        try:
            data = self.folder.read(name)
        except OSError as error:
            raise self.refusal(f"{name} cannot be read ({error.strerror or error})") from error
        if _digest(data) != entry["sha256"]:
            raise self.refusal(f"{name} is truncated or has been altered")
        return data

    def part(self, name: str, workers: Sequence[Any] = ()) -> Decoder:
        """Returns the decoder of `state`, `config` or a policy's part, in today's format."""
        if self.manifest["version"] != 1:
            return Decoder(name, self.read, self.trust, workers)
        migrated = {"state.json": json.dumps(self._migrated_parts[name]).encode()}
        return Decoder("state", lambda r: migrated.get(r) or self.read(r), self.trust, workers)

    @functools.cached_property
    def _migrated_parts(self) -> dict[str, Any]:
        return migrations.parts_from_format_1(self.manifest, json.loads(self.read("state.json")))


def read_checkpoint(place: Any, trust: Trust, read: Callable[[CheckpointFiles], T]) -> T:
    """Returns `read(files)` for one whole checkpoint. `place` may also be a run that holds one.

    Where there are no locks, a save may remove the files meanwhile. It then reads the new ones.
    """
    if isinstance(place, str | PurePath) and os.path.basename(place) == MANIFEST:
        place = os.path.dirname(place)
    folder = folder_at(place)
    with contextlib.suppress(OSError):
        if not folder.has(MANIFEST) and folder.has(f"{FOLDER_IN_A_RUN}/{MANIFEST}"):
            folder = folder.child(FOLDER_IN_A_RUN)
    for _ in range(_MOST_READS):
        with folder.locked(to_write=False):
            files = CheckpointFiles(folder, trust)
            try:
                return read(files)
            except UnusableCheckpointError:
                if manifest_in(folder) in (files.manifest, {}):
                    raise
            except (Untrusted, Unloadable) as error:
                raise files.refusal(str(error)) from None
    raise files.refusal("it is replaced faster than it can be read")
