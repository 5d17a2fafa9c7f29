"""A worker: environments, and the policies that act in them."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, TypeVar

from gymnasium import Space

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError, check_count, check_names
from rollflow.core.ray_runtime import import_ray, start_ray, was_restarted
from rollflow.core.seeding import derive_seed, seed_global_generators
from rollflow.core.settings import Config, merged, refuse_unknown_keys
from rollflow.envs.creation import EnvContext, env_creator_for
from rollflow.envs.multi_agent import AgentEnvs
from rollflow.learning.placement import ON_THE_CPU, Placement
from rollflow.offline.config import SAMPLER, DataConfig
from rollflow.offline.logged_input import Input
from rollflow.offline.output import Output
from rollflow.policies import Policy
from rollflow.policies.acting import RecordingFailed
from rollflow.policies.randomness import get_global_generators, set_global_generators
from rollflow.sampling import env_statistics
from rollflow.sampling.callbacks import Hooks
from rollflow.sampling.env_statistics import Statistics
from rollflow.sampling.episodes import FinishedEpisodes
from rollflow.sampling.postprocessing import works_per_trajectory
from rollflow.sampling.sampler import Sampler
from rollflow.workers import policy_setup, sampler_factory
from rollflow.workers.config import SamplingConfig
from rollflow.workers.kept_on_rebuild import Retained, RetainedEnvs
from rollflow.workers.policy_holder import PolicyHolder
from rollflow.workers.policy_specs import PolicyMapping, read_multiagent

T = TypeVar("T")

WAS_SAMPLING = "was sampling"
_NOT_ATTRIBUTES = {"env_creator", "rollout_fragment_length", *SamplingConfig.fields_by_key()}


class RolloutWorker(PolicyHolder):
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
        for cls in self._classes:
            works_per_trajectory(cls, self.hooks)  # Refuses a hook that would never run.

        seed_global_generators(derive_seed(self.seed, "globals", worker_index))
        self.policy_map = {
            name: self._retained.policy_for(name, spec, configs[name])
            for name, spec in self._with_spaces(specs, spaces).items()
        }
        for policy in self.policy_map.values():
            policy.is_saved = True
        trained = policies_to_train
        if trained is None:
            trained = multiagent["policies_to_train"]
        if trained is None:
            trained = policy_setup.able_to_learn(self.policy_map)
        self.policies_to_train = list(self._policies(check_names("policies_to_train", trained)))
        self.become_global_worker()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NOT_ATTRIBUTES and type(self).__module__ == __name__:  # Not in a subclass.
            raise ConfigError(
                f"A worker reads {name!r} only from its arguments. Change it with a trainer's "
                "reset_config, or make a new worker."
            )
        super().__setattr__(name, value)

    @property
    def policy_mapping_fn(self) -> Any:
        """Maps an agent to its policy. A new one applies to agents that join from then on."""
        return self.policy_mapping.function

    @policy_mapping_fn.setter
    def policy_mapping_fn(self, function: Any) -> None:
        self.policy_mapping = PolicyMapping(function, self.policy_map)

    @classmethod
    def as_remote(cls, **options: Any) -> Any:
        """Returns this class as a Ray actor class, with Ray's `options`. Starts Ray if need be."""
        ray = import_ray("as_remote")
        start_ray()
        return ray.remote(**options)(cls) if options else ray.remote(cls)

    def _with_spaces(
        self, specs: policy_setup.Specs, spaces: tuple[Any, Any] | None
    ) -> policy_setup.Specs:
        if spaces is not None:
            return policy_setup.with_shared_spaces(specs, *spaces)
        if isinstance(envs := self._sampler.envs, AgentEnvs):
            seen = sampler_factory.inspect_a_copy(self._creator, self._context())
            return policy_setup.with_agents_spaces(specs, seen, self.policy_mapping)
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

        kept = self._retained.envs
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
            with self.policies_locked():
                reads = self.data_config["input"] != SAMPLER
                return self._input.next() if reads else self._sample_envs()
        except RecordingFailed:
            return RolloutWorker.sample(self)
        except Exception as error:
            error.add_note(f"While worker {self.worker_index} {WAS_SAMPLING}")
            raise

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
        self._restart_count, self._awaits_reinitialization, self.scratch = restart_count, False, {}
        seed_global_generators(derive_seed(self.seed, "globals", self.worker_index, restart_count))
        for policy in self.policy_map.values():
            policy.reseed(self.worker_index, restart_count)
        self.become_global_worker()

    def take_episodes(self) -> FinishedEpisodes:
        """Returns the episodes that have ended since the last call."""
        if not self._has_envs():
            return FinishedEpisodes(0, [])
        return self._sampler.episodes.take_finished()

    def foreach_env(self, fn: Callable[[Any], T]) -> list[T]:
        """Returns `fn(env)` for each environment, or once for a vector that has no parts."""
        return [fn(env) for env in self._sampler.envs.members]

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
        }

    def set_learned_state(self, state: Mapping[str, Any]) -> list[str]:
        """Restores the policies' and callbacks' part of `get_state`. Returns any notices."""
        with self.policies_locked():
            for name, policy in self.policy_map.items():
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
            reason = self._sampler.set_state(sampler)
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
