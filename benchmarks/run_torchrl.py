"""Times a PPO workload on TorchRL, compiled. Arguments: workload, seed, JSON options."""

import json
import math
import sys
import time
from collections import deque

from workloads import WORKLOADS, dense_network, measure


def make_env(workload, seed):
    import gymnasium
    from torchrl.envs import GymWrapper, RewardSum

    # Several times faster than its own SerialEnv.
    vector = gymnasium.make_vec(
        workload.env, workload.envs, "sync", vector_kwargs={"autoreset_mode": "SameStep"}
    )
    env = GymWrapper(vector, categorical_action_encoding=True).append_transform(RewardSum())
    env.set_seed(seed)
    return env


def make_models(env):
    import torch
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ProbabilisticActor, ValueOperator

    size, actions = env.observation_spec["observation"].shape[-1], env.action_spec.space.n
    actor = ProbabilisticActor(
        TensorDictModule(dense_network(size, actions), ["observation"], ["logits"]),
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    return actor, ValueOperator(dense_network(size, 1), ["observation"])


def main():
    started = time.perf_counter()
    import torch
    from torchrl.collectors import Collector
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    workload, seed = WORKLOADS[sys.argv[1]], int(sys.argv[2])
    torch.set_num_threads(json.loads(sys.argv[3])["threads"])
    torch.distributions.Distribution.set_default_validate_args(False)
    torch.manual_seed(seed)
    env = make_env(workload, seed)
    actor, critic = make_models(env)
    batches = iter(Collector(env, actor, frames_per_batch=workload.batch))
    advantages = GAE(gamma=workload.gamma, lmbda=0.95, value_network=critic, average_gae=True)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, critic_coeff=0.5, loss_critic_type="l2")
    optimizer = torch.optim.Adam(loss.parameters(), workload.lr, fused=True)
    returns, steps = deque(maxlen=100), 0

    @torch.compile
    def total_loss(minibatch):
        terms = loss(minibatch)
        return terms["loss_objective"] + terms["loss_critic"]

    def iterate():
        nonlocal steps
        with torch.no_grad():
            batch = advantages(next(batches)).reshape(-1)
        steps += len(batch)
        returns.extend(batch["next", "episode_reward"][batch["next", "done"]].tolist())
        batch = batch.select(*loss.in_keys, "advantage", "value_target", strict=False)
        batch = batch.exclude("next")
        for _ in range(workload.epochs):
            for rows in torch.randperm(len(batch)).split(workload.minibatch):
                optimizer.zero_grad()
                total_loss(batch[rows]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
        return steps, sum(returns) / len(returns) if returns else math.nan

    measure(workload, started, iterate)


if __name__ == "__main__":
    main()
