"""The default configs of RLlib 1.13."""

from typing import Any

from rollflow.core.settings import Config, merged
from rollflow.rllib.callbacks import DefaultCallbacks

UNSET = -1
"""The value of a deprecated key that has not been given."""

# fmt: off
MODEL_DEFAULTS: dict[str, Any] = {
    "fcnet_hiddens": [256, 256], "fcnet_activation": "tanh",
    "conv_filters": None, "conv_activation": "relu",
    "post_fcnet_hiddens": [], "post_fcnet_activation": "relu",
    "free_log_std": False, "no_final_linear": False, "vf_share_layers": True,
    "use_lstm": False, "max_seq_len": 20, "lstm_cell_size": 256, "_time_major": False,
    "lstm_use_prev_action": False, "lstm_use_prev_reward": False,
    "lstm_use_prev_action_reward": UNSET,
    "use_attention": False, "attention_num_transformer_units": 1, "attention_dim": 64,
    "attention_num_heads": 1, "attention_head_dim": 32, "attention_position_wise_mlp_dim": 32,
    "attention_memory_inference": 50, "attention_memory_training": 50,
    "attention_init_gru_gate_bias": 2.0,
    "attention_use_n_prev_actions": 0, "attention_use_n_prev_rewards": 0,
    "framestack": True, "dim": 84, "grayscale": False, "zero_mean": True,
    "custom_model": None, "custom_model_config": {}, "custom_action_dist": None,
    "custom_preprocessor": None, "_use_default_native_models": False,
    "_disable_preprocessor_api": False, "_disable_action_flattening": False,
}

COMMON_CONFIG: dict[str, Any] = {
    # Sampling.
    "num_workers": 2, "num_envs_per_worker": 1, "create_env_on_driver": False,
    "rollout_fragment_length": 200, "batch_mode": "truncate_episodes", "fake_sampler": False,
    "sample_async": False, "sample_collector": None, "compress_observations": False,
    "observation_filter": "NoFilter", "synchronize_filters": True,
    "explore": True, "exploration_config": {"type": "StochasticSampling"},
    "callbacks": DefaultCallbacks, "seed": None,
    "multiagent": {
        "policies": {}, "policy_mapping_fn": None, "policies_to_train": None,
        "policy_map_capacity": 100, "policy_map_cache": None, "observation_fn": None,
        "replay_mode": "independent", "count_steps_by": "env_steps",
    },
    # The environment.
    "env": None, "env_config": {}, "observation_space": None, "action_space": None,
    "horizon": None, "soft_horizon": False, "no_done_at_end": False, "env_task_fn": None,
    "remote_worker_envs": False, "remote_env_batch_wait_ms": 0, "disable_env_checking": False,
    "render_env": False, "record_env": False, "monitor": UNSET, "preprocessor_pref": "deepmind",
    "clip_rewards": None, "normalize_actions": True, "clip_actions": False,
    # Learning.
    "gamma": 0.99, "lr": 1e-4, "train_batch_size": 200, "model": MODEL_DEFAULTS, "optimizer": {},
    "framework": "tf", "eager_tracing": False, "eager_max_retraces": 20, "simple_optimizer": UNSET,
    "tf_session_args": {}, "local_tf_session_args": {},
    "_tf_policy_handles_more_than_one_loss": False, "_disable_preprocessor_api": False,
    "_disable_action_flattening": False, "_disable_execution_plan_api": False,
    # Evaluation.
    "evaluation_interval": None, "evaluation_duration": 10, "evaluation_duration_unit": "episodes",
    "evaluation_num_episodes": UNSET, "evaluation_parallel_to_training": False,
    "in_evaluation": False, "evaluation_config": {}, "evaluation_num_workers": 0,
    "custom_eval_function": None, "always_attach_evaluation_results": False,
    # Reporting.
    "timesteps_per_iteration": 0, "min_time_s_per_reporting": None, "min_iter_time_s": UNSET,
    "min_train_timesteps_per_reporting": None, "min_sample_timesteps_per_reporting": None,
    "metrics_num_episodes_for_smoothing": 100, "metrics_smoothing_episodes": UNSET,
    "metrics_episode_collection_timeout_s": 180, "collect_metrics_timeout": UNSET,
    "keep_per_episode_custom_metrics": False,
    "log_level": "WARN", "log_sys_usage": True, "logger_config": None,
    # Resources and failures.
    "num_gpus": 0, "_fake_gpus": False, "num_gpus_per_worker": 0, "num_cpus_per_worker": 1,
    "num_cpus_for_driver": 1, "custom_resources_per_worker": {}, "placement_strategy": "PACK",
    "extra_python_environs_for_driver": {}, "extra_python_environs_for_worker": {},
    "ignore_worker_failures": False, "recreate_failed_workers": False,
    # Logged data.
    "input": "sampler", "input_config": {}, "actions_in_input_normalized": False,
    "input_evaluation": ["is", "wis"], "postprocess_inputs": False, "shuffle_buffer_size": 0,
    "output": None, "output_config": {}, "output_compress_columns": ["obs", "new_obs"],
    "output_max_file_size": 64 * 2**20,
}


