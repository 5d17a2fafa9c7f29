"""RLlib 1.13's trainers: its defaults and policies on Rollflow's plans."""

import math
from typing import Any, ClassVar

from rollflow import algorithms
from rollflow.algorithms import a2c, a3c, apex, ddppo, dqn, impala, offline, ppo, td3
from rollflow.core.errors import ConfigError, suggest
from rollflow.core.ray_runtime import import_ray
from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    ApplyGradients,
    AverageGradients,
    ComputeGradients,
    ConcatBatches,
    MixInReplay,
    ParallelRollouts,
    UpdateKL,
)
from rollflow.rllib.configs import defaults
from rollflow.rllib.policies import stock
from rollflow.rllib.trainer import Trainer

Plan = LocalIterator[Any]
Settings = dict[str, Any]


class _Stock(Trainer):
    defaults: ClassVar[Config]
    policies: ClassVar[tuple[Any, Any]]
    """The class for PyTorch, and the one for TensorFlow."""

    @classmethod
    def get_default_config(cls) -> Config:
        return cls.defaults

    def get_default_policy_class(self, config: Config) -> Any:
        return self.policies[config["framework"] != "torch"]


class PGTrainer(_Stock):
    """Trains by the plain policy gradient."""

    defaults, policies = defaults.PG, (stock.PGTorchPolicy, stock.PGTFPolicy)


class A3CTrainer(_Stock):
    """Trains A3C."""

    ours, defaults = algorithms.A3CTrainer, defaults.A3C
    policies = stock.A3CTorchPolicy, stock.A3CTFPolicy

    @classmethod
    def translate(cls, config: Settings) -> None:
        config["train_batch_size"] = cls.ours.with_defaults({})["train_batch_size"]  # It is unused.

    @classmethod
    def dataflow(cls, workers: Any, config: Config, **kwargs: Any) -> Plan:
        return a3c.dataflow(workers, config)


class A2CTrainer(_Stock):
    """Trains A2C, with the gradients of microbatches averaged if `microbatch_size` is set."""

    ours, defaults, policies = algorithms.A2CTrainer, defaults.A2C, A3CTrainer.policies

    @classmethod
    def dataflow(cls, workers: Any, config: Config, **kwargs: Any) -> Plan:
        if not (size := config["microbatch_size"]):
            return a2c.dataflow(workers, config)
        return (
            ParallelRollouts(workers)
            .combine(ConcatBatches(size, config["multiagent"]["count_steps_by"]))
            .for_each(ComputeGradients(workers))
            .batch(math.ceil(config["train_batch_size"] / size))
            .for_each(AverageGradients())
            .for_each(ApplyGradients(workers))
        )


class PPOTrainer(_Stock):
    """Trains PPO."""

    ours: ClassVar[Any] = algorithms.PPOTrainer
    defaults = defaults.PPO
    policies = stock.PPOTorchPolicy, stock.PPOTFPolicy

    def validate_config(self, config: Settings) -> None:  # type: ignore[override]
        """Shortens the fragments if whole rounds of them do not make a batch."""
        envs, size = (
            max(config["num_workers"], 1) * config["num_envs_per_worker"],
            config["train_batch_size"],
        )
        if size > 0 and size % (envs * config["rollout_fragment_length"]):
            config["rollout_fragment_length"] = math.ceil(size / envs)

    @classmethod
    def dataflow(cls, workers: Any, config: Config, **kwargs: Any) -> Plan:
        return ppo.dataflow(workers, config)


class DDPPOTrainer(PPOTrainer):
    """Trains DD-PPO. As in RLlib, its sizes are those of one worker."""

    ours, defaults = algorithms.DDPPOTrainer, defaults.DDPPO

    @classmethod
    def translate(cls, config: Settings) -> None:
        if config["train_batch_size"] != defaults.UNSET:
            raise ConfigError(
                "DD-PPO's batch is one fragment. Set 'rollout_fragment_length' instead."
            )
        rows = config["rollout_fragment_length"] * config["num_envs_per_worker"]
        config["train_batch_size"] = max(config["num_workers"], 1) * rows
        config["sgd_minibatch_size"] = max(config["num_workers"], 1) * min(
            config["sgd_minibatch_size"], rows
        )

    @classmethod
    def dataflow(cls, workers: Any, config: Config, **kwargs: Any) -> Plan:
        return ddppo.dataflow(workers, config)


class ImpalaTrainer(_Stock):
    """Trains IMPALA."""

    ours, defaults = algorithms.IMPALATrainer, defaults.IMPALA
    policies = stock.VTraceTorchPolicy, stock.VTraceTFPolicy

    @classmethod
    def translate(cls, config: Settings) -> None:
        config["sgd_minibatch_size"] = config["train_batch_size"]

    @classmethod
    def dataflow(cls, workers: Any, config: Config, **kwargs: Any) -> Plan:
        mixing = config["replay_buffer_num_slots"], config["replay_proportion"]
        learned = impala.dataflow(
            workers,
            {**config, "sgd_minibatch_size": 0},
            mix_in=MixInReplay(*mixing) if mixing[1] else None,
        )
        after = config["after_train_step"]
        return learned.for_each(after(workers, config)) if after else learned


