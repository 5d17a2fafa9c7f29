"""The operator that adds a curiosity bonus."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rollflow.batches import Batch, SampleBatch, compute_advantages, per_policy
from rollflow.batches.columns import standardized
from rollflow.batches.sample_batch import on_the_host, with_policy_batches
from rollflow.core.errors import ConfigError
from rollflow.core.notices import warn_once
from rollflow.core.seeding import derive_seed
from rollflow.curiosity import read_curiosity
from rollflow.envs.spaces import SpaceLayout
from rollflow.execution.common import OnPolicies, record_info, rows_for
from rollflow.policies import DualPPOPolicy
from rollflow.policies.randomness import generators_kept
from rollflow.workers import WorkerSet

INTRINSIC_REWARDS = "intrinsic_rewards"
_FROM_THE_POLICY = ("framework", "num_gpus", "_fake_gpus", "compile", "num_threads", "gamma")


class Curiosity(OnPolicies):
    """Returns a copy of a batch with a bonus in its rewards, and trains the model that gave it.

    `type` is `icm`, `micm`, `disagreement`, `ndigo` or `rnd`. Advantages that the batch has are
    computed anew. With `dual`, the rewards stay as they are, and the bonus goes to the twin.
    """

    def __init__(
        self,
        workers: WorkerSet,
        type: Any = None,
        policies: Collection[str] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(workers, policies)
        module, self.settings = read_curiosity({"type": type, **settings})
        self.state_key = f"Curiosity({module.__name__})"
        self.modules = {}
        for name, policy in self.chosen_for_good().items():
            if self.settings["dual"] != isinstance(policy, DualPPOPolicy):
                raise ConfigError(
                    f"The dual mode and DualPPOPolicy go together, but 'dual' is "
                    f"{self.settings['dual']} and {name!r} is a {policy.__class__.__name__}. "
                    "Only PPO has a twin to explore with."
                )
            config = {key: policy.config[key] for key in _FROM_THE_POLICY} | self.settings
            config |= {
                key: policy.config.get(key) for key in ("rollout_fragment_length", "batch_mode")
            }
            config["model"] = {"conv_filters": policy.config["model"]["conv_filters"]}
            config["seed"] = derive_seed(policy.config["seed"], "curiosity")
            with generators_kept([policy]):
                actions = SpaceLayout(policy.action_scaling.space, "actions")
                self.modules[name] = module(policy.observation_layout, actions, config)

    def __call__(self, batch: Batch) -> Batch:
        changed = {
            name: self._with_bonus(name, on_the_host(rows, "Curiosity"))
            for name, rows in rows_for(self.modules, batch).items()
        }
        return with_policy_batches(batch, per_policy(batch) | changed)

    def _with_bonus(self, name: str, given: SampleBatch) -> SampleBatch:
        module, rows = self.modules[name], given.copy(shallow=True)
        observed = module.observe(given.copy(shallow=True).decompress_if_needed())
        bonus, earlier = module.bonuses(observed), given.get(INTRINSIC_REWARDS, 0)
        rows[INTRINSIC_REWARDS] = earlier + bonus
        config, extrinsic = self.chosen()[name].config, given[SampleBatch.REWARDS]
        discounts = config["gamma"], config.get("lambda", 1.0)
        if self.settings["dual"]:
            advantages, targets = compute_advantages(
                rows, *discounts, INTRINSIC_REWARDS, "twin_vf_preds"
            )
            rows.update(twin_advantages=standardized(advantages), twin_value_targets=targets)
        else:
            rows[SampleBatch.REWARDS], extrinsic = extrinsic + bonus, extrinsic - earlier
            if SampleBatch.ADVANTAGES in rows:
                _recompute_advantages(rows, *discounts)
        statistics = module.train(observed)
        means = {"intrinsic_reward_mean": bonus, "extrinsic_reward_mean": extrinsic}
        stats = {key: float(np.mean(column)) for key, column in means.items()}
        suffix = f"_{type(module).__name__.lower()}" if INTRINSIC_REWARDS in given else ""
        record_info(f"curiosity{suffix}", {name: statistics | stats})
        return rows

    def get_state(self) -> dict[str, Any]:
        """Returns each policy's curiosity model."""
        return {name: module.get_state() for name, module in self.modules.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        for name, module in self.modules.items():
            if name in state:
                module.set_state(state[name])
            else:
                warn_once(
                    f"The checkpoint has no curiosity model for {name!r}, so it starts fresh."
                )


def _recompute_advantages(rows: SampleBatch, gamma: float, lambda_: float) -> None:
    """Advantages that had been standardised are standardised again."""
    old, values = rows[SampleBatch.ADVANTAGES], rows[SampleBatch.VF_PREDS]
    untouched = rows.get(SampleBatch.VALUE_TARGETS, old + values) - values
    advantages, rows[SampleBatch.VALUE_TARGETS] = compute_advantages(rows, gamma, lambda_)
    if np.allclose(old + values, untouched + values, 1e-3, 1e-3):
        rows[SampleBatch.ADVANTAGES] = advantages
    elif np.allclose(old, standardized(untouched), 1e-2, 1e-2):
        rows[SampleBatch.ADVANTAGES] = standardized(advantages)
    else:
        raise ConfigError(
            "Curiosity computes advantages anew, which would undo what an earlier operator did "
            "to them. Put it before that operator."
        )
