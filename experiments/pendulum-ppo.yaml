pendulum-ppo:
  run: PPO
  env: Pendulum-v1
  stop:
    episode_reward_mean: -250
    timesteps_total: 200_000
  config:
    gamma: 0.9
    sgd_minibatch_size: 128
    normalize_rewards: true
