"""Making an environment as an RLlib config describes it: preprocessed, limited and recorded."""

import copy
import functools
import inspect
import sys
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from gymnasium.wrappers.vector import TransformObservation

from rollflow.core.errors import ConfigError
from rollflow.core.imports import import_extra
from rollflow.core.ray_runtime import import_ray, start_ray
from rollflow.core.seeding import derive_seed
from rollflow.core.settings import Config
from rollflow.envs import creation, multi_agent
from rollflow.envs.agent_spaces import spaces_of
from rollflow.envs.conventions import is_vector
from rollflow.envs.external import ExternalEnv
from rollflow.envs.multi_agent import ALL, as_agent_env, declared_agents, is_multi_agent
from rollflow.envs.spaces import as_gymnasium_space
from rollflow.envs.wrappers import as_gymnasium_env
from rollflow.rllib.environments import TIME_LIMIT, EnvContext, OldInterface, VectorEnv
from rollflow.rllib.preprocessors import preprocessor_for
from rollflow.rllib.spaces import mend_gyms_generator
from rollflow.workers.global_worker import get_global_worker

_OF_EACH_STEP = "horizon", "no_done_at_end", "render_env", "record_env"
ENV_SETTINGS = *_OF_EACH_STEP, "soft_horizon", "remote_worker_envs"
_OF_THE_MODEL = "custom_preprocessor", "_disable_preprocessor_api", "dim", "framestack"


class Creator:
    """Makes the environments of a config in RLlib's form, from `env` or else from the config's."""

    def __init__(self, config: Config, env: Any = None) -> None:
        env = config["env"] if env is None else env
        self.settings = {key: config[key] for key in (*ENV_SETTINGS, "num_workers")}
        self.settings |= {key: config["model"][key] for key in _OF_THE_MODEL}
        self.settings["observation_fn"] = config["multiagent"]["observation_fn"]
        self._is_atari, self._is_for_users_model = (
            creation.is_atari(env),
            config["model"]["custom_model"],
        )
        self._is_gymnasiums = (
            isinstance(env, str) and not creation.ENVS.find(env) and ":" not in env
        )
        self._make = _maker(env)
        mend_gyms_generator()

    def __call__(self, given: creation.EnvContext) -> Any:
        context, settings = EnvContext(given), self.settings
        vars(context).update(vars(given), num_workers=settings["num_workers"])
        if self._is_gymnasiums and (settings["record_env"] or settings["render_env"]):
            context.setdefault("render_mode", "rgb_array" if settings["record_env"] else "human")
        if self._is_atari:
            return self._atari(context)
        if settings["remote_worker_envs"]:
            return _Vector(_RemoteEnvs(self._make, context), settings)
        env = self._make(context)
        mend_gyms_generator()
        if isinstance(env, VectorEnv):
            return _Vector(env, settings)
        changes_steps = any(settings[key] for key in _OF_EACH_STEP)
        if isinstance(env, ExternalEnv) or is_vector(env):
            if changes_steps:
                raise ConfigError(
                    f"{', '.join(_OF_EACH_STEP)} do not apply to {type(env).__name__}."
                )
            return env
        if is_multi_agent(env):
            is_changed = changes_steps or settings["observation_fn"]
            return _ManyAgents(env, settings, context) if is_changed else env
        is_changed = changes_steps or preprocessor_for(env.observation_space, settings)
        return _OneAgent(env, settings, context) if is_changed else env

    def for_users(self, env_config: Config) -> Any:
        """Returns an environment that is not preprocessed, with Gym's old interface."""
        env = self._make(EnvContext(env_config))
        return OldInterface(env) if self._is_gymnasiums and isinstance(env, gymnasium.Env) else env

    def _atari(self, context: EnvContext) -> Any:
        side, horizon = self.settings["dim"], self.settings["horizon"]
        frames = 4 if self.settings["framestack"] else 1
        context.set_defaults({"img_height": side, "img_width": side, "stack_num": frames})
        if horizon:
            context.setdefault("max_num_frames_per_episode", 4 * horizon)
        env = self._make(context)
        if not self._is_for_users_model:
            return env
        space = gymnasium.spaces.Box(0, 255, (side, side, frames), np.uint8)
        channels_last = functools.partial(np.moveaxis, source=-3, destination=-1)
        return TransformObservation(env, channels_last, batch_space(space, env.num_envs), space)


def _maker(env: Any) -> creation.EnvCreator:
    """Returns the creator of `env`. As in RLlib, a user's own is given `env_config` whole."""
    if isinstance(env, str):
        if registered := creation.ENVS.find(env):
            return _maker(registered)
        gym = sys.modules.get("gym")
        is_gyms = gym and env in getattr(gym.envs.registry, "env_specs", ())
        if gym and is_gyms and env not in gymnasium.registry:
            return functools.partial(_from_spec, gym.spec(env))
    elif inspect.isclass(env) and env.__init__ is object.__init__:
        return lambda _: env()
    return env if callable(env) else creation.env_creator_for(env)


