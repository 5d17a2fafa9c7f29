"""DQN (Mnih et al. 2015), with the parts of Rainbow (Hessel et al. 2018)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces
from pydantic import model_validator

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.locks import locked
from rollflow.core.nests import Nest
from rollflow.core.settings import (
    CountOrZero,
    Fraction,
    Number,
    Positive,
    Section,
    Sections,
    SmallCount,
)
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import TD_ERROR, LossAndStatistics
from rollflow.losses.distributional import Atoms
from rollflow.losses.values import huber
from rollflow.models import features
from rollflow.models.layers import Weights
from rollflow.models.network import Network
from rollflow.models.noisy import WeightNoise
from rollflow.policies.acting import TensorActor
from rollflow.policies.exploration import EpsilonGreedy
from rollflow.policies.off_policy import (
    ReplayPolicy,
    TargetNetwork,
    bootstrapped,
    discounts,
    weighted_mean,
)
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class DQNPolicyConfig(Section):
    double_q: bool = True
    """The online network picks the next action, and the target network values it."""
    dueling: bool = True
    """Q is the model's value plus its outputs, less their mean over the legal actions."""
    initial_epsilon: Fraction = 1.0
    """The share of actions that are drawn at random, at first."""
    final_epsilon: Fraction = 0.02
    """The same from `epsilon_timesteps` on."""
    epsilon_timesteps: CountOrZero = 10_000
    """The sampled steps over which it falls, in a straight line."""
    per_worker_exploration: bool = False
    """Each remote worker has a fixed rate of its own instead, from 0.4 down to 0.4⁸."""
    num_atoms: SmallCount = 1
    """With more than 1, it learns each action's distribution of returns over so many (C51)."""
    v_min: Number = -10.0
    """The lowest of those returns."""
    v_max: Number = 10.0
    """The highest. The two should span the discounted returns that can occur."""
    noisy: bool = False
    """Explores by learned noise on the dense layers' weights, in place of random actions."""
    sigma0: Positive = 0.5
    """That noise's first deviation, before it is divided by the root of a layer's inputs."""

    @model_validator(mode="after")
    def _atoms_span_something(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError("'v_min' must be below 'v_max'.")
        return self


def q_values(outputs: Tensor, values: Tensor | None, dueling: bool) -> Tensor:
    """Returns Q from a model's masked outputs and values. An illegal action stays very low."""
    if not dueling:
        return outputs
    legal = features.is_legal(outputs)
    choices = ops.maximum(ops.sum_last(ops.to_float(legal)), 1.0)
    mean = ops.sum_last(ops.where(legal, outputs, 0.0)) / choices
    return ops.where(legal, outputs + (values - mean)[:, None], outputs)


@pure
def dqn_loss(
    policy: Any, model: Any, dist_class: Any, batch: Mapping[str, Any]
) -> LossAndStatistics:
    """Returns the Huber loss of Q against its n-step target, and statistics with `td_error`.

    With `num_atoms`, both are the cross-entropy of the distribution of returns. It takes what every
    loss takes, and `policy` must be a `DQNPolicy`.
    """
    return dqn_terms(policy, model, batch)[:2]


def dqn_terms(
    policy: Any, model: Any, batch: Mapping[str, Any]
) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """Returns what `dqn_loss` does, and Q of every action."""
    config, atoms, actions = policy.config, policy.atoms, policy.action_indices(batch)
    own, targets = policy.drawn_weights()
    following = policy.next_outputs(model, batch, targets)
    choosing = next_q = policy.q_of(*following)
    if config["double_q"]:
        online = policy.next_outputs(model, batch, own)[0]
        choosing = atoms.q_values(online) if atoms else online
    outputs, values = policy.outputs(model, batch, own)
    q, best = policy.q_of(outputs, values), ops.argmax(choosing)
    taken, next_values = ops.pick(q, actions), ops.pick(next_q, best)
    # An episode's last observation may allow no action.
    can_go_on = features.is_legal(next_values)
    errors = taken - bootstrapped(batch, config["gamma"], ops.where(can_go_on, next_values, 0.0))
    statistics = {"mean_q": taken, "min_q": taken, "max_q": taken, "mean_td_error": errors}
    if atoms is None:
        return weighted_mean(batch, huber(errors)), {**statistics, TD_ERROR: errors}, q
    wanted, statistics["mass_beyond_atoms"] = atoms.projected(
        ops.exp(atoms.of_actions(atoms.log_probs(following[0]), best)),
        batch[SampleBatch.REWARDS],
        discounts(batch, config["gamma"]) * ops.to_float(can_go_on),
    )
    losses = -ops.sum_last(wanted * atoms.of_actions(atoms.log_probs(outputs), actions))
    return weighted_mean(batch, losses), {**statistics, TD_ERROR: losses}, q


class DQNPolicy(ReplayPolicy):
    """Learns Q from replay. It acts greedily, or with probability `epsilon` at random."""

    config_sections: ClassVar[Sections] = (*ReplayPolicy.config_sections, DQNPolicyConfig)
    loss = dqn_loss
    atoms: Atoms | None = None
    _noise: WeightNoise | None = None

    @classmethod
    def get_default_config(cls) -> dict[str, Any]:
        return {"grad_clip": 10, "model": {"vf_share_layers": True, "fcnet_activation": "relu"}}

    def _make_distribution(self) -> tuple[Callable[..., Any], int]:
        if not isinstance(space := self.action_space, spaces.Discrete):
            other = "SAC" if isinstance(space, spaces.Box) else "PPO"
            raise ConfigError(
                f"{type(self).__name__} needs Discrete actions, not {space}. Use {other} for those."
            )
        if self.config["model"]["custom_action_dist"] is not None:
            raise ConfigError(f"{type(self).__name__} has no use for 'model.custom_action_dist'.")
        if self._overrides("extra_action_out"):
            raise ConfigError(
                f"{type(self).__name__} draws from no distribution, so extra_action_out would "
                "never run. Override compute_actions instead."
            )
        falling = {
            k: f.default for k, f in DQNPolicyConfig.fields_by_key().items() if "epsilon" in k
        }
        config, (dist_class, actions) = self.config, super()._make_distribution()
        is_fixed = config["noisy"] or self._has_rates_per_worker()
        if is_fixed and any(config[key] != default for key, default in falling.items()):
            key = "noisy" if config["noisy"] else "per_worker_exploration"
            raise ConfigError(
                f"With {key!r} the rate of random actions is fixed. Set that to false, or "
                f"leave out {', '.join(map(repr, falling))}."
            )
        self._first_action = int(space.start)
        if (count := config["num_atoms"]) > 1:
            self.atoms = Atoms(count, config["v_min"], config["v_max"], actions, config["dueling"])
        return dist_class, self.atoms.num_outputs if self.atoms else actions

    def _choices(self) -> int:
        return sum(features.choice_sizes(self.action_layout))

    def _make_network(self, critic: bool = True) -> Network:
        return super()._make_network(self._has_a_value())

    def _has_a_value(self) -> bool:
        return self.config["dueling"] and not self.atoms

    def add_parts(self, rng: np.random.Generator) -> None:
        if self._has_a_value() and not hasattr(self.model, "value_function"):
            raise ConfigError(
                f"A dueling network has a value, so {type(self.model).__name__} needs a "
                "value_function() method. Or set 'dueling' to false."
            )
        if self.config["noisy"]:
            self._noise = WeightNoise(self.backend.weights.shapes(self.model))
            self.add_weights(self._noise.initial_deviations(self.config["sigma0"]))
        self.target_network = TargetNetwork(self)

    def drawn_weights(self) -> tuple[Weights | None, Weights]:
        """In a loss: the weights of the online and the target network, each with its own noise."""
        targets = self.target_tensors()
        if self._noise is None:
            return None, targets
        own = self.tensors() | self.backend.weights.current(self.model, self._noise.names)
        return self._noise.draw(own), targets | self._noise.draw(targets)

    def _noisy_forward(self, explore: bool) -> Callable[..., tuple[Any, ...]] | None:
        if self._noise is None or not explore:
            return None
        weights = self.backend.weights.read(self.model, copy=False)
        return self.model_runner.forward_with(self._noise.draw(weights, self.rng))

    def tensor_actor(self, explore: bool) -> TensorActor | None:
        return None if self._noise and explore else super().tensor_actor(explore)

    def action_indices(self, batch: Mapping[str, Any]) -> Tensor:
        """Returns the batch's actions, counted from 0."""
        return ops.to_int(batch[SampleBatch.ACTIONS]) - self._first_action

    def q_of(self, outputs: Tensor, values: Tensor | None) -> Tensor:
        """Returns Q with the shape [rows, actions], from the model's outputs and values."""
        if self.atoms:
            return self.atoms.q_values(outputs)
        return q_values(outputs, values, self.config["dueling"])

    def target_q(self, obs: Nest) -> Tensor:
        """Returns the target network's Q for normalised observations, inside a loss."""
        return self.q_of(*self._outputs_at(obs, self.target_tensors()))

    @locked
    def compute_q_values(self, obs: Nest, state: Sequence[Any] | None = None) -> np.ndarray:
        """Returns Q with the shape [rows, actions], for raw observations."""
        return self.q_of(*self.model_runner.forward(obs, state)[:2])

    def _on_distributions(self, function: Callable[..., Tensor], *arrays: Nest) -> np.ndarray:
        raise ConfigError(
            f"{type(self).__name__} draws from no distribution, so it has no log-probabilities "
            "or KL. Use compute_q_values."
        )

    def compute_values(self, obs: Nest, state: Sequence[Any] | None = None) -> np.ndarray:
        """Returns the largest Q of each row."""
        return ops.max_last(self.compute_q_values(obs, state))

    def greedy_outputs(self, obs: Nest, inputs: Tensor, values: Any) -> dict[str, Nest]:
        q = self.q_of(inputs, values)
        best = ops.argmax(q if self.atoms else inputs)
        return {SampleBatch.ACTIONS: best + self._first_action, "q_values": q}

    def _has_rates_per_worker(self) -> bool:
        is_remote = self.config.get("num_workers") or self.config.get("worker_index")
        return bool(self.config["per_worker_exploration"] and is_remote)

    @property
    def epsilon(self) -> float:
        """The current probability of a random action."""
        config = self.config
        if config["noisy"]:
            return 0.0
        if config["per_worker_exploration"] and (index := config.get("worker_index")):
            return 0.4 ** (1 + 7 * (index - 1) / max(config.get("num_workers", 1) - 1, 1))
        steps = config["epsilon_timesteps"]
        done = min(self.global_timestep / steps, 1) if steps else 1
        return (1 - done) * config["initial_epsilon"] + done * config["final_epsilon"]

    def _current_hyper(self) -> dict[str, float]:
        rates = {} if self._has_rates_per_worker() else {"cur_epsilon": self.epsilon}
        return super()._current_hyper() | rates

    def make_exploration(self) -> EpsilonGreedy:
        atoms = self.atoms
        return EpsilonGreedy(
            self, self.epsilon, (lambda _, x: atoms.q_values(x)) if atoms else None
        )
