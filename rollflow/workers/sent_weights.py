"""What the remote workers were last told, and so what has since been changed by hand."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollflow.workers.weights import PackedWeights


class Settings(NamedTuple):
    """What a worker that learns needs of a policy, besides its weights."""

    hyper: dict[str, float]
    trainable: dict[str, bool]
    config: dict[str, Any]

    @classmethod
    def of(cls, policy: Any) -> "Settings":
        """A scheduled scalar is left out, since each worker follows the schedule itself."""
        numbers = policy.hyper.numbers().items()
        hyper = {name: x for name, x in numbers if not policy.config.get(f"{name}_schedule")}
        trainable = {} if policy.buffers is None else policy.buffers.get_trainable()
        return cls(hyper, trainable, plain_settings(policy))


def plain_settings(policy: Any) -> dict[str, Any]:
    return {k: v for k, v in policy.config.items() if isinstance(v, int | float | str | None)}


def apply_settings(worker: Any, settings: Mapping[str, Settings]) -> None:
    for policy_id, (hyper, trainable, config) in settings.items():
        policy = worker.get_policy(policy_id)
        for name, value in hyper.items():
            policy.hyper[name] = value
        policy.config.update(config)
        if trainable:
            policy.buffers.set_trainable(trainable)


def is_trained(local: Any, policy_id: str) -> bool:
    """Whether the plan moves this policy.

    Where no policy has learned in this process, the workers may, and `policies_to_train` says.
    """
    if local.policy_map[policy_id].learned_version is not None:
        return True
    policies = local.policy_map.values()
    none_has_learned = all(policy.learned_version is None for policy in policies)
    return none_has_learned and local.is_policy_to_train(policy_id)


class SentWeights:
    """When to send what a plan has learned is up to the plan. Any other change is found here."""

    def __init__(self, local: Any) -> None:
        self._local = local
        self._weights: dict[str, PackedWeights] = {}
        self._settings: dict[str, Settings] = {}
        self.note_configs()

    def note_configs(self) -> None:
        """Each worker made its own, so only what is assigned from now on is sent."""
        policies = getattr(self._local, "policy_map", {})
        self._configs = {name: plain_settings(policy) for name, policy in policies.items()}

    def note(self, weights: Mapping[str, PackedWeights]) -> None:
        self._weights |= weights

    def note_learned(self) -> None:
        """Takes it that whatever only the plan's updates have changed need not be sent."""
        learned = []
        for name, sent in self._weights.items():
            policy = self._local.policy_map[name]
            if policy.learned_version is None:  # Its plan may set what the workers have learned.
                is_the_plans = is_trained(self._local, name)
            else:
                is_the_plans = sent.version != policy.weights_version == policy.learned_version
            if is_the_plans:
                learned.append(name)
        self.note(self._local.packed_weights(learned))

    def forget_changes(self) -> None:
        """After the workers have been given states of their own."""
        self._weights = self._local.packed_weights()
        self._settings = {}

    def replaced(self) -> list[str]:
        """The policies that are not trained, and have been given other weights. This is cheap."""
        return [
            name
            for name, policy in self._local.policy_map.items()
            if name in self._weights
            and policy.weights_version != self._weights[name].version
            and not is_trained(self._local, name)
        ]

    def changed(self) -> list[str]:
        """The policies whose weights, buffers or attributes differ in any way."""
        return [
            name
            for name, now in self._local.packed_weights().items()
            if (sent := self._weights.get(name)) is not None
            and not (now.layout == sent.layout and np.array_equal(now.buffer, sent.buffer))
        ]

    def take_changed_settings(self) -> dict[str, Settings]:
        now = {name: Settings.of(policy) for name, policy in self._local.policy_map.items()}
        changed = {name: own for name, own in now.items() if own != self._settings.get(name)}
        self._settings = now
        for name, own in changed.items():
            before, self._configs[name] = self._configs.get(name, {}), own.config
            assigned = {k: v for k, v in own.config.items() if before.get(k, v) != v}
            changed[name] = own._replace(config=assigned)
        return changed
