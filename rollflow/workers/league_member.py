"""The part of a worker that follows the changes of the league."""

from collections.abc import Mapping
from typing import Any

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError
from rollflow.policies import Policy
from rollflow.sampling.multi_agent_collector import MultiAgentCollector
from rollflow.workers.policy_holder import PolicyHolder
from rollflow.workers.policy_map import PolicyMap
from rollflow.workers.policy_setup import can_learn
from rollflow.workers.policy_specs import PolicyMapping, PolicySpec, check_is_known


class LeagueMember(PolicyHolder):
    """Holds the mapping and the policies to train: the league's, or else the config's."""

    policy_map: PolicyMap
    policy_mapping: PolicyMapping
    _configured: dict[str, Any]
    _settings: dict[str, Any]

    def _make_policy(self, name: str, spec: PolicySpec, config: dict[str, Any]) -> Policy:
        raise NotImplementedError

    def _collector_of_agents(self) -> MultiAgentCollector | None:
        raise NotImplementedError

    @property
    def policy_mapping_fn(self) -> Any:
        """Maps an agent to its policy. A new one applies to agents that join from then on."""
        return self.policy_mapping.function

    @policy_mapping_fn.setter
    def policy_mapping_fn(self, function: Any) -> None:
        self.policy_mapping = PolicyMapping(function, [*self.policy_map, *self.league.snapshots])

    def _own_settings(self) -> dict[str, Any]:
        trained = tuple(self.policies_to_train)
        return {"policy_mapping_fn": self.policy_mapping_fn, "policies_to_train": trained}

    def assigned_settings(self) -> dict[str, Any]:
        """Returns the mapping and the policies to train, if they were assigned to since."""
        return {k: v for k, v in self._own_settings().items() if v != self._settings[k]}

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Policy:
        """Returns the policy with this id. Raises `ConfigError` if there is none."""
        if policy_id in self.policy_map:
            return self.policy_map[policy_id]
        if not self.policy_map.has(policy_id):
            check_is_known(policy_id, [*self.policy_map, *self.league.snapshots])
        return self.policy_map.view(policy_id)

    def change_league(self, changes: Mapping[str, Any], afresh: bool = False) -> None:
        """Replaces these fields of `league`, or raises and changes nothing.

        `afresh` says that an id which it knows may now stand for another policy.
        """
        league, configured = self.league._replace(**changes), self.policy_map.configured
        ids = [*(name for name in configured if name not in league.removed), *league.added]
        function, trained = league.policy_mapping_fn, league.policies_to_train
        function = self._configured["policy_mapping_fn"] if function is None else function
        mapping = PolicyMapping(function, [*ids, *league.snapshots], next(iter(configured)))
        if trained is None:
            trained = tuple(
                n for n in self._configured["policies_to_train"] if n not in league.removed
            )
        for name in trained:
            if name in league.snapshots:
                raise ConfigError(f"The policy {name!r} is frozen, so it cannot be trained.")
            check_is_known(name, ids)
            policy_class = {**configured, **league.added}[name].policy_class
            if name not in self._configured["policies_to_train"] and not can_learn(policy_class):
                raise ConfigError(
                    f"The policy {name!r} is a {policy_class.__name__}, which cannot learn."
                )
        if changes.keys() & {"added", "snapshots", "removed"}:
            self.policy_map.follow(self.league, league, afresh, self._make_policy)
            self._drop_idle_policies()
        self.league, self.policy_mapping, self.policies_to_train = league, mapping, list(trained)
        self._settings = self._own_settings()

    def _drop_idle_policies(self) -> None:
        collector = self._collector_of_agents()
        self.policy_map.keep_only(collector.policies_in_use() if collector else ())
        if collector:
            collector.follow_policies()
