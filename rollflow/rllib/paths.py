"""RLlib 1.x's module paths, and what each of their names stands for here.

Importing `rollflow.rllib.agents.ppo` makes a module from this table. Its names are imported when
they are first used, so that a program loads only the framework that it uses.
"""

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "rollflow.rllib"
NAMES: dict[str, dict[str, str]] = {}
"""For each path under the package, its names as `module:attribute`."""


def _add(paths: str, source: str, names: str) -> None:
    """Gives each of `paths` these names. `theirs=ours` is a name that differs in `source`."""
    source = PACKAGE + source if source.startswith(".") else source
    for path in paths.split():
        for parent in (path.rsplit(".", depth)[0] for depth in range(path.count(".") + 1)):
            NAMES.setdefault(parent.strip("~"), {})
        for name in names.split():
            theirs, _, ours = name.partition("=")
            NAMES[path.strip("~")][theirs] = f"{source}:{ours or theirs}"


def _algorithm(
    package: str, module: str, trainer: str, config: str, policy: str = "", files: str = ""
) -> None:
    both = f"agents.{package} agents.{package}.{module}"
    _add(both, ".trainers", trainer)
    _add(f"agents.{package}.{module}", ".configs.defaults", f"DEFAULT_CONFIG={config}")
    own = "DEFAULT_CONFIG" if package == module else f"{config}_DEFAULT_CONFIG"
    _add(both, ".configs.defaults", f"{own}={config} {config}_DEFAULT_CONFIG={config}")
    for framework in ("Torch", "TF") if policy else ():
        own_file = f"agents.{package}.{files or module}_{framework.lower()}_policy"
        _add(f"{both} {own_file}", ".policies.stock", f"{policy}{framework}Policy")
        _add(own_file, ".policies.building", "KLCoeffMixin ValueNetworkMixin")


# `~` is the package itself.
_add("~", ".trainers", "register_trainers")
_add("~", ".adapters.policy", "RLlibPolicy to_rllib")
_add("~", ".adapters.worker", "RLlibWorker adapt_workers")
_add("~", "rollflow.batches.sample_batch", "from_rllib")

_algorithm("pg", "pg", "PGTrainer", "PG", "PG")
_algorithm("a3c", "a3c", "A3CTrainer", "A3C", "A3C")
_algorithm("a3c", "a2c", "A2CTrainer", "A2C")
_algorithm("ppo", "ppo", "PPOTrainer", "PPO", "PPO")
_algorithm("ppo", "appo", "APPOTrainer", "APPO", "AsyncPPO")
_algorithm("ppo", "ddppo", "DDPPOTrainer", "DDPPO")
_algorithm("impala", "impala", "ImpalaTrainer", "IMPALA", "VTrace", "vtrace")
_algorithm("dqn", "dqn", "DQNTrainer", "DQN", "DQN")
_algorithm("dqn", "simple_q", "SimpleQTrainer", "SIMPLE_Q", "SimpleQ")
_algorithm("dqn", "apex", "ApexTrainer", "APEX")
_algorithm("dqn", "r2d2", "R2D2Trainer", "R2D2", "R2D2")
_algorithm("ddpg", "ddpg", "DDPGTrainer", "DDPG", "DDPG")
_algorithm("ddpg", "td3", "TD3Trainer", "TD3")
_algorithm("sac", "sac", "SACTrainer", "SAC", "SAC")
_algorithm("cql", "cql", "CQLTrainer", "CQL", "CQL")
_algorithm("marwil", "marwil", "MARWILTrainer", "MARWIL", "MARWIL")
_algorithm("marwil", "bc", "BCTrainer", "BC")
_add(
    "agents.ppo.ppo_tf_policy agents.ppo.ppo_torch_policy", ".policies.stock", "ppo_surrogate_loss"
)
_add("agents.a3c.a3c_tf_policy agents.a3c.a3c_torch_policy", ".policies.stock", "actor_critic_loss")
_add("agents.dqn.dqn_tf_policy agents.dqn.dqn_torch_policy", ".policies.stock", "build_q_losses")
_add(
    "agents.pg agents.pg.pg_tf_policy agents.pg.pg_torch_policy",
    ".policies.stock",
    "pg_tf_loss=pg_loss pg_torch_loss=pg_loss",
)
_add("agents.maml.maml_torch_policy", ".policies.building", "KLCoeffMixin")
_add("agents.ppo.ppo", "rollflow.execution", "UpdateKL")
_add("agents.impala.impala", "rollflow.execution", "BroadcastUpdateLearnerWeights")
_add("agents.dqn.dqn_torch_model", ".networks.torch", "DQNTorchModel=QModel")
_add("agents.dqn.distributional_q_tf_model", ".networks.keras", "DistributionalQTFModel=QModel")
_add("agents.dqn.dqn", ".operators", "calculate_rr_weights")
_add("agents.dqn.learner_thread", ".operators", "LearnerThread=ApexLearnerThread")
_add("agents agents.trainer", ".trainer", "Trainer")
_add("agents agents.trainer", ".configs.defaults", "with_common_config COMMON_CONFIG")
_add("agents.trainer_template", ".trainer", "build_trainer")
_add("agents.registry", ".trainers", "get_trainer_class get_agent_class=get_trainer_class")
_add("agents agents.callbacks", ".callbacks", "DefaultCallbacks MultiCallbacks")

