"""A trainer's config: its own keys, and how all the sections become one checked dictionary."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import StrictBool, model_validator

from rollflow.core.errors import ConfigError, describe
from rollflow.core.settings import (
    Auto,
    Config,
    Count,
    Resources,
    Section,
    Sections,
    Size,
    WorkerCount,
    merged,
    refuse_unknown_keys,
)
from rollflow.execution.metric_ops import ReportingConfig
from rollflow.models.config import ModelConfig
from rollflow.offline.config import DataConfig, Place
from rollflow.policies.config import PolicyConfig
from rollflow.training.evaluation import EvaluationConfig
from rollflow.workers.config import RemoteConfig, SamplingConfig
from rollflow.workers.policy_specs import MULTIAGENT_DEFAULTS

# RLlib's keys that cannot change a result here. They are accepted, and a plan can read them.
INERT_KEYS = {
    "simple_optimizer": False,
    "log_level": "WARN",
    "log_sys_usage": False,
    "eager_tracing": False,
    "disable_env_checking": False,
    "collect_metrics_timeout": 180,
    "metrics_episode_collection_timeout_s": 180,
}

# RLlib's keys whose nearest spelling here would mislead.
_ADVICE = {
    "ignore_worker_failures": "Use 'recreate_failed_workers'.",
    "vtrace": "IMPALA and APPO always use V-trace, so leave it out.",
    "curiosity": "PPO, A2C, IMPALA, APPO, CPPO and VMPO take it. A plan can use Curiosity.",
    "horizon": "Give the environment a time limit, such as env_config's 'max_episode_steps'.",
    "use_gae": "GAE is always used. Set 'lambda' to 1 for plain returns.",
    "num_env_runners": "Use 'num_workers'.",
    "evaluation_num_episodes": "Use 'evaluation_duration'.",
    "cost_limit": "Use CPPO.",
    "exploration_config": "Use 'initial_epsilon', 'final_epsilon' and 'epsilon_timesteps'.",
    "replay_buffer_config": "Use 'buffer_size', 'learning_starts' and 'prioritized_replay'.",
}

PARENTS = dict.fromkeys(ModelConfig.fields_by_key(), "model")
"""The key that each nested key belongs under."""
PARENTS |= dict.fromkeys(MULTIAGENT_DEFAULTS, "multiagent")


class RunConfig(Section):
    """The environment, the workers and the sizes of a run."""

    env: Any = None
    """A Gymnasium id, a registered name, `module:Class`, a class, or a function of `env_config`."""
    num_workers: WorkerCount = 0
    """Ray actors that sample. With 0, this process samples and Ray is not started."""
    num_envs_per_worker: Size | Auto = "auto"
    """`auto` is 8 (with replay, 1), or as many as a vector environment has."""
    num_cpus_per_worker: Resources = 1
    """What each worker reserves on a shared Ray, and how many threads it may use."""
    num_cpus_for_driver: Resources | Auto = "auto"
    """What the trainer itself reserves under Tune. `auto` is 1, or 0 if only then a trial fits."""
    train_batch_size: Count = 2048
    """The fewest steps that are learned from at once. With replay, the rows of an update."""
    rollout_fragment_length: Count | Auto = "auto"
    """Steps per environment in one `sample()`. `auto` makes one round fill a batch."""
    run_folder: Place | None = None
    """Where [callbacks](best-policy.md#the-runs-folder) may write. The command line sets it, and
    under Tune it is the trial's folder."""
    checkpoint_trust: StrictBool | list[Any] = False
    """Further classes and modules that a restored checkpoint [may name](checkpoints.md#trust)."""
    record_order: Place | None = None
    """A file in which to [record the order](scaling.md#repeating-an-asynchronous-run) of the
    workers' answers."""
    replay_order: Place | None = None
    """A file that `record_order` has written. The run takes the answers in that order."""
    multiagent: dict[str, Any] | None = None
    """`policies`, `policy_mapping_fn`, `policies_to_train` and `count_steps_by`, for
    [many agents](multi-agent.md)."""

    @model_validator(mode="after")
    def _records_or_replays(self) -> "RunConfig":
        if self.record_order and self.replay_order:
            raise ValueError("Set 'record_order' or 'replay_order', not both.")
        return self


COMMON_SECTIONS: Sections = (
    RunConfig,
    RemoteConfig,
    SamplingConfig,
    DataConfig,
    PolicyConfig,
    ReportingConfig,
    EvaluationConfig,
)


def with_common_config(extra_config: Config) -> dict[str, Any]:
    """Returns the defaults of the keys that every trainer has, merged with `extra_config`."""
    config = _WithCommonDefaults(merged(resolve_config({}, {}, COMMON_SECTIONS), extra_config))
    config.extra = declared(extra_config)
    return config


class _WithCommonDefaults(dict[str, Any]):
    extra: Config


def declared(config: Config) -> dict[str, Any]:
    """Returns a copy of `config` without the defaults that `with_common_config` filled in.

    Those must not override a policy's own.
    """
    if not isinstance(config, _WithCommonDefaults):
        return merged(config, {})
    return merged(config.extra, _differences(config, with_common_config(config.extra)))


def _differences(config: Config, original: Config) -> dict[str, Any]:
    changed = {}
    for key, value in config.items():
        if isinstance(value, dict) and isinstance(original.get(key), dict):
            if inner := _differences(value, original[key]):
                changed[key] = inner
        elif key not in original or repr(value) != repr(original[key]):
            changed[key] = value
    return changed


def resolve_config(
    given: Config,
    defaults: Config,
    sections: Sections,
    *,
    allow_unknown: bool = False,
    also_known: Collection[str] = (),
) -> dict[str, Any]:
    """Returns every key, checked. A key is known if a section or `defaults` has it."""
    if not isinstance(given, Mapping):
        raise ConfigError(f"A config is a dictionary, not {describe(given)}.")
    if not allow_unknown:
        typed = [key for section in sections for key in section.fields_by_key()]
        known = [*typed, *defaults]
        for key in given.keys() - known:
            if key in _ADVICE:
                raise ConfigError(f"Unknown config key {key!r}. {_ADVICE[key]}")
            if key in PARENTS and key not in also_known:
                raise ConfigError(f"Unknown config key {key!r}. It belongs under {PARENTS[key]!r}.")
        refuse_unknown_keys(given, [*known, *INERT_KEYS, *also_known])
    config = merged(merged(INERT_KEYS, defaults), declared(given))
    for section in dict.fromkeys(sections):
        config.update(section.read(config))
    return config
