"""Exporting a trainer's policies, as Tune's `export_formats` asks."""

import tempfile
import urllib.parse
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rollflow.core.errors import ConfigError, check_choice
from rollflow.core.files import SHARED
from rollflow.policies.exporting import export_onnx
from rollflow.sampling.env_statistics import observation_normalizers
from rollflow.training.checkpoints.storage import folder_at
from rollflow.training.checkpoints.trainer_state import save_policies


def export_trainer(trainer: Any, formats: Collection[str], folder: str) -> dict[str, str]:
    """Writes a folder for `load_policy`, one of ONNX files, or both. Returns them by format."""
    for name in formats:
        check_choice("An export format", name, ("checkpoint", "onnx"))
    target = folder_at(folder)
    if "onnx" in formats:
        each = trainer.workers.foreach_worker(lambda worker: worker.env_statistics())
        refuse_export_through(observation_normalizers(each))
        (files := target.child("onnx")).create()
        for policy_id, policy in trainer.workers.local_worker().policy_map.items():
            with policy.lock, tempfile.TemporaryDirectory() as draft:
                export_onnx(policy, path := Path(draft, "policy.onnx"))
                files.write(
                    f"{urllib.parse.quote(policy_id, safe='')}.onnx", path.read_bytes(), SHARED
                )
    if "checkpoint" in formats:
        save_policies(trainer, target.child("checkpoint"))
    return {name: target.child(name).address for name in formats}


def refuse_export_through(wrappers: Collection[str]) -> None:
    """Raises if any wrappers normalize observations, since an export would lack them."""
    if wrappers:
        raise ConfigError(
            f"The policy's observations went through {' and '.join(wrappers)}, whose running "
            "statistics are in the environment, so an exported file could not act as it does. "
            "Train with 'observation_filter': 'MeanStdFilter' instead, which is exported with it."
        )