for _path, _ours, _differing in (
    (
        "rollout_ops",
        "ParallelRollouts AsyncGradients ConcatBatches SelectExperiences StandardizeFields",
        "synchronous_parallel_sample standardize_fields",
    ),
    (
        "train_ops",
        "TrainOneStep MultiGPUTrainOneStep TrainTFMultiGPU ComputeGradients ApplyGradients "
        "AverageGradients UpdateTargetNetwork",
        "train_one_step multi_gpu_train_one_step=train_one_step",
    ),
    (
        "metric_ops",
        "OncePerTimeInterval",
        "StandardMetricsReporting CollectMetrics OncePerTimestepsElapsed",
    ),
    ("concurrency_ops", "Dequeue", "Concurrently Enqueue"),
    (
        "replay_ops",
        "StoreToReplayBuffer Replay SimpleReplayBuffer",
        "MixInReplay WaitUntilTimestepsElapsed",
    ),
    ("learner_thread", "", "LearnerThread"),
    ("multi_gpu_learner_thread", "", "MultiGPULearnerThread"),
    ("buffers.multi_agent_replay_buffer", "", "MultiAgentReplayBuffer ReplayActor"),
    ("replay_buffer", "", "LocalReplayBuffer=MultiAgentReplayBuffer ReplayActor"),
):
    _add(f"execution execution.{_path}", "rollflow.execution", _ours)
    _add(f"execution execution.{_path}", ".operators", _differing)
_add(
    "execution.common utils.metrics utils.metrics.learner_info",
    "rollflow.execution.common",
    """
    STEPS_SAMPLED_COUNTER STEPS_TRAINED_COUNTER AGENT_STEPS_SAMPLED_COUNTER LEARNER_INFO
    AGENT_STEPS_TRAINED_COUNTER STEPS_TRAINED_THIS_ITER_COUNTER NUM_TARGET_UPDATES SAMPLE_TIMER
    LAST_TARGET_UPDATE_TS LOAD_BATCH_TIMER LEARN_ON_BATCH_TIMER WORKER_UPDATE_TIMER GRAD_WAIT_TIMER
    APPLY_GRADS_TIMER COMPUTE_GRADS_TIMER SYNCH_WORKER_WEIGHTS_TIMER=WORKER_UPDATE_TIMER
    NUM_ENV_STEPS_SAMPLED=STEPS_SAMPLED_COUNTER NUM_ENV_STEPS_TRAINED=STEPS_TRAINED_COUNTER
    NUM_AGENT_STEPS_SAMPLED=AGENT_STEPS_SAMPLED_COUNTER _get_global_vars=get_global_vars
    NUM_AGENT_STEPS_TRAINED=AGENT_STEPS_TRAINED_COUNTER _get_shared_metrics=get_shared_metrics
    """,
)
_add(
    "execution.common",
    "rollflow.batches.sample_batch",
    "_check_sample_batch_type=check_sample_batch_type",
)

_add("~ policy policy.policy", ".policies.base", "Policy")
_add("policy.policy", "rollflow.workers", "PolicySpec")
_add("~ policy policy.torch_policy", ".policies.stock", "TorchPolicy")
_add("~ policy policy.tf_policy", ".policies.stock", "TFPolicy")
_add(
    "policy.torch_policy policy.tf_policy",
    ".policies.building",
    "LearningRateSchedule EntropyCoeffSchedule",
)
_add("policy policy.policy_template", ".policies.building", "build_policy_class")
_add("policy policy.torch_policy_template", ".policies.building", "build_torch_policy")
_add("policy policy.tf_policy_template", ".policies.building", "build_tf_policy")
_add("~ evaluation policy.sample_batch", ".sample_batch", "SampleBatch")
_add("evaluation policy.sample_batch", "rollflow.batches", "MultiAgentBatch DEFAULT_POLICY_ID")
_add("policy.view_requirement", ".networks.base", "ViewRequirement")
_add("policy.rnn_sequencing", ".networks.base", "add_time_dimension")

