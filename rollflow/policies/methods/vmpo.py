"""V-MPO (Song et al. 2020): fits the better half of the actions, within a trust region."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from rollflow.batches import SampleBatch
from rollflow.batches.columns import take_rows
from rollflow.core.arrays import Array, as_type, like, namespace, to_numpy
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.core.settings import Fraction, NonNegative, Positive, Section
from rollflow.distributions.continuous import DiagGaussian
from rollflow.learning.hyper import pure
from rollflow.learning.learner import Hooks
from rollflow.learning.statistics import LossAndStatistics
from rollflow.learning.weight_groups import WeightGroup
from rollflow.losses.values import explained_variance, squared_error
from rollflow.models import pop_art
from rollflow.policies.actor_critic import EpochsConfig, add_advantages
from rollflow.policies.config import PolicyConfig
from rollflow.policies.gradient_policy import GradientPolicy
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

_MULTIPLIERS = "multipliers."
_SMALLEST_MULTIPLIER = 1e-8


class VMPOPolicyConfig(Section):
    lambda_: Fraction = Field(1.0, alias="lambda")
    """With 1, the targets are n-step returns to the end of each fragment."""
    initial_eta: Positive = 1.0
    """The first temperature of the weights on the better half."""
    eps_eta: Positive = 0.1
    """The KL between those weights and even ones, which the temperature steers towards."""
    initial_alpha: Positive = 1.0
    """The first multiplier of each trust region."""
    eps_alpha: Positive = 0.01
    """The limit on KL(old ‖ new), unless the actions are a Box."""
    eps_alpha_mean: Positive = 0.0075
    """For a Box: the limit on the part of that KL which comes from the means."""
    eps_alpha_std: Positive = 1e-4
    """And on the part from the standard deviations."""
    multiplier_lr: NonNegative = 1e-2
    """The learning rate of the temperature and the multipliers."""
    pop_art_rate: Annotated[Positive, Field(le=1)] = 0.1
    """The share of the way that the returns' mean and spread move with each batch."""