def _from_spec(spec: Any, context: EnvContext) -> Any:
    return spec.make(**context)


def users_envs(env: Any) -> list[Any]:
    """Returns the environments that a user's creator made, without what `Creator` put around."""
    if isinstance(env, _Vector):
        return env.made.get_sub_environments() or [env.made]
    return [env.made if isinstance(env, _OneAgent | _ManyAgents) else env]


class _Episodes:
    """Counts an environment's steps, ends episodes as the settings say, and shows them."""

    def __init__(self, env: Any, settings: Config, context: Any = None) -> None:
        self._env, self._settings, self._steps, self._number = env, settings, 0, -1
        self._name = context and f"worker-{context.worker_index}-env-{context.vector_index}"
        self._frames: list[Any] = []
        self.goes_on = False
        """Whether a soft horizon ended the last episode, so that no reset is due."""

    def start(self) -> None:
        self._steps, self._number, self._frames = 0, self._number + 1, []

    def ending(self, terminated: bool, truncated: bool) -> tuple[bool, bool]:
        """Takes how a step ended in the environment, and returns how it ends for the policy."""
        settings, is_over = self._settings, terminated or truncated
        self._steps += 1
        is_cut = not is_over and self._steps >= (settings["horizon"] or np.inf)
        self.goes_on = is_cut and settings["soft_horizon"]
        if self._name and (settings["render_env"] or settings["record_env"]):
            self._show(is_over or is_cut)
        terminated = terminated and not settings["no_done_at_end"]
        return terminated, (is_over or is_cut) and not terminated

    def _show(self, is_last: bool) -> None:
        folder = self._settings["record_env"]
        records = folder and round(self._number ** (1 / 3)) ** 3 == self._number
        if not (records or self._settings["render_env"]):
            return
        takes_mode = "mode" in inspect.signature(self._env.render).parameters
        frame = self._env.render(**{"mode": "rgb_array"} if records and takes_mode else {})
        if records:
            self._frames.append(import_extra("PIL.Image", "video", "'record_env'").fromarray(frame))
        if records and is_last:
            (folder := Path("videos" if folder is True else folder)).mkdir(
                parents=True, exist_ok=True
            )
            names = (folder / f"{self._name}-{n}.gif" for n in range(len([*folder.iterdir()]) + 1))
            free = next(name for name in names if not name.exists())
            self._frames[0].save(free, save_all=True, append_images=self._frames[1:], duration=33)


class _OneAgent(gymnasium.Env):
    def __init__(self, env: Any, settings: Config, context: EnvContext) -> None:
        self.made, self._episodes = env, _Episodes(env, settings, context)
        self._preprocessor = preprocessor_for(env.observation_space, settings)
        self.env = as_gymnasium_env(env)
        self.observation_space = (self._preprocessor or self.env).observation_space
        self.action_space = self.env.action_space
        self._obs: Any = None

    def _observed(self, obs: Any) -> Any:
        self.raw_obs = obs
        self._obs = self._preprocessor.transform(obs) if self._preprocessor else obs
        return self._obs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._episodes.start()
        if self._episodes.goes_on and seed is None:
            return self._obs, {}
        obs, info = self.env.reset(seed=seed)
        return self._observed(obs), info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._observed(obs), reward, *self._episodes.ending(terminated, truncated), info

    def close(self) -> None:
        getattr(self.made, "close", bool)()


