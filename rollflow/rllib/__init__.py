"""RLlib 1.x's modules over Rollflow's trainers, and adapters for today's RLlib.

`paths.py` lists the modules, such as `rollflow.rllib.agents.ppo`.
"""

import functools
from typing import TYPE_CHECKING

from rollflow.rllib.paths import look_up

if TYPE_CHECKING:
    from rollflow.batches.sample_batch import from_rllib
    from rollflow.rllib.adapters.policy import RLlibPolicy, to_rllib
    from rollflow.rllib.adapters.worker import RLlibWorker, adapt_workers
    from rollflow.rllib.trainers import register_trainers

__getattr__ = functools.partial(look_up, "")
__all__ = [
    "RLlibPolicy",
    "RLlibWorker",
    "adapt_workers",
    "from_rllib",
    "register_trainers",
    "to_rllib",
]