def with_common_config(extra_config: Config) -> dict[str, Any]:
    """Returns the keys that every trainer has, with `extra_config` laid over them."""
    return merged(COMMON_CONFIG, extra_config)


_LOOP = {"_disable_execution_plan_api": True}
_ACTOR_CRITIC = {
    "lr_schedule": None, "vf_loss_coeff": 0.5, "entropy_coeff": 0.01,
    "entropy_coeff_schedule": None, "grad_clip": 40.0,
}
_GAE = {"use_critic": True, "use_gae": True, "lambda": 1.0}
_PRIORITIES = {
    "prioritized_replay_alpha": 0.6, "prioritized_replay_beta": 0.4, "prioritized_replay_eps": 1e-6,
}
_REPLAY = {
    "num_workers": 0, "min_time_s_per_reporting": 1, "timesteps_per_iteration": 1000,
    "buffer_size": UNSET, "store_buffer_in_checkpoints": False,
}
_CONTINUOUS = _REPLAY | _PRIORITIES | {
    "rollout_fragment_length": 1, "train_batch_size": 256, "n_step": 1, "learning_starts": 1500,
    "training_intensity": None, "target_network_update_freq": 0, "grad_clip": None,
    "worker_side_prioritization": False,
}
_SAC_MODEL: dict[str, Any] = {
    "fcnet_hiddens": [256, 256], "fcnet_activation": "relu", "post_fcnet_hiddens": [],
    "post_fcnet_activation": None, "custom_model": None, "custom_model_config": {},
}

