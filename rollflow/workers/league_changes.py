"""The methods of a `WorkerSet` that change its policies, their roles, and the task."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rollflow.core.errors import ConfigError, describe
from rollflow.core.ray_runtime import is_actor
from rollflow.core.settings import Config, changed_keys, merged
from rollflow.dataflow.links import link_of
from rollflow.dataflow.messages import Message
from rollflow.policies import Policy
from rollflow.policies.randomness import generators_kept
from rollflow.workers.calls import tell
from rollflow.workers.league import League, PolicyCopy, for_actors
from rollflow.workers.opponents import check_opponents
from rollflow.workers.policy_edits import EditTracker
from rollflow.workers.policy_setup import fitted_to_state
from rollflow.workers.policy_specs import PolicySpec, as_ids, as_specs, check_is_known


class LeagueChanges:
    """Makes a change on the local worker, which holds it for checkpoints, and tells the others."""

    _local: Any
    _remotes: list[Any]
    _edits: EditTracker
    send_unmerged: Callable[[Collection[str]], None]

    def _start_league(self) -> None:
        self.complete_spec: Callable[[str, PolicySpec], PolicySpec] = self._with_a_class
        """Fills in an added policy's class and config. A trainer replaces it with its own."""
        self.given_configs: dict[str, Config | None] = {}
        """For each added policy, the `config` that was completed, or None for a copy."""
        self.named_by_operators: set[str] = set()
        """The policies that the plan cannot do without."""
        self.removal_listeners: list[Callable[[str], None]] = []
        """Each is called with the id of a policy that has been removed."""
        self._set_up_for: list[tuple[str, set[str], bool]] = []

    def _with_a_class(self, name: str, spec: PolicySpec) -> PolicySpec:
        usual = next(iter(self._local.policy_map.configured.values())).policy_class
        return spec._replace(policy_class=spec.policy_class or usual)

    def policy_ids(self) -> list[str]:
        """Returns the ids of all policies, with the snapshots last, from the oldest on."""
        return [*self._local.policy_map, *self._local.league.snapshots]

    def snapshot_ids(self) -> list[str]:
        """Returns the ids of the frozen policies, from the oldest on."""
        return list(self._local.league.snapshots)

    def add_policy(
        self,
        policy_id: str,
        policy_cls: type[Policy] | None = None,
        *,
        policy: Policy | str | None = None,
        observation_space: Any = None,
        action_space: Any = None,
        config: Config | None = None,
        policy_state: Mapping[str, Any] | None = None,
        frozen: bool = False,
        policy_mapping_fn: Any = None,
        policies_to_train: Collection[str] | None = None,
    ) -> Policy:
        """Adds a policy to every worker, and returns the local one.

        It is a new `policy_cls`, by default the trainer's, or a copy of `policy`, which is a
        policy or an id. `config` is laid over its settings, and `policy_state` is a `get_state()`.
        A `frozen` one is a snapshot: it never changes, and is in memory only while it plays.
        The last two arguments are set along with it. It is trained only if they list it.
        """
        local, league = self._local, self._local.league
        if not isinstance(policy_id, str) or policy_id in self.policy_ids():
            raise ConfigError(
                f"A new policy needs a string as its id that no other has, not {policy_id!r}."
            )
        if local.agent_ids is None:
            raise ConfigError("The environment has one agent, so a further policy would never act.")
        if (config or {}).get("init_checkpoint"):
            raise ConfigError(
                "'init_checkpoint' applies at the start of a run. Add the policy, and then call "
                "the trainer's load_weights, or pass policy=load_policy(...)."
            )
        local.settle_threads()
        given = PolicySpec(policy_cls, observation_space, action_space, config)
        given = as_specs({policy_id: given})[policy_id]
        if policy is None:
            spec, state = self.complete_spec(policy_id, given), policy_state
            spec = self._with_spaces(policy_id, spec)
        elif any(part is not None for part in (*given[:3], policy_state)):
            raise ConfigError(
                "A copy of `policy` has its class, spaces and state. Leave those out."
            )
        else:
            spec, state = self._copy_of(policy_id, policy, config or {}, frozen)
        settings = self._settings(policy_mapping_fn, policies_to_train)
        if frozen:
            source = policy if isinstance(policy, str) else None
            snapshot = PolicyCopy.of(self._trial(policy_id, spec, state), source)
            self._change(snapshots={**league.snapshots, policy_id: snapshot}, **settings)
            return local.get_policy(policy_id)
        if state is not None:
            self._trial(policy_id, spec, state)
        self._change(added={**league.added, policy_id: spec}, **settings)
        self.given_configs[policy_id] = merged(config or {}, {}) if policy is None else None
        if state is not None:
            local.get_policy(policy_id).set_state(_without_generators(state))
        self.send_unmerged([policy_id])
        return local.get_policy(policy_id)

    def _with_spaces(self, name: str, spec: PolicySpec) -> PolicySpec:
        """Fills in the spaces that a spec lacks, if the config's policies agree on them."""
        others = self._local.policy_map.configured.values()
        for key in ("observation_space", "action_space"):
            first, *rest = (getattr(fitted_to_state(one, None), key) for one in others)
            if getattr(spec, key) is None and any(space != first for space in rest):
                raise ConfigError(f"The policies' spaces differ, so give the new one its {key}.")
            spec = spec if getattr(spec, key) is not None else spec._replace(**{key: first})
        if not spec.policy_class.wants_state(self._local.policy_map.config_of(name, spec)):
            return spec
        return fitted_to_state(spec, self._local.state_space)

    def _copy_of(
        self, name: str, policy: Any, config: Config, frozen: bool
    ) -> tuple[PolicySpec, Any]:
        source = self._local.get_policy(policy) if isinstance(policy, str) else policy
        if not isinstance(source, Policy):
            raise ConfigError(f"`policy` must be a Policy or an id, not {describe(policy)}.")
        self.complete_spec(name, PolicySpec(type(source), config=config))  # It checks the keys.
        copied = PolicyCopy.of(source)
        own = merged(copied.spec.config or {}, config)
        for key, (given, had) in {
            "normalize_actions": (own, source.config),
            "fcnet_activation": (own["model"], source.config["model"]),
        }.items():
            if given.get(key) != had.get(key):
                raise ConfigError(f"With another {key!r}, a copy would compute something else.")
        if not frozen:  # What is not the source's own goes on following the trainer's config.
            own = merged(self._own_settings_of(policy, copied.spec), config)
        # A scalar that `config` names is not to be replaced by the source's.
        hyper = {key: value for key, value in copied.state["hyper"].items() if key not in config}
        return copied.spec._replace(config=own), copied.state | {"hyper": hyper}

    def _own_settings_of(self, policy: Any, spec: PolicySpec) -> Config:
        """Returns what a policy was given, or else how it differs from the run's config."""
        local = self._local
        name = next((n for n, one in local.policy_map.items() if policy in (n, one)), None)
        if listed := {**local.policy_map.configured, **local.league.added}.get(name):
            return listed.config or {}
        own, usual = spec.config or {}, local.policy_map.config_of("", spec._replace(config={}))
        return {key: own[key] for key in changed_keys(usual, own) if key in own}

    def _trial(self, name: str, spec: PolicySpec, state: Any) -> Policy:
        """Makes the policy apart from the workers, so that a fault in it changes nothing."""
        policies = self._local.policy_map
        with generators_kept(policies.values()):
            made = spec.policy_class(*spec[1:3], policies.config_of(name, spec))
            if state is not None:
                made.set_state(_without_generators(state))
        return made

    def remove_policy(
        self,
        policy_id: str,
        *,
        policy_mapping_fn: Any = None,
        policies_to_train: Collection[str] | None = None,
    ) -> None:
        """Removes a policy from every worker. It plays the episodes under way to their end.

        The other arguments are set along with that. The mapping must no longer name it.
        """
        local, league = self._local, self._local.league
        check_is_known(policy_id, self.policy_ids())
        if policy_id in self.named_by_operators:
            raise ConfigError(f"{policy_id!r} cannot be removed, since an operator was given it.")
        if list(local.policy_map) == [policy_id]:
            raise ConfigError(f"{policy_id!r} cannot be removed, as all others would be frozen.")
        if policies_to_train is None and policy_id in local.policies_to_train:
            policies_to_train = [name for name in local.policies_to_train if name != policy_id]
        changes = self._settings(policy_mapping_fn, policies_to_train)
        for field in ("added", "snapshots"):
            if policy_id in (members := getattr(league, field)):
                changes[field] = {name: one for name, one in members.items() if name != policy_id}
                break
        else:
            changes["removed"] = *league.removed, policy_id
        self._change(**changes)
        for listener in self.removal_listeners:
            listener(policy_id)

    def set_policy_mapping_fn(self, policy_mapping_fn: Any) -> None:
        """Has every worker map agents by this function. Those in play keep their policy."""
        if policy_mapping_fn is None:
            raise ConfigError("set_policy_mapping_fn needs a function, not None.")
        self._change(policy_mapping_fn=policy_mapping_fn)

    def set_policies_to_train(self, policies_to_train: Collection[str]) -> None:
        """Has the plan train these policies from now on."""
        self._change(policies_to_train=tuple(as_ids("policies_to_train", policies_to_train)))

    def _settings(self, mapping: Any, trained: Collection[str] | None) -> dict[str, Any]:
        settings = {} if mapping is None else {"policy_mapping_fn": mapping}
        if trained is not None:
            settings["policies_to_train"] = tuple(as_ids("policies_to_train", trained))
        return settings

    def limit_training(self, user: str, policy_ids: Collection[str], exactly: bool = False) -> None:
        """Declares that `user` is set up to train only these policies, or with `exactly` all."""
        self._set_up_for.append((user, set(policy_ids), exactly))

    def follow_assignments(self) -> None:
        """Makes a change of the league from what was assigned to the local worker's attributes."""
        if self._local.league.is_changed and self._local.assigned_settings():
            self._change()

    def _change(self, **changes: Any) -> None:
        changes = self._local.assigned_settings() | changes
        trained = changes.get("policies_to_train")
        known = [*self.policy_ids(), *changes.get("added", ()), *changes.get("snapshots", ())]
        check_opponents(changes.get("policy_mapping_fn"), known)
        for user, ids, exactly in self._set_up_for if trained is not None else ():
            if not (set(trained or ()) == ids if exactly else set(trained or ()) <= ids):
                raise ConfigError(
                    f"{user} was set up to train {sorted(ids)}, so the policies to train cannot "
                    f"become {sorted(trained or ())}. List them all in the config, and change "
                    "'multiagent.policies_to_train' with reset_config."
                )
        self._send_league(changes, afresh=False)

    def _send_league(self, changes: Mapping[str, Any], afresh: bool) -> None:
        actors = [worker for worker in self._remotes if is_actor(worker)]
        # First, so that nothing has changed if a mapping cannot be pickled.
        message: Any = actors and Message("change_league", for_actors(changes), afresh)
        if changes.keys() != {"policy_mapping_fn"}:
            self._local.settle_threads()
        others = [worker for worker in self._remotes if not is_actor(worker)]
        tell([self._local, *others], "change_league", changes, afresh)
        self._edits.follow_league()
        for actor in actors:
            if (link := link_of(actor)).is_up():
                link.post(actor, message)

    def set_league(self, league: League, given_configs: Mapping[str, Config | None]) -> None:
        """Replaces the whole league, as a restore does. Added policies need their state next."""
        added = dict(league.added)
        for name, spec in league.added.items():
            if (config := given_configs.get(name)) is not None:
                added[name] = self.complete_spec(name, spec._replace(config=config))
        if league.is_changed or self._local.league.is_changed:
            self._send_league(league._replace(added=added)._asdict(), afresh=True)
        self.given_configs = {name: given_configs.get(name) for name in added}

    @property
    def task(self) -> Any:
        """What `set_task` was last given, or None."""
        return self._local.task

    def set_task(self, task: Any) -> None:
        """Has `env.set_task(task)` called on every environment, before its next fragment.

        Environments that are made later get it too, and a checkpoint holds it.
        """
        if task is None:
            raise ConfigError("None stands for no task, so it cannot be set as one.")
        self.restore_task(task)

    def restore_task(self, task: Any) -> None:
        """Does `set_task`, or with None has environments that had a task made afresh."""
        tell([*self._remotes, self._local], "set_task", copy.deepcopy(task), key="task")


def _without_generators(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a policy's state with which another policy keeps its own random numbers."""
    return copy.deepcopy({**state, "generators": []})
