"""The contract between a policy and the workers and operators that use it."""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space

from rollflow.batches import SampleBatch
from rollflow.batches.rllib import is_rllibs
from rollflow.batches.sample_batch import rows_from_rllib
from rollflow.core.arrays import namespace
from rollflow.core.errors import ConfigError, describe, suggest
from rollflow.core.locks import CopyableLock
from rollflow.core.nests import Arrays, Nest, leaves, map_leaves
from rollflow.core.seeding import derive_seed
from rollflow.core.settings import Config, Sections, merged
from rollflow.envs.global_state import has_state, with_blank_state
from rollflow.envs.spaces import SpaceLayout, as_gymnasium_space
from rollflow.learning.hyper import Hyper
from rollflow.learning.minibatches import minibatch_rows
from rollflow.learning.placement import Placement
from rollflow.learning.schedules import scheduled_value
from rollflow.learning.statistics import learner_info
from rollflow.models.buffers import ModelBuffers
from rollflow.models.config import ModelConfig
from rollflow.models.normalizers import Normalizers
from rollflow.policies.acting import ActionSampler, TensorActor
from rollflow.policies.action_scaling import ActionScaling
from rollflow.policies.config import PolicyConfig
from rollflow.policies.env_actions import for_the_environment, raw_actions_from


class Policy:
    """The base class of all policies.

    It takes a Gymnasium observation space and action space, and a config whose missing keys get
    their defaults. It keeps them as `observation_space`, `action_space` and `config`. `rng` is its
    seeded NumPy generator, and `global_timestep` is the number of steps that the run has sampled.

    A subclass needs only `compute_actions`. To learn, it adds `learn_on_batch`, `get_weights` and
    `set_weights`. For a model that is trained on a loss, subclass `GradientPolicy` instead.

    To declare config keys or change defaults, set the class attribute `default_config` to a
    dictionary. To have keys checked, add a `Section` to `config_sections`.
    """

    config_sections: ClassVar[Sections] = (PolicyConfig,)
    uses_normalizers: ClassVar[bool] = False
    rescales_actions: ClassVar[bool] = False
    """Whether `normalize_actions` applies. If not, it chooses in the environment's own units."""
    supports_towers: ClassVar[bool] = False
    learns_from_replay: ClassVar[bool] = False
    """Whether it learns from a replay buffer, so that on-policy plans refuse it."""
    is_saved = False
    """Whether a worker keeps it in checkpoints. If not, an operator that holds it does."""
    summed_infos: tuple[str, ...] = ()
    """Keys of `info` that it learns from. It gets an `infos` column, whatever `extra_columns` says,
    and what those keys hold between an agent's turns is added up, as rewards are."""
    sees_state = False
    """Whether its observations hold the environment's state, for its critic."""
    preprocessor: Any = None
    """With many agents: an object whose `transform` turns an agent's observation into a value of
    `observation_space`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (wrapped := for_the_environment(cls.compute_actions)) is not cls.compute_actions:
            cls.compute_actions = wrapped  # type: ignore[method-assign]
        if "default_config" in vars(cls):  # As a trainer spells it.
            inherited, own = cls.get_default_config, vars(cls)["default_config"]
            defaults = functools.wraps(inherited)(lambda: merged(inherited(), own))
            cls.get_default_config = staticmethod(defaults)  # type: ignore[method-assign]

    def __init__(
        self, observation_space: Space, action_space: Space, config: Config | None = None
    ) -> None:
        self.observation_space = as_gymnasium_space(observation_space)
        self.action_space = as_gymnasium_space(action_space)
        self.observation_layout = SpaceLayout(self.observation_space, "obs")
        self.action_layout = SpaceLayout(self.action_space, "actions")
        self.config = merged(self.get_default_config(), config or {})
        if "worker_index" not in self.config:  # A trainer has checked its keys, and may add any.
            self._refuse_misplaced_keys(config or {})
        for section in self.all_sections():
            self.config.update(section.read(self.config))
        self.sees_state = has_state(self.observation_space)
        if self.wants_state(self.config) and not self.sees_state:
            raise ConfigError("'critic_sees_state' is for an environment with many agents.")
        rescales = self.rescales_actions and self.config["normalize_actions"]
        self.action_scaling = ActionScaling(self.action_layout, rescales)
        self.normalizers = Normalizers(self.observation_layout, self.config)
        if self.normalizers.moments and not self.uses_normalizers:
            raise ConfigError(
                f"{type(self).__name__} is no GradientPolicy, so it cannot honour "
                "'observation_filter' or 'normalize_rewards'. Leave them off."
            )
        self.placement = Placement.for_policy(self.config)
        self._check_placement(self.placement)
        self.model: Any = None
        self.buffers: ModelBuffers | None = None
        """What a user's model keeps that no gradient moves."""
        self.backend: Any = None
        self.reseed(self.config.get("worker_index", 0))
        self.lock = CopyableLock()
        """Held during an update, and by whoever needs the weights to stay whole."""
        self.hyper = Hyper()
        self.hyper.lock = self.lock
        self.weights_version = 0
        self.learned_version: int | None = None
        """The `weights_version` after its last update. None until it has learned."""
        self.global_timestep = 0
        self._loaded: dict[int, SampleBatch] = {}

    def _refuse_misplaced_keys(self, config: Config) -> None:
        own = [key for section in self.all_sections() for key in section.fields_by_key()]
        for key in config.keys() & ModelConfig.fields_by_key().keys():
            if key not in own and key not in self.get_default_config():
                raise ConfigError(f"{key!r} is a setting of the model. Put it under 'model'.")

    def reseed(self, *stream: int) -> None:
        """Seeds the policy's generators from the config's seed and these numbers."""
        seed = self.config["seed"]
        self.rng = np.random.default_rng(derive_seed(seed, "actions", *stream))
        self._shuffling = np.random.default_rng(derive_seed(seed, "minibatches", *stream))
        if self.backend is not None:
            self.backend.seed_generator(derive_seed(seed, "backend", *stream))

    @classmethod
    def get_default_config(cls) -> dict[str, Any]:
        """Returns keys of this policy's own, and other defaults for the standard ones."""
        return {}

    @classmethod
    def all_sections(cls) -> Sections:
        """Returns every section whose config keys this policy reads."""
        return cls.config_sections

    @classmethod
    def wants_state(cls, config: Config) -> bool:
        """Returns whether the config sets `critic_sees_state`, and this class has that key."""
        key = "critic_sees_state"
        return bool(config.get(key)) and any(key in s.fields_by_key() for s in cls.all_sections())

    @for_the_environment
    def compute_actions(
        self, obs: Nest, state: Sequence[Any] | None = None, explore: bool | None = None
    ) -> tuple[Nest, list[Any], dict[str, Any]]:
        """Returns `(actions, state, extras)` for a batch of observations.

        `obs` and `actions` have the structure of their spaces, with a first axis for the rows.
        `state` is a list of arrays, which is empty without a memory. `extras` is a dictionary of
        arrays with one entry for each row, and each of them becomes a column.

        A subclass defines it on raw actions. Its callers get them rescaled and clipped, ready for
        the environment. They may leave `explore` to the config.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute_actions.")

    def compute_raw_actions(
        self, obs: Nest, state: Sequence[Any] | None = None, explore: bool = True
    ) -> tuple[Nest, list[Any], dict[str, Any]]:
        """Like `compute_actions`, with actions as a batch holds them: not rescaled or clipped."""
        with raw_actions_from(self):
            return self.compute_actions(obs, state, explore)

    def with_actions(
        self, actions: Nest, state: list[Any], extras: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Returns the state and extras of `compute_raw_actions`, had it chosen these `actions`."""
        return state, extras

    def get_initial_state(self) -> list[np.ndarray]:
        """Returns the recurrent state at the start of an episode: empty, without a memory."""
        return []

    def state_with_rewards(self, state: Sequence[Any], rewards: Any) -> list[np.ndarray]:
        """Returns the state that `compute_actions` gave, with the rewards that followed in it."""
        return list(state)

    def compute_single_action(
        self,
        obs: Nest,
        state: Sequence[Any] | None = None,
        explore: bool | None = None,
        *,
        prev_reward: float | None = None,
    ) -> tuple[Nest, list[Any], dict[str, Any]]:
        """Like `compute_actions`, for one observation and its state.

        `prev_reward` is the last step's reward, for a model with `lstm_use_prev_reward`.
        """
        obs = with_blank_state(obs, self.observation_space) if self.sees_state else obs
        batched = self.observation_layout.unflatten(self.observation_layout.stack([obs]))
        if remembers := bool(self.get_initial_state()):
            if state is None:
                raise ValueError(
                    "This policy has a memory, so pass its state: get_initial_state() at the "
                    "start of an episode, and then the one that this returns."
                )
            state = [np.asarray(part)[None] for part in state]
            state = state if prev_reward is None else self.state_with_rewards(state, [prev_reward])
        actions, state, extras = self.compute_actions(batched, state, explore)
        state = [part[0] for part in state] if remembers else state
        layout = self.action_layout
        action = layout.row(layout.flatten(actions), 0)
        return action, state, {k: map_leaves(lambda x: x[0], v) for k, v in extras.items()}

    def action_sampler(self, explore: bool) -> ActionSampler:
        """Returns the object with which a worker chooses this policy's actions for one fragment."""
        return ActionSampler(lambda obs: self.compute_raw_actions(obs, None, explore)[::2])

    def tensor_actor(self, explore: bool) -> TensorActor | None:
        """Like `action_sampler`, for an environment's tensors. Returns None if it needs NumPy's."""
        return None

    @property
    def takes_tensors(self) -> bool:
        """Whether it learns from batches of tensors as they are. If not, it copies them."""
        return False

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        """Returns a whole fragment with more columns. Override it to add your own.

        A worker calls it on what it has just sampled, which may hold many trajectories.
        """
        return batch

    def postprocess_trajectory(
        self, batch: SampleBatch, other_agent_batches: Any = None, episode: Any = None
    ) -> SampleBatch:
        """Returns one trajectory with more columns. Workers call it only if it is overridden."""
        return self.postprocess_fragment(batch)

    def learn_on_batch(self, batch: SampleBatch) -> dict[str, Any]:
        """Takes one update on the whole batch, and returns statistics by name.

        A `GradientPolicy` returns an `info`: a dictionary with `learner_stats`, `custom_metrics`
        and, if the loss gives it, `td_error`. Its `objective` limits the update to the one so
        named.
        """
        raise NotImplementedError(f"{type(self).__name__} must define learn_on_batch to train.")

    def objective_names(self) -> list[str]:
        """Returns the names of the losses that an update can be limited to."""
        return []

    def check_objective(self, name: str) -> None:
        """Raises `ConfigError` unless it has an objective of this name."""
        if name not in (names := self.objective_names()):
            hint = suggest(name, names) if names else "Define its objectives(), or name none."
            raise ConfigError(f"{type(self).__name__} has no objective {name!r}. {hint}")

    def compute_gradients(self, batch: SampleBatch) -> tuple[Any, dict[str, Any]]:
        """Returns the gradients on a batch and an `info`, without changing the weights."""
        raise NotImplementedError(f"{type(self).__name__} does not define compute_gradients.")

    def apply_gradients(self, gradients: Any) -> None:
        """Takes one step along gradients that `compute_gradients` returned."""
        raise NotImplementedError(f"{type(self).__name__} does not define apply_gradients.")

    def use_devices(self, num_gpus: float, fake: bool = False) -> None:
        """Moves learning to `num_gpus` GPUs, or to towers on the CPU if they are `fake`.

        This overrides the config, and drops the loaded batches.
        """
        if (placement := Placement.of(num_gpus, fake)) != self.placement:
            self._check_placement(placement)
            self._move_to(placement)
            self.placement = placement
            self._loaded.clear()

    def _check_placement(self, placement: Placement) -> None:
        if placement.towers > 1 and not self.supports_towers:
            raise ConfigError(
                f"{type(self).__name__} cannot share a minibatch among {placement}, since its "
                "supports_towers is false. Lower 'num_gpus' to 1."
            )

    def _move_to(self, placement: Placement) -> None:
        """Moves the model. A policy that is no `GradientPolicy` reads `placement` itself."""

    def load_batch_into_buffer(self, batch: SampleBatch, buffer_index: int = 0) -> int:
        """Readies a batch for any number of updates, and returns its number of rows."""
        batch = rows_from_rllib(batch) if is_rllibs(batch, "SampleBatch") else batch
        if not isinstance(batch, SampleBatch):
            raise TypeError(f"A policy learns from a SampleBatch, not {describe(batch)}.")
        if not batch.count:
            raise ValueError("A policy cannot learn from a batch with no rows.")
        must_copy = batch.device is not None and not self.takes_tensors
        own = batch.to_numpy() if must_copy else batch.copy(shallow=True)
        self._loaded[buffer_index] = own.decompress_if_needed()
        return batch.count

    def learn_on_loaded_batch(
        self, offset: int = 0, buffer_index: int = 0, size: int | None = None
    ) -> dict[str, Any]:
        """Takes one update on `size` loaded rows from `offset`, and returns an `info`.

        By default `size` is the config's `sgd_minibatch_size`, or all the rows that are left.
        """
        count = self._loaded_batch(buffer_index).count
        if not 0 <= offset < count:
            raise IndexError(f"The offset {offset} is outside the {count} rows that are loaded.")
        size = size or self.config.get("sgd_minibatch_size") or count
        return self._learn([np.arange(offset, min(offset + size, count))], buffer_index)

    def learn_epochs(
        self,
        num_sgd_iter: int,
        minibatch_size: int,
        buffer_index: int = 0,
        *,
        shuffle: bool = True,
        parts: int | None = None,
    ) -> dict[str, Any]:
        """Trains on every loaded row once per epoch, and returns an `info`.

        A `minibatch_size` of 0 means all rows. With `parts`, an epoch has that many minibatches
        instead, as even as can be.
        """
        self.placement.check_minibatch(minibatch_size)
        batch, shares = self._loaded_batch(buffer_index), self._shares()
        seq_lens = batch[SampleBatch.SEQ_LENS] if SampleBatch.STATE_IN in batch else None
        rng: Any = self._shuffling if shuffle else None
        is_on_a_gpu = batch.device is not None and batch.device.type != "cpu"
        if shuffle and is_on_a_gpu and shares == 1 and seq_lens is None:
            # The host would take as long to shuffle a large batch as a GPU takes to learn from it.
            randperm = namespace(leaves(dict(batch))[0]).randperm
            rng = SimpleNamespace(permutation=functools.partial(randperm, device=batch.device))
        sizes = batch.count, minibatch_size, num_sgd_iter
        return self._learn(list(minibatch_rows(*sizes, rng, parts, seq_lens, shares)), buffer_index)

    def _shares(self) -> int:
        """How many parts a loaded batch is split into among the devices."""
        return 1

    def _loaded_batch(self, buffer_index: int) -> SampleBatch:
        if buffer_index not in self._loaded:
            raise ValueError(f"Buffer {buffer_index} is empty. Call load_batch_into_buffer first.")
        return self._loaded[buffer_index]

    def _learn(self, minibatches: list[np.ndarray], buffer_index: int) -> dict[str, Any]:
        with self.lock:
            version = self.weights_version
            info = self._update_on(minibatches, buffer_index)
            self.weights_version = self.learned_version = version + 1
        return info

    def _update_on(self, minibatches: list[np.ndarray], buffer_index: int) -> dict[str, Any]:
        batch = self._loaded[buffer_index]
        parts = (batch if len(rows) == batch.count else batch.take(rows) for rows in minibatches)
        return learner_info([self.learn_on_batch(part) or {} for part in parts], minibatches)

    def finish_learning(self) -> None:
        """Completes what updates left undone. It is called before sampling or sending weights."""

    def update_target(self) -> None:
        """Moves the target network towards the model, in a policy that has one."""
        raise NotImplementedError(f"{type(self).__name__} has no target network to update.")

    def on_global_var_update(self, global_vars: Mapping[str, Any]) -> None:
        """Takes the run's `timestep`, and moves each scalar of `hyper` that has a schedule.

        If another thread is in an update, this does not wait, and they move when it ends.
        """
        self.global_timestep = global_vars.get("timestep", self.global_timestep)
        if any(self.config.get(f"{name}_schedule") for name in self.hyper):
            self.lock.when_free(self._follow_schedules)

    def _follow_schedules(self) -> None:
        for name in self.hyper:
            if schedule := self.config.get(f"{name}_schedule"):
                peak = self.config.get(name) or 0
                self.hyper[name] = scheduled_value(schedule, self.global_timestep, peak)

    def get_weights(self) -> Arrays:
        """Returns a copy of each weight, by name."""
        return {}

    def weights_to_copy(self) -> Arrays:
        """Returns `get_weights` for a caller that copies them while it holds the lock."""
        return self.get_weights()

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes weights such as `get_weights` returns."""
        if weights:
            raise NotImplementedError(f"{type(self).__name__} must define set_weights.")

    def completed_weights(self, saved: Arrays) -> Arrays:
        """Returns a checkpoint's weights, with any that its class has gained since then."""
        return saved

    def get_state(self) -> dict[str, Any]:
        """Returns all that training changes: the weights, and what it takes to go on from them."""
        return {
            "weights": self.get_weights(),
            # A scheduled value is a setting, and follows the schedule of whoever restores it.
            "hyper": {
                name: values
                for name, values in self.hyper.get_state().items()
                if not self.config.get(f"{name}_schedule")
            },
            "pending_moments": self.normalizers.get_pending(),
            "weights_version": self.weights_version,
            "learned_version": self.learned_version,
            "global_timestep": self.global_timestep,
            "generators": [rng.bit_generator.state for rng in (self.rng, self._shuffling)],
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores a state that `get_state` returned."""
        self.set_weights(self.completed_weights(state["weights"]))
        turned_off = {key for key, value in self.config.items() if value is None} - set(self.hyper)
        self.hyper.set_state({k: v for k, v in state["hyper"].items() if k not in turned_off})
        self.weights_version = state["weights_version"]
        self.learned_version = state.get("learned_version")
        self.normalizers.set_pending(state["pending_moments"])
        for rng, saved in zip((self.rng, self._shuffling), state["generators"], strict=False):
            rng.bit_generator.state = saved
        self.on_global_var_update({"timestep": state["global_timestep"]})


def for_acting(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a policy's state without its optimizer and generators, for a copy that only acts."""
    return {**state, "generators": [], "learner": None}
