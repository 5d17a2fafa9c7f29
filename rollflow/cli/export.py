"""`rollflow export`."""

from pathlib import Path

from rollflow.cli.progress import notices_shown, say
from rollflow.core.errors import ConfigError
from rollflow.policies.exporting import export_onnx
from rollflow.training.checkpoints.files import CheckpointFiles
from rollflow.training.checkpoints.policies import load_policy
from rollflow.training.checkpoints.wrappers import observation_normalizers
from rollflow.training.exports import refuse_export_through


def export_checkpoint(folder: Path, out: Path | None, policy_id: str | None) -> None:
    files = CheckpointFiles(folder)
    refuse_export_through(observation_normalizers(files))
    saved = list(files.manifest["policies"])
    if policy_id is None and len(saved) > 1:
        raise ConfigError(f"Choose one with --policy: {', '.join(map(repr, saved))}.")
    if out is None:
        out = (folder if folder.is_dir() else folder.parent) / "policy.onnx"
        if len(saved) > 1:
            raise ConfigError("With several policies, name each one's file with --out.")
    with notices_shown():
        signature = export_onnx(load_policy(folder, policy_id or saved[0]), out)
    say(f"Wrote {out}")
    for line in signature:
        say(f"  {line}")
