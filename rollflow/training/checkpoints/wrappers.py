"""What a checkpoint knows of its environments' wrappers, read without unpickling."""

import json
from typing import Any

from safetensors import numpy as safetensors

from rollflow.training.checkpoints.encoding import decode
from rollflow.training.checkpoints.files import CheckpointFiles
from rollflow.workers.env_statistics import Statistics, is_of_rewards


def saved_statistics(files: CheckpointFiles) -> list[Statistics | None]:
    """Each worker's `env_statistics`. They are empty in a checkpoint that predates them."""
    arrays = safetensors.load(files.read("state.safetensors"))
    return [decode(worker.get("env_statistics", {}), arrays, []) for worker in _workers(files)]


def observation_normalizers(files: CheckpointFiles) -> list[str]:
    """The wrappers whose running statistics the policy's observations went through."""
    names = set()
    for worker in _workers(files):
        if "env_statistics" in worker:
            kept = (name for name in worker["env_statistics"] or () if not is_of_rewards(name))
            names |= {name.partition(".")[0] for name in kept}
        elif isinstance(envs := (worker["sampler"] or {}).get("envs"), dict):
            names |= {"NormalizeObservation"} & set(envs["snapshot"]["classes"])
    return sorted(names)


def _workers(files: CheckpointFiles) -> list[dict[str, Any]]:
    return json.loads(files.read("state.json"))["workers"]
