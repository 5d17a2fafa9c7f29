"""Which devices a policy learns on, and how a minibatch is shared among them."""

import math
from typing import NamedTuple

import numpy as np

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config


class Placement(NamedTuple):
    """The devices to learn on: a tower per GPU, or one on the CPU. Fake GPUs are CPU towers."""

    gpus: int = 0
    fake: bool = False

    @classmethod
    def of(cls, num_gpus: float, fake: bool = False) -> "Placement":
        """Checks `num_gpus`. A fraction is a share that Ray reserves, and gives one tower."""
        is_number = isinstance(num_gpus, int | float | np.number) and not isinstance(num_gpus, bool)
        if not (is_number and (0 <= num_gpus <= 1 or (num_gpus > 1 and num_gpus % 1 == 0))):
            raise ConfigError(
                f"'num_gpus' must be a whole number, or a fraction below 1, not {num_gpus!r}."
            )
        return cls(math.ceil(num_gpus), bool(fake and num_gpus))

    @classmethod
    def for_policy(cls, config: Config) -> "Placement":
        """Reads `num_gpus`, or on a remote worker `num_gpus_per_worker`."""
        key = "num_gpus_per_worker" if config.get("worker_index") else "num_gpus"
        return cls.of(config[key], config["_fake_gpus"])

    @property
    def towers(self) -> int:
        return max(self.gpus, 1)

    @property
    def real_gpus(self) -> int:
        return 0 if self.fake else self.gpus

    def __str__(self) -> str:
        kind = "fake GPU" if self.fake else "GPU"
        return f"{self.gpus} {kind}{'s' if self.gpus > 1 else ''}" if self.gpus else "the CPU"

    def check_available(self, found: int, framework: str) -> None:
        """Raises `ConfigError` if the framework has found too few GPUs."""
        if self.real_gpus > found:
            raise ConfigError(
                f"Learning is set to use {self}, but {framework} finds {found or 'none'}. Lower "
                f"'num_gpus' (or 'num_gpus_per_worker') to {found}, or set '_fake_gpus' to run "
                "the towers on the CPU."
            )

    def check_minibatch(self, rows: int, key: str = "sgd_minibatch_size") -> None:
        """Raises `ConfigError` if a minibatch has fewer rows than there are towers."""
        if 0 < rows < self.towers:
            raise ConfigError(
                f"{key!r} is {rows}, which leaves some of the {self.towers} towers without a row. "
                f"Raise it to {self.towers} or more, or lower 'num_gpus'."
            )


# For a copy of a policy that only acts.
ON_THE_CPU = {"num_gpus": 0, "num_gpus_per_worker": 0}


def shard_sizes(rows: int, towers: int) -> list[int]:
    """Splits rows among towers as evenly as it can. Towers that get none are left out."""
    each, extra = divmod(rows, towers)
    return [each + (index < extra) for index in range(min(towers, rows))]
