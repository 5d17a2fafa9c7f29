"""Finding what a user has changed on the local policies, so that the workers can follow."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollflow.workers.running_statistics import is_trained
from rollflow.workers.weights import PackedWeights


class PolicySettings(NamedTuple):
    """What a worker that learns needs of a policy, besides its weights."""

    hyper: dict[str, float]
    trainable: dict[str, bool]
    config: dict[str, Any]

    @classmethod
    def of(cls, policy: Any) -> "PolicySettings":
        """Reads them from a policy. It leaves out scheduled scalars, which each worker computes."""
        numbers = policy.hyper.numbers().items()
        hyper = {name: x for name, x in numbers if not policy.config.get(f"{name}_schedule")}
        trainable = {} if policy.buffers is None else policy.buffers.get_trainable()
        return cls(hyper, trainable, plain_settings(policy))


def plain_settings(policy: Any) -> dict[str, Any]:
    """Returns the entries of a policy's config that are numbers, strings or None."""
    return {k: v for k, v in policy.config.items() if isinstance(v, int | float | str | None)}


def apply_settings(worker: Any, settings: Mapping[str, PolicySettings]) -> None:
    """Gives a worker's policies these settings, by policy id."""
    for policy_id, (hyper, trainable, config) in settings.items():
        policy = worker.get_policy(policy_id)
        for name, value in hyper.items():
            policy.hyper[name] = value
        policy.config.update(config)
        if trainable:
            policy.buffers.set_trainable(trainable)


class EditTracker:
    """Compares the local policies with what the remote workers were last sent.

    The plan decides when to send what it has learned. This finds every other change.
    """

    def __init__(self, local: Any) -> None:
        self._local = local
        self.sent: dict[str, PackedWeights] = {}
        self._settings: dict[str, PolicySettings] = {}
        # Each worker made its own configs, so only what is assigned from now on is sent.
        policies = getattr(local, "policy_map", {})
        self._configs = {name: plain_settings(policy) for name, policy in policies.items()}

    def follow_league(self) -> None:
        """Forgets the policies that have been removed, and starts to follow the added ones."""
        policies = self._local.policy_map
        self.sent = {name: sent for name, sent in self.sent.items() if name in policies}
        self._settings = {name: own for name, own in self._settings.items() if name in policies}
        self._configs = {n: self._configs.get(n) or plain_settings(p) for n, p in policies.items()}

    def accept_learned(self) -> None:
        """Counts as sent the weights that only the plan's updates have changed."""
        learned = []
        for name, sent in self.sent.items():
            policy = self._local.policy_map[name]
            if name in self._local.league.added and not self._local.is_policy_to_train(name):
                continue  # It may have been given the state of one that has learned.
            if policy.learned_version is None:  # Its plan may set what the workers have learned.
                if is_trained(self._local, name):
                    learned.append(name)
            elif sent.version != policy.weights_version == policy.learned_version:
                learned.append(name)
        self.sent |= self._local.packed_weights(learned)

    def accept_all(self) -> None:
        """Counts all the current weights as sent. The settings will be sent again."""
        self.sent, self._settings = self._local.packed_weights(), {}

    def replaced(self) -> list[str]:
        """Returns the untrained policies that have been given new weights, by version alone."""
        return [
            name
            for name, sent in self.sent.items()
            if self._local.policy_map[name].weights_version != sent.version
            and not is_trained(self._local, name)
        ]

    def changed(self) -> list[str]:
        """Returns the policies whose weights, buffers or attributes differ in any way."""
        return [
            name
            for name, now in self._local.packed_weights().items()
            if (sent := self.sent.get(name)) is not None
            and not (now.layout == sent.layout and np.array_equal(now.buffer, sent.buffer))
        ]

    def take_changed_settings(self) -> dict[str, PolicySettings]:
        """Returns the settings of each policy whose settings have changed since the last call."""
        changed = {}
        for name, policy in self._local.policy_map.items():
            now, before = PolicySettings.of(policy), self._configs.get(name, {})
            if now != self._settings.get(name):
                assigned = {k: v for k, v in now.config.items() if before.get(k, v) != v}
                changed[name] = now._replace(config=assigned)
                self._settings[name], self._configs[name] = now, now.config
        return changed
