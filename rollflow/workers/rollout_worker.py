"""A worker: environments, and the policies that act in them."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from gymnasium import Space

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError, check_count, check_names
from rollflow.core.files import folder_made
from rollflow.core.ray_runtime import import_ray, start_ray, was_restarted
from rollflow.core.seeding import derive_seed, seed_global_generators
from rollflow.core.settings import Config, merged, refuse_unknown_keys
from rollflow.envs.agent_spaces import AgentSpacesInfo
from rollflow.envs.creation import EnvContext, env_creator_for
from rollflow.envs.curriculum import give_task
from rollflow.envs.external import ExternalEnvs
from rollflow.envs.global_state import needed
from rollflow.envs.multi_agent import AgentEnvs
from rollflow.envs.vector import open_envs
from rollflow.learning.placement import ON_THE_CPU, Placement
from rollflow.offline.config import SAMPLER, DataConfig
from rollflow.offline.logged_input import Input
from rollflow.offline.output import Output
from rollflow.policies import Policy
from rollflow.policies.acting import RecordingFailed
from rollflow.policies.randomness import (
    generators_kept,
    get_global_generators,
    set_global_generators,
)
from rollflow.sampling import env_statistics
from rollflow.sampling.callbacks import Hooks
from rollflow.sampling.env_statistics import Statistics
from rollflow.sampling.episodes import FinishedEpisodes
from rollflow.sampling.multi_agent_collector import MultiAgentCollector
from rollflow.sampling.postprocessing import works_per_trajectory
from rollflow.sampling.sampler import Sampler
from rollflow.workers import policy_setup, sampler_factory
from rollflow.workers.config import SamplingConfig
from rollflow.workers.kept_on_rebuild import Retained, RetainedEnvs
from rollflow.workers.league import League
from rollflow.workers.league_member import LeagueMember
from rollflow.workers.policy_map import PolicyMap
from rollflow.workers.policy_specs import PolicyMapping, PolicySpec, read_multiagent

T = TypeVar("T")

WAS_SAMPLING = "was sampling"
_NOT_ATTRIBUTES = {"env_creator", "rollout_fragment_length", *SamplingConfig.fields_by_key()}


class RolloutWorker(LeagueMember):
    """Samples fragments of `rollout_fragment_length` steps from each of `num_envs` environments.

    `env_creator` is anything that `env` can be. `policy_config` is the policy's config, and also
    gives the sampling keys, such as `env_config`; `settings` override it. With `spaces`
    (observation, action), no environment is made until one is needed.

    For many agents, `policy_spec` may be `PolicySpec`s by policy id. It, `policy_mapping_fn` and
    `policies_to_train` take the place of those under the config's `multiagent`. If the specs
    have their spaces, `spaces` may be `(None, None)`.
    """

    is_saved = True
    _retained = Retained()

    def __init__(
        self,
        *,
        env_creator: Any,
        policy_spec: type[Policy] | Mapping[str, Any],
        rollout_fragment_length: int = 100,
        num_envs: int = 1,
        policy_config: Config | None = None,
        seed: int | None = None,
        worker_index: int = 0,
        policies_to_train: Collection[str] | None = None,
        spaces: tuple[Space, Space] | tuple[None, None] | None = None,
        policy_mapping_fn: Callable[..., str] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        refuse_unknown_keys(
            settings, [*SamplingConfig.fields_by_key(), *DataConfig.fields_by_key()]
        )
        shared = merged(policy_config or {}, settings)
        shared["worker_index"] = worker_index
        if seed is not None:
            shared["seed"] = seed
        self.data_config = DataConfig.read(shared)
        """The settings for logged data."""
        multiagent = read_multiagent(shared)
        specs = policy_setup.specs_from(policy_spec, multiagent["policies"])
        configs = policy_setup.policy_configs(specs, shared, env_creator)
        lone = specs.keys() == {DEFAULT_POLICY_ID}
        self.config = configs[DEFAULT_POLICY_ID] if lone else shared | SamplingConfig.read(shared)
        self.seed = self.config.setdefault("seed", None)
        self.worker_index = worker_index
        mapping_fn = policy_mapping_fn or multiagent["policy_mapping_fn"]
        self.policy_mapping = PolicyMapping(mapping_fn, specs)
        self._creator = env_creator_for(env_creator)
        self._length = check_count("rollout_fragment_length", rollout_fragment_length)
        self._num_envs = check_count("num_envs", num_envs)
        self._restart_count = 0
        self.made_envs: list[Any] = []
        """What `env_creator` returned for sampling: each environment, or the vector of them."""
        self._awaits_reinitialization = worker_index > 0 and was_restarted()
        self.hooks = self._retained.hooks or Hooks(self.config["callbacks"])
        self._classes = [spec.policy_class for spec in specs.values()]
        vars(self).pop("_agents", None)
        self.league, self.task, self._envs_lack_task = League(), None, False

        seed_global_generators(derive_seed(self.seed, "globals", worker_index))
        specs = self._with_spaces(specs, spaces, shared)
        self.policy_map: PolicyMap = PolicyMap(specs, shared, env_creator)
        for name, spec in specs.items():
            self.policy_map[name] = self._make_policy(name, spec, configs[name])
        trained = policies_to_train
        if trained is None:
            trained = multiagent["policies_to_train"]
        if trained is None:
            trained = policy_setup.able_to_learn(self.policy_map)
        self.policies_to_train = list(self._policies(check_names("policies_to_train", trained)))
        self._configured = self._settings = self._own_settings()
        self.become_global_worker()

    def _make_policy(self, name: str, spec: PolicySpec, config: dict[str, Any]) -> Policy:
        works_per_trajectory(spec.policy_class, self.hooks)  # Refuses a hook that would never run.
        policy = self._retained.policy_for(name, spec, config)
        policy.is_saved = True
        if self.global_vars:
            policy.on_global_var_update(self.global_vars)
        return policy

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NOT_ATTRIBUTES and type(self).__module__ == __name__:  # Not in a subclass.
            raise ConfigError(
                f"A worker reads {name!r} only from its arguments. Change it with a trainer's "
                "reset_config, or make a new worker."
            )
        super().__setattr__(name, value)

    @classmethod
    def as_remote(cls, **options: Any) -> Any:
        """Returns this class as a Ray actor class, with Ray's `options`. Starts Ray if need be."""
        ray = import_ray("as_remote")
        start_ray()
        return ray.remote(**options)(cls) if options else ray.remote(cls)

    def _with_spaces(
        self, specs: policy_setup.Specs, spaces: tuple[Any, Any] | None, shared: Config
    ) -> policy_setup.Specs:
        if spaces is not None:
            return policy_setup.with_shared_spaces(specs, *spaces)
        if isinstance(envs := self._sampler.envs, AgentEnvs):
            seen = sampler_factory.inspect_a_copy(self._creator, self._context())
            return policy_setup.with_agents_spaces(specs, seen, self.policy_mapping, shared)
        return sampler_factory.specs_for_one_agent(specs, envs, self.policy_mapping, self.config)

    def _context(self) -> EnvContext:
        # A worker that has been brought back must not play its first episodes again.
        restart_counts = (self._restart_count,) if self._restart_count else ()
        seed = derive_seed(self.seed, "envs", self.worker_index, *restart_counts)
        config = {"framework": "torch", **ON_THE_CPU, "_fake_gpus": False, **self.config}
        on_a_gpu = Placement.for_policy(config).real_gpus and config["framework"] == "torch"
        device = "cuda:0" if on_a_gpu else "cpu"
        return EnvContext(config["env_config"], self.worker_index, 0, self._num_envs, seed, device)

    def env_maker(self) -> Callable[[], Any]:
        """Returns a function that makes one more environment, in any process."""
        return functools.partial(self._creator, self._context())

    @cached_property
    def _sampler(self) -> Sampler:
        def make(context: EnvContext) -> Any:
            self.made_envs.append(self._creator(context))
            return self.made_envs[-1]

        kept, self._envs_lack_task = self._retained.envs, True
        envs, self.made_envs = (
            (kept.envs, kept.made) if kept and kept.num_envs == self._num_envs else (None, [])
        )
        return sampler_factory.open_sampler(
            self, make, self._context(), self._classes, self._length, self._restart_count, envs
        )

    @property
    def num_envs(self) -> int:
        """The number of environments. Asking for it makes them."""
        return self._sampler.envs.num_envs

    def env_spaces(self) -> dict[str, Space]:
        """Returns `observation_space` and `action_space`, or nothing if there are many agents."""
        if isinstance(envs := self._sampler.envs, AgentEnvs):
            return {}
        return {"observation_space": envs.observations.space, "action_space": envs.actions.space}

    def _has_envs(self) -> bool:
        return "_sampler" in vars(self)

    def sample(self) -> Any:
        """Returns one fragment: a `SampleBatch`, or with many agents a `MultiAgentBatch`."""
        self._check_is_initialized()
        self.become_global_worker()
        try:
            self._check_took_weights()
            self._give_task()
            with self.policies_locked():
                reads = self.data_config["input"] != SAMPLER
                return self._input.next() if reads else self._sample_envs()
        except RecordingFailed:
            return RolloutWorker.sample(self)
        except Exception as error:
            error.add_note(f"While worker {self.worker_index} {WAS_SAMPLING}")
            raise
        finally:
            if self.league.is_changed:
                self._drop_idle_policies()
                self.policy_map.fragments += 1

    def _sample_envs(self) -> Any:
        if not self.data_config["output"]:
            return self._sampler.sample(None)
        not_drawn = getattr(self._sampler.collector, "has_logged_actions", None)
        return self._sampler.sample(functools.partial(self._output.write, not_drawn=not_drawn))

    @cached_property
    def _input(self) -> Input:
        self.on_stop(functools.partial(self._close_data, "_input"))
        return Input(self, self._sample_envs, self._length * self._num_envs, self.data_config)

    @cached_property
    def _output(self) -> Output:
        self.on_stop(functools.partial(self._close_data, "_output"))
        place, size = self.data_config["output"], self.data_config["output_max_file_size"]
        return Output(place, self.policy_map, self.worker_index, size)

    def _close_data(self, name: str) -> None:
        if (opened := vars(self).pop(name, None)) is not None:
            opened.close()

    def reinitialize(self, restart_count: int, arguments: Mapping[str, Any] | None) -> None:
        """Starts again after a failure, with new environments and seeds. Send it weights next.

        `arguments` are those of the last `rebuild`, if there has been one.
        """
        with contextlib.suppress(Exception):  # What is being closed is broken.
            self.stop()
        if arguments is not None:
            RolloutWorker.__init__(self, **arguments, worker_index=self.worker_index)
        self._awaits_reinitialization, self.scratch = False, {}
        self.reseed(restart_count)
        self.become_global_worker()

    def reseed(self, number: int) -> None:
        """Starts new episodes, whose randomness depends only on its seed and this number."""
        self._restart_count = self.policy_map.restart_count = number
        seed_global_generators(derive_seed(self.seed, "globals", self.worker_index, number))
        for policy in self.policy_map.values():
            policy.reseed(self.worker_index, number)
        if self._has_envs() and self._sampler.envs.is_seeded_when_made:
            self._close_envs()
        elif self._has_envs():
            self._sampler.restart(self._context().seed)

    @property
    def run_folder(self) -> Path | None:
        """The folder of the run that it belongs to, if that has one."""
        return folder_made(self.config.get("run_folder"))

    def take_episodes(self) -> FinishedEpisodes:
        """Returns the episodes that have ended since the last call."""
        if not self._has_envs():
            return FinishedEpisodes(0, [])
        return self._sampler.episodes.take_finished()

    def foreach_env(self, fn: Callable[[Any], T]) -> list[T]:
        """Returns `fn(env)` for each environment, or once for a vector that has no parts."""
        self._give_task()
        return [fn(env) for env in self._members()]

    def _members(self) -> list[Any]:
        return self._sampler.envs.members

    def set_task(self, task: Any) -> None:
        """Has its environments given this task before they are next used."""
        if task is None and self.task is not None and self._has_envs():
            self._close_envs()  # Only new ones have no task.
        self.task, self._envs_lack_task = task, True

    def _give_task(self) -> None:
        if self.task is not None and (self._envs_lack_task or not self._has_envs()):
            for env in self._members():
                give_task(env, self.task)
            self._envs_lack_task = False

    @cached_property
    def _agents(self) -> AgentSpacesInfo | None:
        """What an environment shows of its agents after a reset, or None if it has only one."""
        if self._has_envs() and isinstance(envs := self._sampler.envs, ExternalEnvs):
            return AgentSpacesInfo(dict.fromkeys(envs.declared_agents), False, 1)  # type: ignore[arg-type]
        with generators_kept(self.policy_map.values()):
            made = open_envs(self._creator, context := self._context(), only_first=True)
            if isinstance(made, AgentEnvs):
                return sampler_factory.inspect_and_close(made, context.seed)
            made.close()
        return None

    @property
    def agent_ids(self) -> list[Any] | None:
        """The agents that are declared or there after a reset. None if there is only ever one."""
        return None if self._agents is None else list(self._agents.agents)

    @property
    def state_space(self) -> Space:
        """The space of the environment's `state()`."""
        return needed(self._agents.state if self._agents else "this one has one agent")

    def _collector_of_agents(self) -> MultiAgentCollector | None:
        collector = self._sampler.collector if self._has_envs() else None
        return collector if isinstance(collector, MultiAgentCollector) else None

    def env_statistics(self) -> Statistics | None:
        """Returns what wrappers such as `NormalizeObservation` have seen, or None with no envs."""
        return env_statistics.read_statistics(self.made_envs) if self._has_envs() else None

    def set_env_statistics(self, statistics: Statistics) -> None:
        """Gives the wrappers what `env_statistics` returned."""
        if self.num_envs:  # Asking makes the environments.
            env_statistics.restore_statistics(self.made_envs, statistics)

    def get_state(self) -> dict[str, Any]:
        """Returns all that this worker needs to go on exactly where it is."""
        with self.policies_locked():
            policies = {name: policy.get_state() for name, policy in self.policy_map.items()}
        return {
            "policies": policies,
            "global_vars": self.global_vars,
            "callbacks": self.hooks.get_state(),
            "unsaved": self.hooks.unsaved(),
            "sampler": self._sampler.get_state() if self._has_envs() else None,
            "env_statistics": self.env_statistics(),
            "input": self._input.get_state() if "_input" in vars(self) else None,
            "output": self._output.get_state() if "_output" in vars(self) else None,
            "generators": get_global_generators(self.policy_map.values()),
            "policy_map": self.policy_map.get_state(),
            "envs_have_task": not self._envs_lack_task,
        }

    def set_learned_state(self, state: Mapping[str, Any]) -> list[str]:
        """Restores the policies' and callbacks' part of `get_state`. Returns any notices."""
        with self.policies_locked():
            for name, policy in self.policy_map.items():
                if name in state["policies"]:
                    policy.set_state(copy.deepcopy(state["policies"][name]))
        self.global_vars = dict(state["global_vars"])
        self._failed_update = None
        for thread in self.learner_threads:
            thread.recover()
        return self.hooks.set_state(copy.deepcopy(state["callbacks"]))

    def set_sampling_state(self, state: Mapping[str, Any]) -> str | None:
        """Restores the rest of `get_state`. If episodes must start anew, returns the reason."""
        reason, sampler = None, copy.deepcopy(state["sampler"])
        if sampler is not None:
            if "policy_map" in state:
                self.policy_map.set_state(state["policy_map"], state["generators"] is not None)
            reason = self._sampler.set_state(sampler)
            # Environments that go on hold their task, and setting it again might disturb them.
            self._envs_lack_task = bool(reason) or not state.get("envs_have_task")
            if reason:
                self.set_env_statistics(state.get("env_statistics") or {})
        elif self._has_envs():
            self._close_envs()
        self._close_data("_input")
        if state.get("input") and self.data_config["input"] != SAMPLER:
            self._input.set_state(copy.deepcopy(state["input"]))
        if state.get("output") and self.data_config["output"]:
            self._output.set_state(state["output"])
        if state["generators"] is not None:
            set_global_generators(self.policy_map.values(), state["generators"])
        return reason

    def retain(self, envs: bool, callbacks: bool) -> None:
        """Has `rebuild` keep the policy objects, and if asked the environments and callbacks."""
        self._retained = Retained(dict(self.policy_map), self.hooks if callbacks else None)
        if envs and self._has_envs():
            self._retained.envs = RetainedEnvs(self._sampler.envs, self.made_envs, self._num_envs)

    def release(self) -> None:
        """Ends `retain`, and closes retained environments that are no longer used."""
        kept, self._retained = self._retained.envs, Retained()
        if kept is not None:
            kept.release()
            if not self._has_envs() or self._sampler.envs is not kept.envs:
                kept.envs.close()

    def rebuild(self, **arguments: Any) -> None:
        """Initialises this worker again with new arguments, which spares an actor its start-up."""
        self.stop()
        RolloutWorker.__init__(self, **arguments, worker_index=self.worker_index)
        self._awaits_reinitialization = False

    def stop(self) -> None:
        """Closes the environments, and ends any thread that learns for this worker."""
        super().stop()
        if self._has_envs():
            self._close_envs()

    def _close_envs(self) -> None:
        self.made_envs = []
        envs, kept = vars(self).pop("_sampler").envs, self._retained.envs
        if kept is None or envs is not kept.envs:
            envs.close()