PG = with_common_config(_LOOP | {"num_workers": 0, "lr": 4e-4, "_disable_preprocessor_api": True})
A3C = with_common_config(_LOOP | _ACTOR_CRITIC | _GAE | {
    "rollout_fragment_length": 10, "sample_async": True, "min_time_s_per_reporting": 5,
})
A2C = merged(A3C, {
    "rollout_fragment_length": 20, "sample_async": False, "min_time_s_per_reporting": 10,
    "microbatch_size": None,
})
PPO = with_common_config(_LOOP | _ACTOR_CRITIC | _GAE | {
    "lr": 5e-5, "train_batch_size": 4000, "sgd_minibatch_size": 128, "num_sgd_iter": 30,
    "shuffle_sequences": True, "clip_param": 0.3, "vf_clip_param": 10.0, "kl_coeff": 0.2,
    "kl_target": 0.01, "vf_loss_coeff": 1.0, "entropy_coeff": 0.0, "grad_clip": None,
    "model": {"vf_share_layers": False}, "evaluation_interval": 0,
})
DDPPO = merged(PPO, {
    "framework": "torch", "num_gpus_per_worker": 1, "num_envs_per_worker": 5,
    "rollout_fragment_length": 100, "train_batch_size": UNSET, "sgd_minibatch_size": 50,
    "num_sgd_iter": 10, "kl_coeff": 0.0, "kl_target": 0.0, "evaluation_interval": None,
    "keep_local_weights_in_sync": True, "torch_distributed_backend": "gloo",
})
IMPALA = with_common_config(_ACTOR_CRITIC | {
    "rollout_fragment_length": 50, "train_batch_size": 500, "lr": 5e-4, "num_gpus": 1,
    "min_time_s_per_reporting": 10, "vtrace": True, "vtrace_drop_last_ts": True,
    "vtrace_clip_rho_threshold": 1.0, "vtrace_clip_pg_rho_threshold": 1.0,
    "num_multi_gpu_tower_stacks": 1, "num_data_loader_buffers": UNSET, "minibatch_buffer_size": 1,
    "num_sgd_iter": 1, "replay_proportion": 0.0, "replay_buffer_num_slots": 0,
    "learner_queue_size": 16, "learner_queue_timeout": 300, "broadcast_interval": 1,
    "max_sample_requests_in_flight_per_worker": 2, "num_aggregation_workers": 0,
    "opt_type": "adam", "decay": 0.99, "momentum": 0.0, "epsilon": 0.1,
    "_separate_vf_optimizer": False, "_lr_vf": 5e-4, "after_train_step": None,
})
APPO = merged(IMPALA, _GAE | {
    "num_gpus": 0, "replay_buffer_num_slots": 100, "clip_param": 0.4,
    "use_kl_loss": False, "kl_coeff": 1.0, "kl_target": 0.01,
})
_Q_LEARNING = with_common_config(_LOOP | _REPLAY | dict.fromkeys(_PRIORITIES, UNSET) | {
    "rollout_fragment_length": 4, "train_batch_size": 32, "lr": 5e-4, "lr_schedule": None,
    "adam_epsilon": 1e-8, "grad_clip": 40, "target_network_update_freq": 500,
    "exploration_config": {
        "type": "EpsilonGreedy", "initial_epsilon": 1.0, "final_epsilon": 0.02,
        "epsilon_timesteps": 10_000,
    },
    "evaluation_config": {"explore": False},
    "prioritized_replay": UNSET, "learning_starts": UNSET, "replay_batch_size": UNSET,
    "replay_sequence_length": UNSET,
})
_BUFFER = {
    "_enable_replay_buffer_api": True, "type": "MultiAgentReplayBuffer", "capacity": 50_000,
    "replay_sequence_length": 1,
}
SIMPLE_Q = _Q_LEARNING | {
    "replay_buffer_config": _BUFFER | {"learning_starts": 1000, "replay_batch_size": 32},
}
DQN = merged(_Q_LEARNING, {
    "replay_buffer_config": _BUFFER | _PRIORITIES | {"type": "MultiAgentPrioritizedReplayBuffer"},
    "num_atoms": 1, "v_min": -10.0, "v_max": 10.0, "noisy": False, "sigma0": 0.5, "dueling": True,
    "hiddens": [256], "double_q": True, "n_step": 1, "before_learn_on_batch": None,
    "training_intensity": None, "worker_side_prioritization": False,
})
_OLD_BUFFER = _BUFFER | _PRIORITIES | {"_enable_replay_buffer_api": False}
APEX = merged(DQN, {
    "num_workers": 32, "num_gpus": 1, "rollout_fragment_length": 50, "train_batch_size": 512,
    "optimizer": {"max_weight_sync_delay": 400, "num_replay_buffer_shards": 4, "debug": False},
    "exploration_config": DQN["exploration_config"] | {"type": "PerWorkerEpsilonGreedy"},
    "min_time_s_per_reporting": 30, "timesteps_per_iteration": 25_000, "n_step": 3,
    "target_network_update_freq": 500_000, "learning_starts": 50_000, "training_intensity": 1,
    "worker_side_prioritization": True, "replay_buffer_shards_colocated_with_driver": True,
    "replay_buffer_config": _OLD_BUFFER | {
        "capacity": 2_000_000, "no_local_replay_buffer": True, "replay_batch_size": 32,
    },
})
R2D2 = merged(DQN, {
    "num_workers": 2, "batch_mode": "complete_episodes", "gamma": 0.997, "lr": 1e-4,
    "adam_epsilon": 1e-3, "train_batch_size": 1280, "target_network_update_freq": 2500,
    "zero_init_states": True, "burn_in": 0, "use_h_function": True, "h_function_epsilon": 1e-3,
    "_disable_execution_plan_api": False,
    "replay_buffer_config": _OLD_BUFFER | {
        "capacity": 100_000, "prioritized_replay": False, "replay_sequence_length": UNSET,
    },
})
DDPG = with_common_config(_CONTINUOUS | {
    "exploration_config": {
        "type": "OrnsteinUhlenbeckNoise", "random_timesteps": 1000, "ou_base_scale": 0.1,
        "ou_theta": 0.15, "ou_sigma": 0.2, "initial_scale": 1.0, "final_scale": 0.02,
        "scale_timesteps": 10_000,
    },
    "evaluation_config": {"explore": False}, "prioritized_replay": True,
    "replay_buffer_config": {"type": "MultiAgentReplayBuffer", "capacity": 50_000},
    "twin_q": False, "policy_delay": 1, "smooth_target_policy": False, "target_noise": 0.2,
    "target_noise_clip": 0.5, "use_state_preprocessor": False,
    "actor_hiddens": [400, 300], "actor_hidden_activation": "relu", "actor_lr": 1e-3,
    "critic_hiddens": [400, 300], "critic_hidden_activation": "relu", "critic_lr": 1e-3,
    "tau": 0.002, "use_huber": False, "huber_threshold": 1.0, "l2_reg": 1e-6,
})
TD3 = merged(DDPG, {
    "exploration_config": {
        "type": "GaussianNoise", "random_timesteps": 10_000, "stddev": 0.1, "initial_scale": 1.0,
        "final_scale": 1.0, "scale_timesteps": 1,
    },
    "twin_q": True, "policy_delay": 2, "smooth_target_policy": True, "tau": 0.005, "l2_reg": 0.0,
    "train_batch_size": 100, "buffer_size": 1_000_000, "prioritized_replay": False,
    "learning_starts": 10_000, "clip_rewards": False,
})
SAC = with_common_config(_LOOP | _CONTINUOUS | {
    "timesteps_per_iteration": 100, "twin_q": True, "tau": 0.005, "initial_alpha": 1.0,
    "target_entropy": "auto", "Q_model": _SAC_MODEL, "policy_model": _SAC_MODEL,
    "optimization": {
        "actor_learning_rate": 3e-4, "critic_learning_rate": 3e-4, "entropy_learning_rate": 3e-4,
    },
    "prioritized_replay": False, "replay_buffer_config": {
        "_enable_replay_buffer_api": False, "type": "MultiAgentReplayBuffer", "capacity": 1_000_000,
    },
    "use_state_preprocessor": UNSET, "_deterministic_loss": False, "_use_beta_distribution": False,
})
CQL = merged(SAC, {
    "bc_iters": 20_000, "temperature": 1.0, "num_actions": 10, "min_q_weight": 5.0,
    "lagrangian": False, "lagrangian_thresh": 5.0, "input_evaluation": [],
    "min_train_timesteps_per_reporting": 100, "min_sample_timesteps_per_reporting": 0,
    "timesteps_per_iteration": UNSET,
})
MARWIL = with_common_config(_LOOP | {
    "num_workers": 0, "train_batch_size": 2000, "postprocess_inputs": True, "use_gae": True,
    "beta": 1.0, "vf_coeff": 1.0, "grad_clip": None, "bc_logstd_coeff": 0.0,
    "moving_average_sqd_adv_norm_update_rate": 1e-8, "moving_average_sqd_adv_norm_start": 100.0,
    "replay_buffer_size": 10_000, "learning_starts": 0,
})
BC = merged(MARWIL, {"beta": 0.0, "input_evaluation": [], "postprocess_inputs": False})

BY_ALGORITHM = {
    "PG": PG, "A2C": A2C, "A3C": A3C, "PPO": PPO, "DDPPO": DDPPO, "APPO": APPO, "IMPALA": IMPALA,
    "SimpleQ": SIMPLE_Q, "DQN": DQN, "APEX": APEX, "R2D2": R2D2, "DDPG": DDPG, "TD3": TD3,
    "SAC": SAC, "BC": BC, "MARWIL": MARWIL, "CQL": CQL,
}
# fmt: on