_add("models models.catalog", ".networks.catalog", "ModelCatalog")
_add("models models.catalog", ".configs.defaults", "MODEL_DEFAULTS")
_add("models models.modelv2", ".networks.base", "ModelV2")
_add("models.modelv2", ".preprocessors", "restore_original_dimensions")
_add(
    "models models.preprocessors", ".preprocessors", "Preprocessor NoPreprocessor get_preprocessor"
)
_add(
    "models.preprocessors",
    ".preprocessors",
    "OneHotPreprocessor=FlatteningPreprocessor "
    "DictFlatteningPreprocessor=FlatteningPreprocessor "
    "TupleFlatteningPreprocessor=FlatteningPreprocessor",
)
_add("models.repeated_values", ".spaces", "RepeatedValues")
_add(
    "models models.action_dist models.tf.tf_action_dist",
    ".networks.distributions",
    "ActionDistribution",
)
_add(
    "models.tf.tf_action_dist",
    ".networks.distributions",
    "TFActionDistribution Categorical DiagGaussian Deterministic MultiCategorical",
)
_add(
    "models.torch.torch_action_dist",
    ".networks.distributions",
    "TorchDistributionWrapper TorchCategorical=Categorical TorchDiagGaussian=DiagGaussian "
    "TorchDeterministic=Deterministic TorchMultiCategorical=MultiCategorical",
)
_add("models.torch.torch_modelv2", ".networks.torch", "TorchModelV2")
_add("models.torch.misc", ".networks.torch", "SlimFC SlimConv2d normc_initializer same_padding")
_add("models.utils", ".networks.torch", "get_activation_fn")
_add("models.tf models.tf.tf_modelv2", ".networks.keras", "TFModelV2")
_add("models.tf.misc", ".networks.keras", "normc_initializer")
for _path, _ours in (("models.torch", ".networks.torch"), ("models.tf", ".networks.keras")):
    _add(f"{_path}.fcnet", _ours, "FullyConnectedNetwork")
    _add(f"{_path}.visionnet", _ours, "VisionNetwork")
    _add(f"{_path}.recurrent_net", _ours, "RecurrentNetwork")

_add("~ evaluation evaluation.rollout_worker", ".workers", "RolloutWorker")
_add("evaluation.rollout_worker", "rollflow.workers", "get_global_worker")
_add("evaluation.worker_set", ".workers", "WorkerSet")
_add(
    "evaluation evaluation.metrics",
    ".workers",
    "collect_metrics collect_episodes summarize_episodes",
)
_add("evaluation.metrics", ".helpers", "get_learner_stats")
_add("evaluation evaluation.episode", ".callbacks", "Episode MultiAgentEpisode=Episode")
_add(
    "evaluation evaluation.postprocessing",
    ".sample_batch",
    "Postprocessing compute_advantages compute_gae_for_sample_batch discount_cumsum",
)
_add("evaluation evaluation.sample_batch_builder", ".sample_batch", "SampleBatchBuilder")

_add("~ env env.base_env", ".environments", "BaseEnv")
_add("~ env env.vector_env", ".environments", "VectorEnv")
_add("~ env env.multi_agent_env", ".environments", "MultiAgentEnv")
_add("env.multi_agent_env", ".environments", "make_multi_agent ENV_STATE")
_add("env env.env_context", ".environments", "EnvContext")
_add("env.apis.task_settable_env", ".environments", "TaskSettableEnv")
_add("env.apis.task_settable_env", "typing", "TaskType=Any")
_add(
    "env env.wrappers.pettingzoo_env",
    ".environments",
    "PettingZooEnv ParallelPettingZooEnv=PettingZooEnv",
)
_add("~ env env.external_env", "rollflow.envs", "ExternalEnv")
_add("env env.external_multi_agent_env", "rollflow.envs", "ExternalMultiAgentEnv")

for _path, _ours in (
    ("json_reader", "JsonReader"),
    ("json_writer", "JsonWriter"),
    ("io_context", "IOContext"),
    ("input_reader", "InputReader"),
    ("shuffled_input", "ShuffledInput"),
):
    _add(f"offline offline.{_path}", ".logged_data", _ours)

