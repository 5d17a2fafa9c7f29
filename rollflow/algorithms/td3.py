"""TD3 (Fujimoto et al. 2018), written with public names only, as yours can be."""

from collections.abc import Collection
from typing import Any

from rollflow.algorithms import dqn
from rollflow.algorithms.sac import SACTrainer
from rollflow.core.settings import Config, NonNegative, Section, Size
from rollflow.dataflow import LocalIterator
from rollflow.execution import Every, StandardMetricsReporting, TrainOneStep, target_updates
from rollflow.policies import (
    ActionNoiseConfig,
    Critics,
    Deterministic,
    Objective,
    ReplayPolicy,
    SACPolicy,
    TargetNetwork,
    action_noise,
    bootstrapped,
    ops,
    pure,
    weighted_mean,
)
from rollflow.workers import WorkerSet


class TD3PolicyConfig(Section):
    twin_q: bool = True
    """Two critics, of which the lower gives the target."""
    target_noise: NonNegative = 0.2
    """The deviation of the noise on the target's action, as a share of half the actions' range."""
    target_noise_clip: NonNegative = 0.5
    """The largest such noise."""
    critic_lr: NonNegative | None = None
    """The critics' learning rate. Unset, it is `lr`."""


class TD3Policy(ReplayPolicy):
    """A deterministic actor and its critics, as the objectives `critic` and `actor`."""

    config_sections = (*ReplayPolicy.config_sections, ActionNoiseConfig, TD3PolicyConfig)
    default_config = SACPolicy.get_default_config()
    hyper_keys = ("critic_lr",)
    distribution, has_value_head = Deterministic, False
    make_exploration = action_noise

    def add_parts(self, rng: Any) -> None:
        self.critics = Critics(self, rng, 1 + self.config["twin_q"])
        self.target_network = TargetNetwork(self)

    def objectives(self) -> list[Objective]:
        critic = Objective("critic", self.critic_loss, ["critics."], "critic_lr")
        return [critic, Objective("actor", self.actor_loss)]

    @pure
    def critic_loss(self, model: Any, dist_class: Any, batch: Any) -> Any:
        """The squared error from a target whose next action has a little noise."""
        config, targets, critics = self.config, self.target_tensors(), self.critics
        actions = dist_class(self.next_outputs(model, batch, targets)[0]).unit_sample()
        noise = config["target_noise"] * ops.normal_like(actions)
        noise = ops.clip(noise, -config["target_noise_clip"], config["target_noise_clip"])
        next_q = critics.after(targets, model, batch).lowest(ops.clip(actions + noise, -1.0, 1.0))
        wanted = bootstrapped(batch, config["gamma"], next_q)
        each = critics.at(self.tensors(), model, batch).each(critics.unit_actions(batch))
        loss = weighted_mean(batch, sum(self.error_loss(q - wanted) for q in each))
        return loss, {"mean_q": each[0], "td_error": each[0] - wanted}

    def error_loss(self, errors: Any) -> Any:
        """What each of a critic's errors costs."""
        return errors**2

    @pure
    def actor_loss(self, model: Any, dist_class: Any, batch: Any) -> Any:
        """Minus the first critic's value of the actor's actions."""
        actions = dist_class(model(batch)[0]).unit_sample()
        return -ops.mean(self.critics.at(self.tensors(), model, batch).first(actions))


class DelayConfig(Section):
    policy_delay: Size = 2
    """The critics' updates for each one of the actor and the target networks."""


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None, **more: Any
) -> LocalIterator[Any]:
    """Returns TD3's plan without its reporting stage. It gives `(batch, info)`."""
    config = TD3Trainer.with_defaults(config)
    size, delay = config["train_batch_size"], config["policy_delay"]
    critic, actor = (
        TrainOneStep(workers, policies, 1, size, objective=name, sync_weights=False)
        for name in ("critic", "actor")
    )
    targets = target_updates(workers, config, policies, by_steps_trained=False)
    updates: list[Any] = [critic, Every(delay, actor), Every(delay, targets)]
    return dqn.dataflow(workers, config, policies, updates, **more)


class TD3Trainer(SACTrainer):
    """Trains twin delayed DDPG (TD3), which has a deterministic actor and two critics.

    It takes a bounded Box of actions. Its plan updates the critics from replay after each step, and
    the actor and the target networks after every `policy_delay` of those updates.
    """

    default_policy = TD3Policy
    config_sections = (*SACTrainer.config_sections, DelayConfig)

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["TD3Policy", "TD3Trainer", "dataflow"]
