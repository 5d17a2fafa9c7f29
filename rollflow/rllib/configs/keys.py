"""What becomes of each of RLlib's keys: it takes effect, changes nothing here, or is refused.

A nested key has a dot, as in `model.use_lstm`. The manual's table is made from these lists.
"""

from collections.abc import Iterator
from typing import Any

from rollflow.core.errors import ConfigError, brief, describe, suggest
from rollflow.core.settings import Config
from rollflow.rllib.configs.defaults import BY_ALGORITHM, MODEL_DEFAULTS, UNSET


def _under(parent: str, keys: str) -> list[str]:
    return [f"{parent}.{key}" for key in keys.split()]


_AS_IN_RLLIB = [
    *"""
    num_workers num_envs_per_worker rollout_fragment_length batch_mode fake_sampler explore
    callbacks seed env env_config observation_space action_space soft_horizon env_task_fn
    remote_worker_envs render_env clip_rewards normalize_actions gamma lr lr_schedule
    train_batch_size grad_clip _disable_preprocessor_api _disable_action_flattening
    evaluation_interval evaluation_num_episodes evaluation_num_workers in_evaluation
    evaluation_parallel_to_training custom_eval_function always_attach_evaluation_results
    timesteps_per_iteration min_time_s_per_reporting min_iter_time_s
    min_train_timesteps_per_reporting min_sample_timesteps_per_reporting
    metrics_num_episodes_for_smoothing metrics_smoothing_episodes keep_per_episode_custom_metrics
    logger_config num_gpus _fake_gpus num_gpus_per_worker num_cpus_per_worker placement_strategy
    extra_python_environs_for_driver extra_python_environs_for_worker recreate_failed_workers
    input input_config actions_in_input_normalized output output_max_file_size
    use_critic use_gae lambda vf_loss_coeff entropy_coeff entropy_coeff_schedule microbatch_size
    sgd_minibatch_size num_sgd_iter shuffle_sequences clip_param vf_clip_param kl_coeff kl_target
    use_kl_loss vtrace vtrace_drop_last_ts vtrace_clip_rho_threshold vtrace_clip_pg_rho_threshold
    num_multi_gpu_tower_stacks num_data_loader_buffers replay_proportion replay_buffer_num_slots
    learner_queue_size broadcast_interval max_sample_requests_in_flight_per_worker
    num_aggregation_workers opt_type decay epsilon _separate_vf_optimizer _lr_vf after_train_step
    adam_epsilon target_network_update_freq buffer_size learning_starts prioritized_replay
    prioritized_replay_alpha prioritized_replay_beta prioritized_replay_eps training_intensity
    worker_side_prioritization before_learn_on_batch num_atoms v_min v_max sigma0 dueling hiddens
    double_q zero_init_states burn_in use_h_function h_function_epsilon twin_q policy_delay tau
    smooth_target_policy target_noise target_noise_clip actor_hiddens actor_hidden_activation
    actor_lr critic_hiddens critic_hidden_activation critic_lr use_huber huber_threshold l2_reg
    initial_alpha target_entropy bc_iters temperature num_actions min_q_weight lagrangian
    lagrangian_thresh beta vf_coeff moving_average_sqd_adv_norm_update_rate
    moving_average_sqd_adv_norm_start replay_buffer_size
    """.split(),
    *_under(
        "model",
        """
        fcnet_hiddens fcnet_activation conv_filters post_fcnet_hiddens post_fcnet_activation
        free_log_std vf_share_layers max_seq_len lstm_cell_size lstm_use_prev_action
        lstm_use_prev_reward lstm_use_prev_action_reward attention_num_transformer_units
        attention_dim attention_num_heads attention_memory_inference attention_init_gru_gate_bias
        attention_use_n_prev_actions attention_use_n_prev_rewards framestack dim custom_model
        custom_model_config custom_action_dist custom_preprocessor _disable_preprocessor_api
        _disable_action_flattening
        """,
    ),
    *_under("multiagent", "policies policy_mapping_fn policies_to_train"),
    *_under("optimizer", "max_weight_sync_delay num_replay_buffer_shards"),
    *_under("optimization", "actor_learning_rate critic_learning_rate entropy_learning_rate"),
    *_under(
        "replay_buffer_config",
        """
        type capacity learning_starts prioritized_replay prioritized_replay_alpha
        prioritized_replay_beta prioritized_replay_eps _enable_replay_buffer_api
        """,
    ),
    *_under(
        "exploration_config",
        """
        type initial_epsilon final_epsilon epsilon_timesteps warmup_timesteps temperature
        random_timesteps stddev ou_base_scale ou_theta ou_sigma initial_scale final_scale
        scale_timesteps
        """,
    ),
]

