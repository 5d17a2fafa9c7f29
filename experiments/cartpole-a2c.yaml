cartpole-a2c:
  run: A2C
  env: CartPole-v1
  stop:
    episode_reward_mean: 400
    timesteps_total: 400_000
  config:
    lr: 3e-3
    entropy_coeff: 0
    normalize_rewards: true
