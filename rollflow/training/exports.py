"""Exporting a trainer's policies, as Tune's `export_formats` asks."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from rollflow.core.errors import ConfigError, check_choice
from rollflow.policies.exporting import export_onnx
from rollflow.workers.env_statistics import is_of_rewards


def export_trainer(trainer: Any, formats: Collection[str], folder: Path) -> dict[str, str]:
    """Where each format went: a checkpoint's folder, or a folder with `<policy id>.onnx` files."""
    for name in formats:
        check_choice("An export format", name, ("checkpoint", "onnx"))
    if "onnx" in formats:
        each = trainer.workers.foreach_worker(lambda worker: worker.env_statistics() or {})
        kept = {name for statistics in each for name in statistics if not is_of_rewards(name)}
        refuse_export_through(sorted({name.partition(".")[0] for name in kept}))
        (folder / "onnx").mkdir(parents=True, exist_ok=True)
        for policy_id, policy in trainer.workers.local_worker().policy_map.items():
            with policy.lock:
                export_onnx(policy, folder / "onnx" / f"{policy_id}.onnx")
    if "checkpoint" in formats:
        trainer.save_checkpoint(str(folder / "checkpoint"))
    return {name: str(folder / name) for name in formats}


def refuse_export_through(wrappers: Collection[str]) -> None:
    if wrappers:
        raise ConfigError(
            f"The policy's observations went through {' and '.join(wrappers)}, whose running "
            "statistics are in the environment, so an exported file could not act as it does. "
            "Train with 'observation_filter': 'MeanStdFilter' instead, which is exported with it."
        )
