# PPO's defaults. Compiling is asked for, since `auto` would stay eager for so short a run.
cartpole-ppo:
  run: PPO
  env: CartPole-v1
  stop:
    episode_reward_mean: 450
    timesteps_total: 150_000
  config:
    compile: true
