"""PPO under a limit on cost, by a Lagrange multiplier (Stooke et al. 2020)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from rollflow.batches import SampleBatch, compute_advantages
from rollflow.core.errors import ConfigError, NonFiniteError
from rollflow.core.nests import Arrays, Nest
from rollflow.core.settings import NonNegative, Positive, Section
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import LossAndStatistics
from rollflow.learning.weight_groups import WeightGroup
from rollflow.losses.actor_critic import clipped_surrogate, ppo_terms, probability_ratios
from rollflow.losses.values import explained_variance, squared_error
from rollflow.models.layers import SideNetwork
from rollflow.policies.actor_critic import values_after
from rollflow.policies.methods.cost_memory import COST_STATE, PREFIX, CostMemory
from rollflow.policies.methods.ppo import PPOPolicy
from rollflow.policies.model_runner import in_chunks
from rollflow.tensors import ops

COSTS = "costs"
COST_MULTIPLIER, COST_BALANCE = "cost_multiplier", "cost_balance"
REWARD_PROBE, COST_PROBE = "reward_probe", "cost_probe"
LARGEST_MULTIPLIER = {"normalized": np.inf, "convex": 1.0, "plain": 100.0}
_CRITIC = "cost_value"


class CPPOPolicyConfig(Section):
    cost_key: str = "cost"
    """Where in a step's `info` its cost is."""
    cost_scale: Positive = 10.0
    """Costs and their limit are divided by this for the critic and the controller."""
    cost_vf_loss_coeff: NonNegative = 0.5
    """The weight of the cost critic's loss."""
    cost_critic_memory: bool = True
    """If the model has a memory, the cost critic gets one too."""
    cost_objective: Literal["normalized", "convex", "plain"] = "normalized"
    """(Lr + λβLc)/(1 + λ); or (1 - λ)Lr + λβLc with λ up to 1; or Lr + λβLc with λ up to 100."""


@pure
def cppo_loss(
    policy: Any, model: Any, dist_class: Callable[..., Any], batch: Mapping[str, Any]
) -> LossAndStatistics:
    """Returns PPO's loss with a cost surrogate and a cost critic's loss, and statistics.

    `policy` must be a `CPPOPolicy`. While `hyper["reward_probe"]` or `hyper["cost_probe"]` is 1,
    the loss is that surrogate alone, so that an operator can measure how far each moves the policy.
    """
    hyper, distribution = policy.hyper, dist_class(model(batch)[0], model)
    old = dist_class(batch[SampleBatch.ACTION_DIST_INPUTS], model)
    ppo, statistics = ppo_terms(hyper, distribution, old, model.value_function(), batch)
    ratios, of_reward = probability_ratios(distribution, batch), statistics["policy_loss"]
    of_cost = ops.mean(clipped_surrogate(ratios, -batch["cost_advantages"], hyper["clip_param"]))
    values = policy.cost_critic(policy.tensors(), batch[SampleBatch.OBS])[:, 0]
    if policy.cost_memory is not None:
        values = values + policy.cost_memory.in_a_loss(policy.tensors(), model)
    cost_vf_loss = ops.mean(squared_error(values, batch["cost_value_targets"]))

    multiplier, form = hyper[COST_MULTIPLIER], policy.config["cost_objective"]
    objective = (1 - multiplier) * of_reward if form == "convex" else of_reward
    objective = objective + multiplier * hyper[COST_BALANCE] * of_cost
    objective = objective / (1 + multiplier) if form == "normalized" else objective
    whole = objective + (ppo - of_reward) + hyper["cost_vf_loss_coeff"] * cost_vf_loss
    probed = hyper[REWARD_PROBE] * of_reward + hyper[COST_PROBE] * of_cost
    return probed + (1 - hyper[REWARD_PROBE] - hyper[COST_PROBE]) * whole, statistics | {
        "cost_policy_loss": of_cost,
        "cost_vf_loss": cost_vf_loss,
        "cost_vf_explained_var": explained_variance(values, batch["cost_value_targets"]),
    }


