"""The replay buffers and target updates that a trainer's config describes, and their keys."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import Field

from rollflow.batches import MultiAgentReplayBuffer
from rollflow.batches.replay.hindsight import ACHIEVED, DESIRED, Hindsight
from rollflow.batches.replay.rows import check_replay_fits, least_observation_bytes
from rollflow.core.errors import ConfigError
from rollflow.core.notices import warn_once
from rollflow.core.seeding import derive_seed
from rollflow.core.settings import (
    Config,
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Size,
)
from rollflow.execution.common import OnPolicies
from rollflow.execution.replay_actors import ReplayLink
from rollflow.execution.train_ops import UpdateTargetNetwork
from rollflow.policies import Policy
from rollflow.workers import WorkerSet
from rollflow.workers.actors import stop_actors

_SMALL_TAU = 0.05


class ReplayConfig(Section):
    """The config keys that `make_buffer` and `start_replay_actors` read."""

    buffer_size: Count = 50_000
    """The rows that are kept for each policy, over all shards."""
    learning_starts: CountOrZero = 1000
    """The rows that a policy's buffer must have had before it learns."""
    training_intensity: Positive | None = None
    """Steps replayed for each one sampled. Unset, a synchronous plan replays one batch a round,
    and an asynchronous one all it can."""
    prioritized_replay: bool = True
    """Draws rows by the size of their last error."""
    prioritized_replay_alpha: NonNegative = 0.6
    """The power of a priority that a row's chance is in proportion to."""
    prioritized_replay_beta: Fraction = 0.4
    """How much of that bias the importance weights undo, at first."""
    beta_annealing_batches: CountOrZero = 0
    """The batches from one shard over which that rises to 1. With 0 it stays."""
    prioritized_replay_eps: Positive = 1e-6
    """Added to each error, so that every row can be drawn."""
    burn_in: Annotated[CountOrZero, Field(le=10_000)] = 8
    """With a [memory](memory.md#with-replay): the steps before a sequence that only warm it up."""
    hindsight: bool = False
    """Replays most rows with a goal that their episode [reached later](replay.md#hindsight)."""
    hindsight_goals: Size = 4
    """How many rows get such a goal for each one that keeps its own."""


class UpdatesConfig(Section):
    """The config keys that `target_updates` reads."""

    updates_per_replay: Size = 1
    """Batches that are drawn together and learned from in turn. With longer fragments to match,
    that is faster. Priorities and targets catch up after the last of them."""
    target_network_update_freq: CountOrZero = 500
    """Steps between updates of the target network: sampled ones, or in Ape-X trained ones. With 0,
    it follows every batch."""


def _check_policies(policies: Mapping[str, Any], targets_follow_each_batch: bool) -> None:
    if not policies:
        raise ConfigError(
            "No policy is trained, so nothing would be replayed. Set 'policies_to_train'."
        )
    for name, policy in policies.items():
        if type(policy).update_target is Policy.update_target and not policy.learns_from_replay:
            raise ConfigError(
                f"The policy {name!r} is a {type(policy).__name__}, which has no target network "
                "and so cannot learn from replay. Leave it out of 'policies_to_train', or give it "
                "a dataflow of its own, as examples/two_algorithms.py does."
            )
        tau = policy.config.get("tau")
        if tau is not None and (tau == 1 if targets_follow_each_batch else tau < _SMALL_TAU):
            when = "after every batch" if targets_follow_each_batch else "only now and then"
            warn_once(
                f"This plan updates target networks {when}, which does not suit the 'tau' of "
                f"{name!r}, {tau:g}. Set its 'tau', or 'target_network_update_freq'."
            )


def _buffer_settings(
    workers: WorkerSet, config: Config, policies: Collection[str] | None
) -> dict[str, Any]:
    chosen = OnPolicies(workers, policies).chosen_for_good("The replay buffer")
    config = {**config, **ReplayConfig.read(config)}
    _check_policies(chosen, config.get("target_network_update_freq") == 0)
    row_bytes = (least_observation_bytes(p.observation_layout.leaves) for p in chosen.values())
    check_replay_fits(config["buffer_size"], sum(row_bytes))
    others = {"training_intensity", "prioritized_replay", "hindsight_goals"}
    settings = {key: config[key] for key in ReplayConfig.fields_by_key().keys() - others}
    settings["hindsight"] = _hindsight(workers, config, chosen) if config["hindsight"] else None
    if not config["prioritized_replay"]:
        settings["prioritized_replay_alpha"] = 0
    return settings | {
        "replay_batch_size": config["train_batch_size"] * config.get("updates_per_replay", 1),
        "n_step": {name: policy.config.get("n_step", 1) for name, policy in chosen.items()},
        "gamma": {name: policy.config["gamma"] for name, policy in chosen.items()},
        "max_seq_len": {name: p.config["model"]["max_seq_len"] for name, p in chosen.items()},
    }


def _hindsight(workers: WorkerSet, config: Config, policies: Mapping[str, Any]) -> Hindsight:
    for name, policy in policies.items():
        if not {ACHIEVED, DESIRED} <= set(getattr(policy.observation_space, "spaces", ())):
            raise ConfigError(
                f"'hindsight' needs a Dict of observations with {ACHIEVED!r} and {DESIRED!r}, but "
                f"the policy {name!r} has {policy.observation_space}."
            )
        if policy.get_initial_state() or policy.config.get("clip_rewards"):
            raise ConfigError(
                "'hindsight' works neither with a memory nor with 'clip_rewards', since stored "
                "states and clipped rewards belong to the goal that an episode had."
            )
    hindsight = Hindsight(workers.local_worker().env_maker(), config["hindsight_goals"])
    hindsight.check_env()
    return hindsight


def target_updates(
    workers: WorkerSet,
    config: Config,
    policies: Collection[str] | None = None,
    by_steps_trained: bool = False,
) -> UpdateTargetNetwork:
    """Returns the `UpdateTargetNetwork` that a trainer's config describes."""
    settings = UpdatesConfig.read(config)
    steps = settings["target_network_update_freq"]
    repeats = 1 if steps else settings["updates_per_replay"]
    return UpdateTargetNetwork(workers, steps, by_steps_trained, policies, repeats=repeats)


def make_buffer(
    workers: WorkerSet,
    config: Config,
    policies: Collection[str] | None = None,
    kind: type[MultiAgentReplayBuffer] = MultiAgentReplayBuffer,
) -> MultiAgentReplayBuffer:
    """Returns the replay buffer that a trainer's config describes, for `policies`.

    It refuses a policy that has no target network, and a buffer that cannot fit in memory.
    """
    settings = _buffer_settings(workers, config, policies)
    return kind(**settings, seed=derive_seed(config["seed"], "replay"))


def start_replay_actors(
    workers: WorkerSet, config: Config, policies: Collection[str] | None, count: int, **more: Any
) -> list[Any]:
    """Starts `count` actors that share the buffer that `make_buffer` would make.

    Returns their handles. `more` holds further arguments of the buffer. They live on this node,
    are brought back as the workers are, and stop with the workers.
    """
    settings = _buffer_settings(workers, config, policies) | more | {"num_shards": count}
    links: list[ReplayLink] = []
    workers.local_worker().on_stop(lambda: stop_actors([link.actor for link in links]))
    for shard in range(count):
        seed = derive_seed(config["seed"], "replay", shard)
        links.append(ReplayLink(shard + 1, settings | {"seed": seed}, workers.remote_config))
    return [link.actor for link in links]