class _ManyAgents(multi_agent.MultiAgentEnv):
    def __init__(self, env: Any, settings: Config, context: EnvContext) -> None:
        self.made, self._turns = env, as_agent_env(env)
        self._episodes, self._settings = _Episodes(env, settings, context), settings
        self.possible_agents = agents = declared_agents(env)
        self._obs: dict[Any, Any] = {}
        for name in ("action_space", "observation_space")[: 1 if settings["observation_fn"] else 2]:
            each = {agent: getattr(spaces_of(env, agent), name) for agent in agents or [None]}
            setattr(self, *((f"{name}s", each) if agents else (name, each[None])))

    def _observed(self, obs: Any) -> dict[Any, Any]:
        if function := self._settings["observation_fn"]:
            try:
                worker: Any = get_global_worker()
            except RuntimeError:  # The trainer is looking at the environment's spaces.
                worker = None
            policies = worker and worker.policy_map
            obs = function(
                agent_obs=obs, worker=worker, base_env=None, policies=policies, episode=None
            )
        return dict(obs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._episodes.start()
        if self._episodes.goes_on and seed is None:
            return self._obs, {}
        turn = self._turns.reset(seed)
        return self._observed(turn.obs), turn.infos

    def step(self, actions: dict[Any, Any]) -> tuple[dict[Any, Any], ...]:
        turn, ends_return = self._turns.step(actions), not self._settings["no_done_at_end"]
        last = {agent: end.obs for agent, end in turn.ended.items() if end.obs is not None}
        obs = self._observed(last | dict(turn.obs))
        self._obs = {agent: value for agent, value in obs.items() if agent not in turn.ended}
        terminateds = {agent: end.terminated and ends_return for agent, end in turn.ended.items()}
        truncateds = {agent: not terminated for agent, terminated in terminateds.items()}
        over = turn.over[:2] if turn.over else (False, False)
        terminateds[ALL], truncateds[ALL] = self._episodes.ending(*over)
        return obs, dict(turn.rewards), terminateds, truncateds, dict(turn.infos)

    def close(self) -> None:
        getattr(self.made, "close", bool)()


class _Vector(gymnasium.vector.VectorEnv):
    """Shows a `VectorEnv` as one of Gymnasium's that resets in the step that ends an episode."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, env: Any, settings: Config) -> None:
        self.made, self.num_envs = env, env.num_envs
        self._episodes = [_Episodes(env, settings) for _ in range(env.num_envs)]
        self._preprocessor = preprocessor_for(env.observation_space, settings)
        space = (self._preprocessor or env).observation_space
        self.single_observation_space = as_gymnasium_space(space)
        self.single_action_space = as_gymnasium_space(env.action_space)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _observed(self, obs: Any) -> Any:
        return self._preprocessor.transform(obs) if self._preprocessor else copy.deepcopy(obs)

    def _stacked(self, each: list[Any]) -> Any:
        space = self.single_observation_space
        return concatenate(space, each, create_empty_array(space, self.num_envs))

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self.made.seed(seed if isinstance(seed, int) else seed[0])
        for episodes in self._episodes:
            episodes.start()
        return self._stacked([*map(self._observed, self.made.vector_reset())]), {}

    def step(self, actions: Any) -> Any:
        obs, rewards, dones, infos = self.made.vector_step([*iterate(self.action_space, actions)])
        obs, infos, endings = [*map(self._observed, obs)], list(infos), []
        for index, episodes in enumerate(self._episodes):
            is_cut = bool(dones[index] and infos[index].get(TIME_LIMIT))
            endings.append(episodes.ending(bool(dones[index]) and not is_cut, is_cut))
            if any(endings[-1]):
                infos[index] = {**infos[index], "final_obs": obs[index]}
                episodes.start()
                if not episodes.goes_on:
                    obs[index] = self._observed(self.made.reset_at(index))
        return self._stacked(obs), np.array(rewards, float), *np.array(endings).T, infos

    def close_extras(self, **_: Any) -> None:
        self.made.close()


class _RemoteEnvs(VectorEnv):
    """Steps each copy of an environment with one agent in a Ray actor of its own."""

    def __init__(self, make: creation.EnvCreator, context: EnvContext) -> None:
        ray, env = import_ray("'remote_worker_envs'"), make(context)
        if is_multi_agent(env) or is_vector(env):
            raise ConfigError("'remote_worker_envs' is for single environments with one agent.")
        super().__init__(env.observation_space, env.action_space, context.num_envs)
        getattr(env, "close", bool)()
        start_ray()
        actor = ray.remote(num_cpus=0)(_actor_class(type(env)))
        context.remote = True
        self._start = lambda index: actor.remote(make, context.at(index))

    @functools.cached_property
    def _actors(self) -> list[Any]:
        return [*map(self._start, range(self.num_envs))]

    def _get(self, futures: Any) -> Any:
        return sys.modules["ray"].get(futures)

    def seed(self, seed: int | None = None) -> None:
        self._get([a.seed.remote(derive_seed(seed, "env", n)) for n, a in enumerate(self._actors)])

    def vector_reset(self) -> list[Any]:
        return self._get([actor.reset.remote() for actor in self._actors])

    def reset_at(self, index: int) -> Any:
        return self._get(self._actors[index].reset.remote())

    def vector_step(self, actions: list[Any]) -> Any:
        steps = [actor.step.remote(one) for actor, one in zip(self._actors, actions, strict=True)]
        return zip(*self._get(steps), strict=True)

    def get_sub_environments(self) -> list[Any]:
        return self._actors

    def close(self) -> None:
        for actor in vars(self).pop("_actors", ()):
            sys.modules["ray"].kill(actor)


def _actor_class(env_class: type) -> type:
    """Returns a class that makes an environment, and passes on its public methods."""

    def __init__(self: Any, make: creation.EnvCreator, context: EnvContext) -> None:
        self.made = make(context)
        self.env = OldInterface(as_gymnasium_env(self.made))

    def passing_on(name: str) -> Any:
        holder = "env" if name in ("seed", "reset", "step") else "made"
        return lambda self, *given, **more: getattr(getattr(self, holder), name)(*given, **more)

    methods = [name for name, _ in inspect.getmembers(env_class, inspect.isfunction)]
    members = {name: passing_on(name) for name in (*methods, "seed") if name[0] != "_"}
    return type("RemoteEnv", (), members | {"__init__": __init__})