class APPOTrainer(ImpalaTrainer):
    """Trains APPO."""

    ours, defaults = algorithms.APPOTrainer, defaults.APPO
    policies = stock.AsyncPPOTorchPolicy, stock.AsyncPPOTFPolicy

    @classmethod
    def dataflow(cls, workers: Any, config: Config, **kwargs: Any) -> Plan:
        return super().dataflow(workers, config).for_each(UpdateKL(workers))


def _before_learning(workers: Any, config: Config) -> Any:
    hook = config.get("before_learn_on_batch")
    return hook and (lambda batch: hook(batch, workers, config))


class SimpleQTrainer(_Stock):
    """Trains Q-learning with none of DQN's extensions."""

    ours: ClassVar[Any] = algorithms.DQNTrainer
    defaults = defaults.SIMPLE_Q
    policies = stock.SimpleQTorchPolicy, stock.SimpleQTFPolicy

    @classmethod
    def dataflow(cls, workers: Any, config: Config, **kwargs: Any) -> Plan:
        buffer, before = kwargs.get("local_replay_buffer"), _before_learning(workers, config)
        return dqn.dataflow(workers, config, buffer=buffer, before_learning=before)


class DQNTrainer(SimpleQTrainer):
    """Trains DQN."""

    defaults, policies = defaults.DQN, (stock.DQNTorchPolicy, stock.DQNTFPolicy)


class R2D2Trainer(DQNTrainer):
    """Trains DQN with a memory."""

    defaults, policies = defaults.R2D2, (stock.R2D2TorchPolicy, stock.R2D2TFPolicy)


class ApexTrainer(DQNTrainer):
    """Trains Ape-X."""

    ours, defaults = algorithms.ApexTrainer, defaults.APEX

    @classmethod
    def translate(cls, config: Settings) -> None:
        config["updates_per_replay"] = 1

    @classmethod
    def dataflow(cls, workers: Any, config: Config, **kwargs: Any) -> Plan:
        return apex.dataflow(workers, config, before_learning=_before_learning(workers, config))

    @classmethod
    def reported_workers(cls, workers: Any) -> Any:
        """Returns the third of the workers that explore least."""
        return workers.remote_workers()[2 * len(workers.remote_workers()) // 3 :]


class DDPGTrainer(_Stock):
    """Trains DDPG."""

    ours, defaults = algorithms.TD3Trainer, defaults.DDPG
    policies = stock.DDPGTorchPolicy, stock.DDPGTFPolicy

    @classmethod
    def dataflow(cls, workers: Any, config: Config, **kwargs: Any) -> Plan:
        return td3.dataflow(workers, config, buffer=kwargs.get("local_replay_buffer"))


class TD3Trainer(DDPGTrainer):
    """Trains TD3."""

    defaults = defaults.TD3


class SACTrainer(SimpleQTrainer):
    """Trains SAC."""

    ours: ClassVar[Any] = algorithms.SACTrainer
    defaults = defaults.SAC
    policies = stock.SACTorchPolicy, stock.SACTFPolicy


class CQLTrainer(SACTrainer):
    """Trains CQL from logged data."""

    ours, defaults = algorithms.CQLTrainer, defaults.CQL
    policies = stock.CQLTorchPolicy, stock.CQLTFPolicy

    @classmethod
    def translate(cls, config: Settings) -> None:
        # RLlib reads the whole dataset first. This reads as many rows as it replays.
        config["rollout_fragment_length"] = config["train_batch_size"]


class MARWILTrainer(_Stock):
    """Trains MARWIL, from logged data or from its own samples."""

    ours = algorithms.MARWILTrainer.with_updates(validate_config=lambda config: None)
    defaults, policies = defaults.MARWIL, (stock.MARWILTorchPolicy, stock.MARWILTFPolicy)

    @classmethod
    def translate(cls, config: Settings) -> None:
        config["training_intensity"] = None

    @classmethod
    def dataflow(cls, workers: Any, config: Config, **kwargs: Any) -> Plan:
        return offline.dataflow(workers, config)


class BCTrainer(MARWILTrainer):
    """Trains a policy to take the logged actions."""

    defaults = defaults.BC


TRAINERS: dict[str, type[Trainer]] = {
    "PG": PGTrainer, "A2C": A2CTrainer, "A3C": A3CTrainer, "PPO": PPOTrainer,
    "DDPPO": DDPPOTrainer, "APPO": APPOTrainer, "IMPALA": ImpalaTrainer, "SimpleQ": SimpleQTrainer,
    "DQN": DQNTrainer, "APEX": ApexTrainer, "R2D2": R2D2Trainer, "DDPG": DDPGTrainer,
    "TD3": TD3Trainer, "SAC": SACTrainer, "BC": BCTrainer, "MARWIL": MARWILTrainer,
    "CQL": CQLTrainer,
}  # fmt: skip


def get_trainer_class(alg: str, return_config: bool = False) -> Any:
    """Returns the trainer that RLlib has under this name, and if asked its default config."""
    if alg not in TRAINERS:
        raise ConfigError(f"Rollflow has no algorithm {alg!r}. {suggest(alg, TRAINERS)}")
    return (TRAINERS[alg], TRAINERS[alg].get_default_config()) if return_config else TRAINERS[alg]


def register_trainers() -> None:
    """Has Tune find these trainers under RLlib's names, as in `tune.run("PPO")`."""
    import_ray("register_trainers", "ray.tune")
    from ray import tune

    for name, trainer in TRAINERS.items():
        tune.register_trainable(name, trainer)
