"""What a worker keeps while it is rebuilt for a new config."""

import dataclasses
from typing import Any

from rollflow.envs.snapshots import Snapshots
from rollflow.policies import Policy
from rollflow.sampling.callbacks import Hooks


class RetainedEnvs:
    """Environments that pass from one sampler to the next, with their snapshots switched off.

    A snapshot could not carry them over: some cannot give one, and others share objects with
    their user.
    """

    def __init__(self, envs: Any, made: list[Any], num_envs: int) -> None:
        self.envs, self.made, self.num_envs = envs, made, num_envs
        self._snapshots = {n: v for n, v in vars(envs).items() if isinstance(v, Snapshots)}
        vars(envs).update(dict.fromkeys(self._snapshots, _NoSnapshots()))

    def release(self) -> None:
        """Switches the snapshots on again."""
        vars(self.envs).update(self._snapshots)


class _NoSnapshots:
    def take(self) -> dict[str, Any]:
        return {"classes": None}  # Any other environments refuse this, and start new episodes.

    def restore(self, snapshot: Any) -> None:
        pass


@dataclasses.dataclass
class Retained:
    """The objects that `RolloutWorker.rebuild` reuses."""

    policies: dict[str, Policy] = dataclasses.field(default_factory=dict)
    hooks: Hooks | None = None
    envs: RetainedEnvs | None = None

    def policy_for(self, name: str, spec: Any, config: dict[str, Any]) -> Policy:
        """Returns a new policy, built in the old one's object so that references stay valid."""
        arguments = spec.observation_space, spec.action_space, config
        policy = self.policies.get(name)
        if policy is None or type(policy) is not spec.policy_class:
            return spec.policy_class(*arguments)
        vars(policy).clear()
        spec.policy_class.__init__(policy, *arguments)
        return policy
