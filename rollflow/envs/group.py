"""The base class for a worker's environments."""

from collections.abc import Sequence
from typing import Any

from rollflow.envs.snapshots import Snapshots


class EnvGroup:
    """Environments that are saved and closed together. `members` are those that callbacks see."""

    loses_rows = False
    """Whether a step may give no row, as when it is spent on a reset."""
    policy_obs: list[str] | None = None
    """What `model.policy_obs` should be, if some observations are for a critic alone."""
    copies_infos = False
    """Set this before infos are kept, since an environment may reuse what is in them."""
    is_seeded_when_made = False
    """Whether a reset ignores its seed."""
    stepping: int | None = None
    """The member that was called last, if they are called one after another."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self._made = list(envs)
        self.members = list(envs)
        self.num_envs = len(envs)
        self.snapshots = Snapshots(envs)

    def get_state(self) -> dict[str, Any]:
        return {"snapshot": self.snapshots.take()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores the environments. Raises `CannotResume` if their episodes cannot go on."""
        self.snapshots.restore(state["snapshot"])

    def close(self) -> None:
        for env in self._made:
            if hasattr(env, "close"):
                env.close()
