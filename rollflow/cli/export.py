"""`rollflow export`."""

from pathlib import Path

from rollflow.cli.progress import say
from rollflow.core.errors import ConfigError
from rollflow.core.trust import Trust
from rollflow.policies import Policy
from rollflow.policies.exporting import export_onnx
from rollflow.training.checkpoints.files import CheckpointFiles, read_checkpoint
from rollflow.training.checkpoints.kept import best_checkpoint
from rollflow.training.checkpoints.policies import read_policy
from rollflow.training.exports import refuse_export_through


def export_checkpoint(
    folder: str, trust: Trust, out: Path | None, policy_id: str | None, best: bool
) -> None:
    """Writes one policy of a checkpoint as ONNX, and prints its inputs and outputs."""

    def read(files: CheckpointFiles) -> Policy:
        refuse_export_through(files.part("config").get("normalizers"))
        ids = list(files.manifest["policies"])
        if policy_id is None and len(ids) > 1:
            raise ConfigError(f"Choose one with --policy: {', '.join(map(repr, ids))}.")
        if out is None and len(ids) > 1:
            raise ConfigError("With several policies, name each one's file with --out.")
        if out is None and not Path(folder).exists():
            raise ConfigError("For a checkpoint at an address, name the file with --out.")
        return read_policy(files, policy_id or ids[0], None, {})

    policy = read_checkpoint(best_checkpoint(folder) if best else folder, trust, read)
    local = Path(folder)
    out = out or (local if local.is_dir() else local.parent) / "policy.onnx"
    signature = export_onnx(policy, out)
    say(f"Wrote {out}")
    for line in signature:
        say(f"  {line}")
