"""Environments of tensors in each convention, and NumPy ones with the same dynamics."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from rollflow.envs import CountingEnv
from rollflow.envs.torch import PureEnv, TensorCartPole

FIRST_STATES = np.random.default_rng(0).uniform(-0.05, 0.05, (16, 4)).astype(np.float32)
TIME_LIMIT = 15


class RepeatingCartPole(TensorCartPole):
    """Each environment's episodes all start alike."""

    def __init__(self, config):
        super().__init__(config)
        self.time_limit = TIME_LIMIT

    def initial_state(self, count, generator):
        motion = torch.tensor(FIRST_STATES[: self.num_envs]).repeat(count // self.num_envs, 1)
        return motion.to(self.device), torch.zeros(count, dtype=torch.int64, device=self.device)


class GymnasiumsRepeatingCartPole(gymnasium.Wrapper):
    def __init__(self, config):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=TIME_LIMIT))
        self.first = FIRST_STATES[config.vector_index]

    def reset(self, **options):
        super().reset(**options)
        self.unwrapped.state = self.first.astype(float)
        return self.first, {}


class SteppedCartPole(TensorCartPole):
    def step(self, actions):
        return super().step(actions)


class TensorPendulum(PureEnv):
    def __init__(self, config):
        super().__init__(config, spaces.Box(-8, 8, (3,)), spaces.Box(-2, 2, (1,)))

    def initial_state(self, count, generator):
        angle = 6 * torch.rand(count, generator=generator, device=self.device) - 3
        return {"angle": angle, "spin": 0 * angle, "steps": 0 * angle}

    def transition(self, state, actions):
        spin = (state["spin"] + 0.75 * state["angle"].sin() + 0.15 * actions[:, 0]).clamp(-8, 8)
        state = {"angle": state["angle"] + 0.05 * spin, "spin": spin, "steps": state["steps"] + 1}
        return state, state["angle"].cos() + actions[:, 0], spin > 99, state["steps"] >= 11

    def observe(self, state):
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["spin"]], 1)


class Counting(CountingEnv):
    """The episodes of odd environments are truncated. The reward shows the action."""

    def __init__(self, index):
        super().__init__({"length": 3 + index, "truncate": index % 2 == 1})

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        return obs, reward + 10 * action, terminated, truncated, {}


def counting(mode, count=4):
    return SyncVectorEnv([lambda i=i: Counting(i) for i in range(count)], autoreset_mode=mode)


class WithTensors(VectorEnv):
    """Gymnasium's interface. It returns the same tensors at every step, as simulators do."""

    def __init__(self, mode):
        self.inner, self.metadata = counting(mode), {"autoreset_mode": mode}
        self.num_envs = self.inner.num_envs
        self.single_observation_space = self.inner.single_observation_space
        self.single_action_space = self.inner.single_action_space
        self.obs, self.rewards = torch.zeros(self.num_envs, 2), torch.zeros(self.num_envs)
        self.flags = torch.zeros(2, self.num_envs, dtype=torch.bool)

    def reset(self, *, seed=None, options=None):
        options = options and {"reset_mask": options["reset_mask"].numpy()}
        return self.obs.copy_(torch.tensor(self.inner.reset(seed=seed, options=options)[0])), {}

    def step(self, actions):
        obs, rewards, *flags, infos = self.inner.step(actions.numpy())
        actions.fill_(-1)
        for own, array in zip(
            (self.obs, self.rewards, self.flags), (obs, rewards, flags), strict=True
        ):
            own.copy_(torch.tensor(np.array(array)))
        last = [x if x is None else torch.tensor(x) for x in infos.get("final_obs", ())]
        return self.obs, self.rewards, *self.flags, {"final_obs": last} if last else {}


def for_all_rows(last, obs):
    """The rows of episodes that go on hold nonsense, which nothing may read."""
    return torch.stack([x if x is not None else torch.nan * obs[0] for x in last])


class LikeManiSkill(WithTensors):
    auto_reset = True

    def __init__(self):
        super().__init__(AutoresetMode.SAME_STEP)
        self.metadata = {}

    def step(self, actions):
        *results, infos = super().step(actions)
        if infos:
            last, ended = for_all_rows(infos["final_obs"], self.obs), self.flags.any(0)
            infos = {"final_observation": last, "_final_observation": ended, "final_info": {}}
        return *results, infos


class LikeIsaacLab(gymnasium.Env):
    """With a `critic` group, and with `cfg` as its settings. Its `extras` outlast their step."""

    def __init__(self, **cfg):
        self.inner, self.cfg = WithTensors(AutoresetMode.SAME_STEP), SimpleNamespace(**cfg)
        self.num_envs, self.extras = self.inner.num_envs, {"log": {"speed": torch.tensor(1.0)}}
        groups = dict.fromkeys(["policy", "critic"], self.inner.single_observation_space)
        self.single_observation_space = spaces.Dict(groups)
        self.single_action_space = self.inner.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.groups(self.inner.reset(seed=seed)[0]), self.extras

    def step(self, action):
        obs, *results, infos = self.inner.step(action)
        if infos and getattr(self.cfg, "compute_final_obs", False):
            self.extras["final_obs"] = self.groups(for_all_rows(infos["final_obs"], obs))
        return self.groups(obs), *results, self.extras

    def groups(self, obs):
        return {"policy": obs, "critic": 2 * obs}


def isaac_lab(**cfg):
    return lambda config: gymnasium.wrappers.OrderEnforcing(LikeIsaacLab(**cfg))
