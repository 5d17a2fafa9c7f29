"""A worker's policies by id, with snapshots that are in memory only while they play."""

import copy
import functools
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config
from rollflow.learning.placement import ON_THE_CPU
from rollflow.policies import Policy
from rollflow.policies.randomness import generators_kept
from rollflow.workers.league import League, PolicyCopy
from rollflow.workers.policy_setup import Specs, policy_configs
from rollflow.workers.policy_specs import PolicySpec

MakePolicy = Callable[[str, PolicySpec, dict[str, Any]], Policy]
_WAYS_TO_CHANGE = "set_weights", "set_state", "load_batch_into_buffer", "apply_gradients"


class PolicyMap(dict[str, Policy]):
    """Holds the policies that are not frozen. Indexing it also gives a snapshot, by loading that.

    `configured` are the specs that the worker was made with, and `shared` its config.
    """

    def __init__(self, configured: Specs, shared: Config, env: Any) -> None:
        self.configured, self._shared, self._env = configured, shared, env
        self.snapshots: Mapping[str, Any] = {}
        self.restart_count = 0
        self._playing: dict[str, Policy] = {}
        """The snapshots and removed policies that episodes are using."""
        self.fragments = 0
        self._last_viewed: dict[str, Policy] = {}

    def __missing__(self, name: str) -> Policy:
        if name not in self._playing:
            self._playing[name] = self._loaded(name, self.snapshots[name])
        return self._playing[name]

    def has(self, name: str) -> bool:
        """Returns whether indexing would give a policy."""
        return name in self or name in self.snapshots or name in self._playing

    def view(self, name: str) -> Policy:
        """Like indexing, but a snapshot that it loads is a copy, which leaves sampling as it is."""
        if name in self or name in self._playing:
            return self[name]
        if name not in self._last_viewed:
            self._last_viewed = {name: self._loaded(name, self.snapshots[name])}
        return self._last_viewed[name]

    def config_of(self, name: str, spec: PolicySpec, **changes: Any) -> dict[str, Any]:
        """Returns the whole config that a policy with this spec has on this worker."""
        return policy_configs({name: spec}, self._shared, self._env, is_alone=False)[name] | changes

    def _loaded(self, name: str, saved: Any) -> Policy:
        if not isinstance(saved, PolicyCopy):
            saved = sys.modules["ray"].get(saved)
        with generators_kept(self.values()):
            policy = saved.spec.policy_class(
                *saved.spec[1:3], self.config_of(name, saved.spec, **ON_THE_CPU)
            )
            policy.set_state(copy.deepcopy(saved.state))  # What Ray delivers is read-only.
            # Or it would draw the same numbers each time that it is loaded.
            policy.reseed(self._shared["worker_index"], self.restart_count, self.fragments)
        vars(policy).update(dict.fromkeys(_WAYS_TO_CHANGE, functools.partial(_refuse, name)))
        policy.is_saved = True
        return policy

    def follow(self, old: League, new: League, afresh: bool, make: MakePolicy) -> None:
        """Goes from one league to the next. With `afresh`, an id may mean another policy."""
        specs = {n: s for n, s in self.configured.items() if n not in new.removed} | dict(new.added)
        stale = {*old.added, *new.added} if afresh else ()
        with generators_kept(self.values()):
            policies = {
                name: self[name]
                if name in self and name not in stale
                else make(name, spec, self.config_of(name, spec))
                for name, spec in specs.items()
            }
        arriving = policies.keys() | (new.snapshots.keys() - self.snapshots.keys())
        playing = {} if afresh else self._playing | self
        self._playing = {name: one for name, one in playing.items() if name not in arriving}
        self.snapshots, self._last_viewed = new.snapshots, {}
        self.clear()
        self.update(policies)

    def keep_only(self, in_use: Collection[str]) -> None:
        """Drops the snapshots and removed policies that are not `in_use`."""
        self._playing = {name: one for name, one in self._playing.items() if name in in_use}

    def get_state(self) -> dict[str, Any]:
        """Returns what the policies that are playing need, and the league does not hold."""
        playing = {}
        for name, policy in self._playing.items():
            removed = None if name in self.snapshots else PolicyCopy.of(policy)
            generator = policy.rng.bit_generator.state
            playing[name] = generator, removed and (tuple(removed.spec), removed.state)
        return {"fragments": self.fragments, "playing": playing}

    def set_state(self, state: Mapping[str, Any], keeps_generators: bool) -> None:
        self.fragments, self._playing = state["fragments"], {}
        for name, (generator, removed) in state["playing"].items():
            saved = (
                PolicyCopy(PolicySpec(*removed[0]), removed[1]) if removed else self.snapshots[name]
            )
            self._playing[name] = policy = self._loaded(name, saved)
            if keeps_generators:
                policy.rng.bit_generator.state = generator


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise ConfigError(
        f"The policy {name!r} is frozen. For a copy that can change, call "
        f"add_policy(new_id, policy={name!r})."
    )