def better_half(advantages: Array, eta: Any, eps: float) -> tuple[Array, Array, Array]:
    """Returns ψ for each row (0 in the worse half), the temperature's loss, and its derivative."""
    xp, all_scaled = namespace(advantages), as_type(advantages, "float64") / eta
    kept = xp.argsort(advantages, stable=True)[len(advantages) // 2 :]
    largest = all_scaled.max()
    below = all_scaled[kept] - largest
    log_mean = xp.log(xp.exp(below).mean())
    psi = xp.zeros_like(all_scaled)
    psi[kept] = xp.exp(below - log_mean) / len(kept)
    return psi, eta * (eps + largest + log_mean), eps + log_mean - psi[kept] @ below


def trust_regions(old: Any, new: Any) -> dict[str, Tensor]:
    """KL(old ‖ new) for each row. A Gaussian's comes in two parts, each with the other held."""
    if type(new) is not DiagGaussian:
        return {"": old.kl(new)}
    of_mean = ((new.mean - old.mean) / old.std) ** 2 / 2
    of_std = new.log_std - old.log_std + ((old.std / new.std) ** 2 - 1) / 2
    return {"_mean": ops.sum_last(of_mean), "_std": ops.sum_last(of_std)}


@pure
def vmpo_loss(
    policy: Any, model: Any, dist_class: Callable[..., Any], batch: Mapping[str, Any]
) -> LossAndStatistics:
    """Returns the sum of V-MPO's four losses, and statistics.

    `policy` must be a `VMPOPolicy`. That adds what spans the minibatch as a column, so that this is
    a mean over rows.
    """
    weights, new = policy.tensors(), dist_class(model(batch)[0], model)
    values = pop_art.normalized(weights, model.value_function())
    targets = (batch[SampleBatch.VALUE_TARGETS] - weights[pop_art.MEAN]) / weights[pop_art.STD]
    psi, eta_loss, eta_slope = ops.unstack(batch["better_half"], 1)
    eta = weights[f"{_MULTIPLIERS}eta"][0]
    terms = {
        "policy_loss": -ops.mean(psi * new.logp(batch[SampleBatch.ACTIONS])),
        "vf_loss": 0.5 * ops.mean(squared_error(values, targets)),
        "eta_loss": ops.mean(eta_loss + (eta - ops.stop_gradient(eta)) * eta_slope),
        "alpha_loss": 0.0,
    }
    statistics = {
        "eta": eta,
        "entropy": ops.mean(new.entropy()),
        "return_std": weights[pop_art.STD],
    }
    old = dist_class(batch[SampleBatch.ACTION_DIST_INPUTS], model)
    for part, each in trust_regions(old, new).items():
        kl, alpha = ops.mean(each), weights[f"{_MULTIPLIERS}alpha{part}"][0]
        slack = policy.hyper[f"eps_alpha{part}"] - ops.stop_gradient(kl)
        terms["alpha_loss"] += alpha * slack + ops.stop_gradient(alpha) * kl
        statistics |= {f"kl{part}": kl, f"alpha{part}": alpha}
    statistics["vf_explained_var"] = explained_variance(values, targets)
    return sum(terms.values()), terms | statistics


class VMPOPolicy(GradientPolicy):
    """Trains on `vmpo_loss`, with Pop-Art on its values.

    Its model's values are normalised. Those of `compute_values` and of a batch are in units of
    return.
    """

    config_sections = (PolicyConfig, VMPOPolicyConfig, EpochsConfig)
    hyper_keys = ("multiplier_lr", "eps_eta", "eps_alpha", "eps_alpha_mean", "eps_alpha_std")
    needs_critic = True
    loss = vmpo_loss

    def _make_learner(self) -> None:
        super()._make_learner()
        self.learner.hooks = Hooks(self._rescale_values, self._better_half_column)

    def add_parts(self, rng: np.random.Generator) -> None:
        is_gaussian = getattr(self.dist_class, "func", self.dist_class) is DiagGaussian
        alphas = ["alpha_mean", "alpha_std"] if is_gaussian else ["alpha"]
        first = {
            "eta": self.config["initial_eta"],
            **dict.fromkeys(alphas, self.config["initial_alpha"]),
        }
        self.add_weights({_MULTIPLIERS + name: np.array([x]) for name, x in first.items()})
        self.add_weights(pop_art.TRAINED)
        self.add_weights(pop_art.UNTRAINED, trained=False)

    def weight_groups(self) -> Sequence[WeightGroup]:
        return [
            WeightGroup("multiplier", (_MULTIPLIERS,), "multiplier_lr", least=_SMALLEST_MULTIPLIER)
        ]

    def compute_values(self, obs: Nest, state: Sequence[Any] | None = None) -> np.ndarray:
        return self.run_parts(pop_art.in_returns, super().compute_values(obs, state))

    def greedy_outputs(self, obs: Nest, inputs: Tensor, values: Any) -> dict[str, Nest]:
        return super().greedy_outputs(obs, inputs, pop_art.in_returns(self.tensors(), values))

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        batch[SampleBatch.VF_PREDS] = self.run_parts(
            pop_art.in_returns, batch[SampleBatch.VF_PREDS]
        )
        return add_advantages(self, batch)

    def apply_gradients(
        self, gradients: Mapping[str, np.ndarray], objective: str | None = None
    ) -> None:
        raise ConfigError(
            "V-MPO rescales its values by each batch's returns, which a gradient does not carry. "
            "Train it on batches, as TrainOneStep does."
        )

    def _rescale_values(self, batch: SampleBatch) -> Callable[[], None]:
        """Moves Pop-Art's statistics towards the batch's returns. Returns how to undo that."""
        weights = self.backend.weights.read(self.model)
        returns = to_numpy(batch[SampleBatch.VALUE_TARGETS])
        rescaled = pop_art.moved(weights, returns, self.config["pop_art_rate"])
        self.backend.weights.write(self.model, weights | rescaled)
        return lambda: self.backend.weights.write(self.model, weights)

    def _better_half_column(self, batch: SampleBatch, rows: Array) -> dict[str, Nest]:
        """A minibatch's weights ψ, which depend on the temperature after the last update."""

        def read(weights: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
            return ops.stop_gradient(weights[f"{_MULTIPLIERS}eta"])[0], weights[pop_art.STD]

        # On a GPU, ψ is computed there, so that the host need not wait for that update.
        eta, std = read(self.tensors()) if self.learner.updater.can_defer else self.run_parts(read)
        advantages = like(take_rows(batch[SampleBatch.ADVANTAGES], rows), std) / std
        psi, loss, slope = better_half(advantages, eta, self.hyper.value("eps_eta"))
        xp = namespace(psi)
        column = xp.zeros((batch.count, 3), dtype=psi.dtype, device=psi.device)
        each = len(rows) * psi, xp.broadcast_to(loss, psi.shape), xp.broadcast_to(slope, psi.shape)
        column[like(rows, psi)] = xp.stack(each, 1)
        return {"better_half": column}
