"""`rollflow export`."""

from pathlib import Path

from rollflow.cli.progress import notices_shown, say
from rollflow.core.errors import ConfigError
from rollflow.core.trust import Trust
from rollflow.policies import Policy
from rollflow.policies.exporting import export_onnx
from rollflow.training.checkpoints.files import CheckpointFiles, read_checkpoint
from rollflow.training.checkpoints.policies import SavedPolicies
from rollflow.training.checkpoints.settings import SavedSettings
from rollflow.training.exports import refuse_export_through


def export_checkpoint(folder: str, trust: Trust, out: Path | None, policy_id: str | None) -> None:
    def read(files: CheckpointFiles) -> Policy:
        refuse_export_through(SavedSettings(files).normalizers)
        saved = SavedPolicies(files)
        if policy_id is None and len(saved.entries) > 1:
            raise ConfigError(f"Choose one with --policy: {', '.join(map(repr, saved.entries))}.")
        if out is None and len(saved.entries) > 1:
            raise ConfigError("With several policies, name each one's file with --out.")
        if out is None and not Path(folder).exists():
            raise ConfigError("For a checkpoint at an address, name the file with --out.")
        return saved.load(policy_id or next(iter(saved.entries)), None, {})

    with notices_shown():
        policy, local = read_checkpoint(folder, trust, read), Path(folder)
        out = out or (local if local.is_dir() else local.parent) / "policy.onnx"
        signature = export_onnx(policy, out)
    say(f"Wrote {out}")
    for line in signature:
        say(f"  {line}")
