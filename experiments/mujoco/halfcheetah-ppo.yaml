# The settings of CleanRL's ppo_continuous_action, with each batch from four environments.
halfcheetah-ppo:
  run: PPO
  env: HalfCheetah-v4
  stop:
    timesteps_total: 1_000_000
  config:
    compile: true
    num_envs_per_worker: 4
    train_batch_size: 2048
    sgd_minibatch_size: 64
    num_sgd_iter: 10
    lr: 3e-4
    lr_schedule: {type: linear, total_steps: 1_000_000}
    vf_loss_coeff: 0.25  # CleanRL's 0.5, since its value loss has a half in it.
    vf_clip_param: 0.2
    observation_filter: MeanStdFilter
    normalize_rewards: true
