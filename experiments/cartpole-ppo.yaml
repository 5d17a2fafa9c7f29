# PPO's defaults.
cartpole-ppo:
  run: PPO
  env: CartPole-v1
  stop:
    episode_reward_mean: 450
    timesteps_total: 150_000