TAKES_EFFECT = dict.fromkeys(_AS_IN_RLLIB, "") | {
    "horizon": "It is a time limit, so the return is bootstrapped there.",
    "no_done_at_end": "The return is bootstrapped from the episode's last observation.",
    "framework": "`tf` and `tfe` mean `tf2`. There are no TensorFlow 1 graphs.",
    "observation_filter": "The policy applies it, so batches hold unfiltered observations.",
    "record_env": "It writes GIFs of the episodes whose numbers are cubes.",
    "monitor": "It is the older name of `record_env`.",
    "ignore_worker_failures": "A failed worker is brought back.",
    "num_cpus_for_driver": "1 becomes 0 if only then a trial fits.",
    "evaluation_duration": "It is a number of episodes.",
    "evaluation_config": "It may change how the environment is made, and `explore`.",
    "input_evaluation": "It applies when `input` names a dataset.",
    "_disable_execution_plan_api": "It matters only to a trainer that defines both kinds of step.",
    "n_step": "The replay buffer applies it, so a return goes on into the next fragment.",
    "noisy": "The noise is on every dense layer, and not only on those of `hiddens`.",
    "policy_model": "It takes the keys of `model`.",
    "Q_model": "It takes the keys of `model` that describe dense layers.",
    "model.use_lstm": "Around a `custom_model`, it needs PyTorch.",
    "model.use_attention": "It is Rollflow's transformer, for the default model alone.",
    "model.attention_memory_training": "It must equal `attention_memory_inference`.",
    "model.no_final_linear": "It is for a `FullyConnectedNetwork` inside a model of your own.",
    "multiagent.count_steps_by": "It counts the train batch. A fragment is in environment steps.",
    "multiagent.observation_fn": "Its `episode` and `base_env` arguments are None.",
}

_NO_GRAPHS = "There are no TensorFlow 1 graphs, and losses are compiled where that is safe."
_OWN_BATCH = "A draw has `train_batch_size` rows."
_OWN_SEQUENCES = "With a memory, a sequence has `model.max_seq_len` steps and the burn-in."
_NO_WAIT = "Nothing waits for episodes, which come with the fragments."
_IN_MEMORY = "Only a policy added with `frozen=True` leaves memory, whenever it is not playing."

CHANGES_NOTHING = {
    "create_env_on_driver": "The driver makes its environment when that is first used.",
    "sample_async": "A worker samples when it is asked, and plans ask ahead.",
    "compress_observations": "Fragments go through shared memory, and replay stores a frame once.",
    "clip_actions": "Actions are always clipped for the environment.",
    "remote_env_batch_wait_ms": "All remote environments take each step together.",
    "disable_env_checking": "Observations and rewards are checked as they are sampled.",
    "eager_tracing": _NO_GRAPHS,
    "eager_max_retraces": _NO_GRAPHS,
    "tf_session_args": _NO_GRAPHS,
    "local_tf_session_args": _NO_GRAPHS,
    "_tf_policy_handles_more_than_one_loss": "A loss may always return a list, which is added up.",
    "simple_optimizer": "There is one SGD loop, for any number of devices.",
    "metrics_episode_collection_timeout_s": _NO_WAIT,
    "collect_metrics_timeout": _NO_WAIT,
    "log_level": "Notices go to the logger `rollflow`.",
    "log_sys_usage": "Results have no figures about the machine.",
    "postprocess_inputs": "Logged data is always postprocessed.",
    "shuffle_buffer_size": "Files are read in a new order in each pass, and replay mixes the rows.",
    "output_compress_columns": "Columns are written as plain JSON, which RLlib reads too.",
    "keep_local_weights_in_sync": "The driver always has the workers' weights.",
    "torch_distributed_backend": "It is NCCL on GPUs, and Gloo on CPUs.",
    "learner_queue_timeout": "The learner waits for a batch for as long as it takes.",
    "store_buffer_in_checkpoints": "A checkpoint always holds the buffer.",
    "replay_buffer_shards_colocated_with_driver": "The shards are always on the driver's node.",
    "replay_batch_size": _OWN_BATCH,
    "replay_sequence_length": _OWN_SEQUENCES,
    "replay_buffer_config.replay_batch_size": _OWN_BATCH,
    "replay_buffer_config.replay_sequence_length": _OWN_SEQUENCES,
    "replay_buffer_config.no_local_replay_buffer": "A buffer is made only when a plan uses it.",
    "optimizer.debug": "A shard's statistics are always the same ones.",
    "multiagent.policy_map_capacity": _IN_MEMORY,
    "multiagent.policy_map_cache": _IN_MEMORY,
    "model._use_default_native_models": "There is one default model for both frameworks.",
}

_WRAP = "Only Atari is preprocessed, as DeepMind did. Wrap the environment for anything else."
_OWN_TRANSFORMER = "The transformer's sizes follow from `attention_dim`. Write a `custom_model`."