_add(
    "utils utils.annotations",
    ".helpers",
    "override PublicAPI=annotation DeveloperAPI=annotation ExperimentalAPI=annotation",
)
_add("utils.deprecation", ".helpers", "Deprecated=annotation")
_add("utils.deprecation", ".configs.defaults", "DEPRECATED_VALUE=UNSET")
_add("utils utils.framework", ".helpers", "try_import_tf try_import_torch")
_add("utils", ".helpers", "force_list")
_add("utils", "rollflow.core.settings", "merge_dicts=merged")
_add("utils utils.filter", ".helpers", "Filter")
_add(
    "utils utils.numpy",
    ".helpers",
    "convert_to_numpy one_hot softmax SMALL_NUMBER LARGE_INTEGER MIN_LOG_NN_OUTPUT "
    "MAX_LOG_NN_OUTPUT",
)
_add("utils utils.test_utils", ".helpers", "check check_learning_achieved framework_iterator")
_TORCH, _TF = "utils.torch_utils utils.torch_ops", "utils.tf_utils utils.tf_ops"
_add(
    f"{_TORCH} {_TF}", ".helpers", "explained_variance huber_loss l2_loss one_hot=one_hot_in_space"
)
_add(
    _TORCH,
    ".helpers",
    "FLOAT_MIN FLOAT_MAX convert_to_torch_tensor sequence_mask "
    "convert_to_non_torch_type=convert_to_numpy",
)
_add(_TORCH, ".policies.building", "apply_grad_clipping")
_add(_TF, ".helpers", "make_tf_callable")
_add("utils.sgd", "rollflow.batches.columns", "standardized")
_add("utils.sgd", "rollflow.execution", "do_minibatch_sgd")
_add(
    "policy.policy utils.metrics.learner_info evaluation.metrics",
    "rollflow.learning.statistics",
    "LEARNER_STATS_KEY",
)
_add("utils.metrics.learner_info", "rollflow.execution", "LearnerInfoBuilder")
_add("utils.timer", "rollflow.dataflow.metrics", "TimerStat=Timer")
_add("utils.actors", ".operators", "create_colocated_actors")
_add("utils.error", "rollflow.core.errors", "UnsupportedSpaceException=ConfigError")
_add("utils.spaces.repeated", ".spaces", "Repeated")
_add("utils.spaces.space_utils", ".spaces", "flatten_space")
_add(
    "utils.replay_buffers utils.replay_buffers.multi_agent_prioritized_replay_buffer",
    ".operators",
    "MultiAgentPrioritizedReplayBuffer=MultiAgentReplayBuffer",
)
_add("tune.logger", ".loggers", "Logger NoopLogger=Logger LegacyLoggerCallback")
_add("tune.logger", "ray.tune.logger", "pretty_print LoggerCallback")
_add("tune.utils.placement_groups", "ray.tune", "PlacementGroupFactory")
_add("tune", ".tuning", "run report get_trial_dir")
_add(
    "tune",
    "ray.tune",
    """
    grid_search choice uniform loguniform quniform randint randn sample_from with_parameters
    register_env register_trainable registry schedulers run_experiments CLIReporter Trainable
    Callback Stopper ExperimentAnalysis PlacementGroupFactory
    """,
)
_TYPES = """
    TensorType TensorStructType TensorShape ModelConfigDict TrainerConfigDict ResultDict PolicyID
    PartialTrainerConfigDict AgentID EnvID EpisodeID EnvType EnvConfigDict EnvCreator EnvObsType
    EnvActionType EnvInfoDict MultiAgentDict MultiEnvDict MultiAgentPolicyConfigDict ModelWeights
    ModelGradients ModelInputDict SampleBatchType LocalOptimizer GradInfoDict LearnerStatsDict
"""
_add("utils.typing utils.framework", "typing", " ".join(f"{name}=Any" for name in _TYPES.split()))


def look_up(path: str, name: str) -> Any:
    """Returns what a module of the table has under this name, which may be a submodule."""
    if source := NAMES[path].get(name):
        module, _, attribute = source.partition(":")
        return getattr(importlib.import_module(module), attribute)
    if (inner := f"{path}.{name}".lstrip(".")) in NAMES:
        return importlib.import_module(f"{PACKAGE}.{inner}")
    raise AttributeError(f"module {f'{PACKAGE}.{path}'.rstrip('.')!r} has no attribute {name!r}")


class _Modules:
    """Finds and makes the table's modules, for Python's import system."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_listed = name.startswith(f"{PACKAGE}.") and name.removeprefix(f"{PACKAGE}.") in NAMES
        return ModuleSpec(name, self, is_package=True) if is_listed else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.removeprefix(f"{PACKAGE}.")
        vars(module).update(__getattr__=functools.partial(look_up, path), __all__=[*NAMES[path]])


sys.meta_path.append(_Modules())
