"""The methods of a trainer that reach its policies, or change which it has."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError
from rollflow.core.notices import logger
from rollflow.policies import Policy
from rollflow.training.fine_tuning import fitting_start
from rollflow.workers import WorkerSet


class PolicyMethods:
    """A base of `Trainer`."""

    workers: WorkerSet
    fresh_weights: dict[str, list[str]]
    """For each policy that has taken a checkpoint's weights, the names of those that it has not."""
    _apply_assignments: Callable[[], None]

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Policy:
        """Returns the local worker's policy with this id."""
        return self.workers.local_worker().get_policy(policy_id)

    def compute_single_action(
        self,
        obs: Any,
        explore: bool | None = None,
        policy_id: str = DEFAULT_POLICY_ID,
        *,
        state: Any = None,
        prev_reward: float | None = None,
    ) -> Any:
        """Returns the action for one observation, in the form that the environment takes.

        `explore` defaults to the config's. A recurrent policy needs its `state`, and then this
        returns `(action, state, extras)`.
        """
        policy = self.get_policy(policy_id)
        if state is not None:
            rewarded = {} if prev_reward is None else {"prev_reward": prev_reward}
            return policy.compute_single_action(obs, state, explore, **rewarded)
        return policy.compute_single_action(obs, explore=explore)[0]

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        """Returns the weights of `policies`, or of all, by policy id."""
        return self.workers.local_worker().get_weights(policies)

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Sets weights, given by policy id, on every worker."""
        self.workers.local_worker().settle()
        self.workers.local_worker().set_weights(weights)
        self.workers.send_unmerged(list(weights))

    def load_weights(
        self, checkpoint: Any, policy_id: str = DEFAULT_POLICY_ID, source_id: str | None = None
    ) -> list[str]:
        """Gives a policy a saved one's weights and filter where their shapes fit.

        Returns the names of the others. `source_id` is by default the same id, or the only one.
        """
        weights, fresh = fitting_start(self.get_policy(policy_id), policy_id, checkpoint, source_id)
        self.set_weights({policy_id: weights})
        self.fresh_weights[policy_id] = fresh
        return fresh

    def _load_first_weights(self) -> None:
        """Does `load_weights` for each policy that has weights and an `init_checkpoint`."""
        self.fresh_weights = {}
        for name, policy in self.workers.local_worker().policy_map.items():
            if not (place := policy.config["init_checkpoint"]) and policy.config["init_policy_id"]:
                raise ConfigError("'init_policy_id' needs 'init_checkpoint'.")
            if place and policy.get_weights():
                fresh = self.load_weights(place, name, policy.config["init_policy_id"])
                left = f"These weights start fresh: {', '.join(fresh)}." if fresh else "All fit."
                logger.warning("%r starts from %s. %s", name, place, left)

    def _override_league(self, multiagent: Mapping[str, Any]) -> None:
        """Sets what a partial config names, even if the run's config had that value.

        One that lists the policies is a whole config, as Tune passes, and leaves the league alone.
        """
        if "policies" not in multiagent and self.workers.local_worker().league.is_changed:
            for key in ("policy_mapping_fn", "policies_to_train"):
                if multiagent.get(key) is not None:
                    getattr(self.workers, f"set_{key}")(multiagent[key])

    def add_policy(self, policy_id: str, policy_cls: Any = None, **options: Any) -> Policy:
        """Adds a policy to the run, as `WorkerSet.add_policy` does, and returns the local one."""
        self._apply_assignments()
        return self.workers.add_policy(policy_id, policy_cls, **options)

    def remove_policy(self, policy_id: str, **options: Any) -> None:
        """Removes a policy from the run, as `WorkerSet.remove_policy` does."""
        self._apply_assignments()
        self.workers.remove_policy(policy_id, **options)

    def set_policy_mapping_fn(self, policy_mapping_fn: Any) -> None:
        """Has every worker map agents by this function. Those in play keep their policy."""
        self._apply_assignments()
        self.workers.set_policy_mapping_fn(policy_mapping_fn)

    def set_policies_to_train(self, policies_to_train: Collection[str]) -> None:
        """Has the plan train these policies from now on."""
        self._apply_assignments()
        self.workers.set_policies_to_train(policies_to_train)