REFUSED = {
    "sample_collector": "Rows are stored in arrays, by no class that can be replaced.",
    "synchronize_filters": "A filter belongs to the policy, and travels with its weights.",
    "preprocessor_pref": _WRAP,
    "evaluation_duration_unit": "Evaluation plays whole episodes. Give a number of those.",
    "custom_resources_per_worker": "Workers reserve only CPUs and GPUs.",
    "output_config": "To write more than the standard columns, use `WriteDataset` in a plan.",
    "minibatch_buffer_size": "A batch's epochs run in one go. Set `num_sgd_iter`.",
    "momentum": "The built-in RMSProp has none. Give the policy an `optimizer_fn`.",
    "use_state_preprocessor": "Actor and critics have layers of their own, by their `hiddens`.",
    "_deterministic_loss": "It is for RLlib's own tests.",
    "_use_beta_distribution": "SAC's actions come from a squashed Gaussian.",
    "bc_logstd_coeff": "The loss has no such term. Subclass the policy and add it.",
    "multiagent.replay_mode": "Each policy's rows are drawn independently.",
    "model.conv_activation": "The default convolutions use ReLU. Write a `custom_model`.",
    "model._time_major": "A model gets its sequences one after another. Transpose in `forward`.",
    "model.attention_head_dim": _OWN_TRANSFORMER,
    "model.attention_position_wise_mlp_dim": _OWN_TRANSFORMER,
    "model.grayscale": _WRAP,
    "model.zero_mean": _WRAP,
}
"""These may be given only with RLlib's default value."""

_ONE_STEP = (0, 1), "The transformer takes the last step's alone."
ONLY_VALUES: dict[str, tuple[tuple[Any, ...], str]] = {
    "observation_filter": (
        ("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"),
        "For a filter of your own, wrap the environment.",
    ),
    "exploration_config.type": (
        (
            "StochasticSampling",
            "EpsilonGreedy",
            "PerWorkerEpsilonGreedy",
            "SoftQ",
            "GaussianNoise",
            "OrnsteinUhlenbeckNoise",
        ),
        "For another rule, override the policy's make_exploration. For a bonus, see `curiosity`.",
    ),
    "replay_buffer_config.type": (
        ("MultiAgentReplayBuffer", "MultiAgentPrioritizedReplayBuffer"),
        "For a buffer of your own, write an execution_plan.",
    ),
    "model.attention_use_n_prev_actions": _ONE_STEP,
    "model.attention_use_n_prev_rewards": _ONE_STEP,
}
"""Keys that take effect with these values, and the advice for any other."""

OURS = """
    compile num_threads precision shard_batches normalize_rewards extra_columns transport
    worker_timeout_s max_worker_failures checkpoint_trust record_order replay_order curiosity
    init_checkpoint init_policy_id frozen_weights freeze_filter
""".split()
"""Rollflow's own keys that such a config may have too."""

_PARENTS = {key.partition(".")[0] for key in TAKES_EFFECT if "." in key}
_LISTED = {*TAKES_EFFECT, *CHANGES_NOTHING, *REFUSED}


def dotted(config: Config) -> Iterator[tuple[str, Any]]:
    """Yields each key and its value. Those of the nested sections come one by one, with a dot."""
    for key, value in config.items():
        if key not in _PARENTS:
            yield key, value
        elif isinstance(value, dict):
            yield from ((f"{key}.{name}", part) for name, part in value.items())
        elif value is not None:
            raise ConfigError(f"{key!r} must be a dictionary, not {describe(value)}.")


_DEFAULTS = [pair for config in BY_ALGORITHM.values() for pair in dotted(config)]


def refusal(key: str, value: Any) -> str | None:
    """Returns why this dotted key cannot have this value, or None if it can."""
    if key in REFUSED and value not in (default for name, default in _DEFAULTS if name == key):
        return f"{key!r} cannot be {brief(value)}. {REFUSED[key]}"
    if key in ONLY_VALUES and value not in (only := ONLY_VALUES[key])[0]:
        return f"{key!r} cannot be {brief(value)}, only one of {list(only[0])}. {only[1]}"
    if key == "evaluation_duration" and value == "auto":
        return f"{key!r} cannot be 'auto'. Give a number of episodes."
    return None


def check_keys(given: Config, defaults: Config | None) -> None:
    """Raises `ConfigError` for a refused value and, with `defaults`, for a key that they lack."""
    known = {*dict(dotted(defaults or {})), *OURS}
    known |= {key for key in _LISTED if "." in key and key.partition(".")[0] in (defaults or ())}
    for key, value in dotted(given):
        if reason := refusal(key, value):
            raise ConfigError(reason)
        if defaults is not None and key not in known and not key.startswith("optimizer."):
            hint = "This algorithm does not have it." if key in _LISTED else suggest(key, known)
            raise ConfigError(f"Unknown config key {key!r}. {hint}")
        if key in ("policy_model", "Q_model"):
            check_keys({"model": value}, {"model": MODEL_DEFAULTS})


def is_set(value: Any) -> bool:
    """Returns whether a deprecated key has been given."""
    return value is not None and value != UNSET