class CPPOPolicy(PPOPolicy):
    """PPO under a cost limit. It adds a cost critic to any model, and cost columns to batches."""

    config_sections = (*PPOPolicy.config_sections, CPPOPolicyConfig)
    hyper_keys = (*PPOPolicy.hyper_keys, "cost_vf_loss_coeff")
    loss = cppo_loss
    cost_memory: CostMemory | None = None

    def add_parts(self, rng: np.random.Generator) -> None:
        self.summed_infos = (self.config["cost_key"],)
        for name in (COST_MULTIPLIER, COST_BALANCE, REWARD_PROBE, COST_PROBE):
            self.hyper[name] = float(name == COST_BALANCE)
        self.cost_critic = SideNetwork(_CRITIC, self.observation_layout, 1, self.config["model"])
        self.add_weights(self.cost_critic.initial_weights(rng))
        if self.model_runner.recurrence and self.config["cost_critic_memory"]:
            self.cost_memory = CostMemory(self, rng)
            self.add_weights(self.cost_memory.initial_weights)

    def weight_groups(self) -> Sequence[WeightGroup]:
        own = (f"{_CRITIC}.", f"{PREFIX}.") if self.cost_memory else (f"{_CRITIC}.",)
        return [g._replace(prefixes=(*g.prefixes, *own)) for g in super().weight_groups()]

    def completed_weights(self, saved: Arrays) -> Arrays:
        """A cost critic that was saved without a memory gets one that adds nothing yet."""
        return (self.cost_memory.initial_weights if self.cost_memory else {}) | saved

    def get_state(self) -> dict[str, Any]:
        """Leaves out β, which its operator saves, so that a plan without one starts from 1."""
        state = super().get_state()
        del state["hyper"][COST_BALANCE]
        return state | ({PREFIX: self.cost_memory.get_state()} if self.cost_memory else {})

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        if self.cost_memory:
            self.cost_memory.set_state(state.get(PREFIX, []))

    def _current_hyper(self) -> dict[str, float]:
        return {k: v for k, v in super()._current_hyper().items() if not k.endswith("_probe")}

    def compute_cost_values(self, obs: Nest, state: Any = None) -> np.ndarray:
        """Returns the cost critic's value of raw observations, in units of `cost_scale`.

        That leaves out what its memory adds, which depends on the episode so far.
        """
        return in_chunks(
            lambda part: self.run_parts(self.cost_critic, part)[:, 0],
            self.model_runner.normalize(obs),
        )

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        batch[COSTS] = self._costs_in(batch[SampleBatch.INFOS])
        if SampleBatch.INFOS not in self.config.get("extra_columns", ()):
            del batch[SampleBatch.INFOS]
        values = self.compute_cost_values(batch[SampleBatch.OBS])
        next_values = values_after(self, batch, values, self.compute_cost_values)
        if self.cost_memory is not None:
            batch[COST_STATE], now, after = self.cost_memory.follow(self, batch)
            values, next_values = (
                values + now,
                next_values + after * ~batch[SampleBatch.TERMINATEDS],
            )
        batch.update(cost_vf_preds=values, next_cost_vf_preds=next_values)
        scaled = SampleBatch(batch, **{COSTS: batch[COSTS] / self.config["cost_scale"]})
        batch["cost_advantages"], batch["cost_value_targets"] = compute_advantages(
            scaled, self.config["gamma"], self.config["lambda"], COSTS, "cost_vf_preds"
        )
        return super().postprocess_fragment(batch)

    def _costs_in(self, infos: np.ndarray) -> np.ndarray:
        key = self.config["cost_key"]
        if (without := next((info for info in infos if key not in info), None)) is not None:
            raise ConfigError(
                f"CPPO needs info[{key!r}] from every step, but the environment gave the keys "
                f"{sorted(map(str, without))}. Add it, or name another with 'cost_key'."
            )
        try:
            costs = np.array([info[key] for info in infos], np.float32).reshape(len(infos))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"info[{key!r}] must be one number: {error}.") from None
        if not np.isfinite(costs).all():
            raise NonFiniteError(f"The environment gave a NaN or an infinity in info[{key!r}].")
        return costs
