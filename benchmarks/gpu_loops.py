"""PPO on tensor CartPoles as one would write it by hand in PyTorch: eager, or compiled."""

import gc

import torch
from workloads import dense_network

from rollflow.envs.torch import TensorCartPole

GAMMA, LAMBDA, CLIP, VALUE_WEIGHT, LARGEST_NORM = 0.99, 0.95, 0.2, 0.5, 0.5
WARM_UP_CALLS = 3


def initialised(network, last_gain):
    """With the weights' scales that Rollflow's default network has."""
    for layer, gain in zip(network[::2], (32**0.5, 2**0.5, last_gain), strict=True):
        torch.nn.init.orthogonal_(layer.weight, gain)
        torch.nn.init.zeros_(layer.bias)
    return network


def graphed(function):
    """After a few calls on a stream of its own, replays a function that takes no arguments."""
    stream, graph, calls, result = torch.cuda.Stream(), torch.cuda.CUDAGraph(), 0, None

    def call():
        nonlocal calls, result
        calls += 1
        if calls <= WARM_UP_CALLS:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                result = function()
            torch.cuda.current_stream().wait_stream(stream)
            return result
        if calls == WARM_UP_CALLS + 1:
            gc.collect()  # So that nothing of CUDA's is freed during the capture.
            with torch.cuda.graph(graph, stream=stream):
                result = function()
        graph.replay()
        return result

    return call


class Loop:
    """Each step leaves one row of floats for each environment, so that storing it is one copy."""

    def __init__(self, work, device, compiled):
        torch.manual_seed(0)
        self.work, self.device, self.steps = work, device, 0
        self.env = TensorCartPole({"num_envs": work.envs, "device": device})
        self.state = self.env.draw_states(work.envs)
        self.actor = initialised(dense_network(4, 2), 0.01).to(device)
        self.critic = initialised(dense_network(4, 1), 1.0).to(device)
        self.weights = [*self.actor.parameters(), *self.critic.parameters()]
        has_graphs = compiled and device != "cpu"
        self.optimizer = torch.optim.Adam(
            self.weights, work.lr, eps=1e-5, fused=compiled, capturable=has_graphs
        )
        self.stored = torch.zeros(work.steps, work.envs, 10, device=device)
        self.batch = torch.zeros(work.batch, 8, device=device)
        self.rows = torch.zeros(work.minibatch, dtype=torch.int64, device=device)
        if compiled:
            self.act, self.loss = torch.compile(self.act), torch.compile(self.loss)
        if has_graphs:
            self.step, self.update = graphed(self.step), graphed(self.update)

    def act(self, state, starts):
        obs, steps = state
        log_probs = self.actor(obs).log_softmax(1)
        actions = (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(1)
        state, _, rewards, fell, timed_out, reached = self.env.advance(state, actions, starts)
        logp, values = log_probs.gather(1, actions[:, None])[:, 0], self.critic(obs)[:, 0]
        targets = rewards + GAMMA * self.critic(reached)[:, 0] * ~fell
        ended = fell | timed_out
        columns = actions, logp, values, targets, ended, ended * (steps + 1)
        return state, torch.cat([obs, torch.stack([column.float() for column in columns], 1)], 1)

    @torch.no_grad()
    def step(self):
        state, row = self.act(self.state, self.env.initial_state(self.work.envs, None))
        for own, new in zip(self.state, state, strict=True):
            own.copy_(new)
        return row

    def loss(self, batch, rows):
        obs, (actions, old_logp, advantages, targets) = batch[rows, :4], batch[rows, 4:].unbind(1)
        logp = self.actor(obs).log_softmax(1).gather(1, actions.long()[:, None])[:, 0]
        ratios = (logp - old_logp).exp()
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        return VALUE_WEIGHT * (self.critic(obs)[:, 0] - targets).square().mean() - gains.mean()

    def update(self):
        self.optimizer.zero_grad()
        self.loss(self.batch, self.rows).backward()
        torch.nn.utils.clip_grad_norm_(self.weights, LARGEST_NORM)
        self.optimizer.step()

    def iterate(self):
        """Trains on one batch. Returns the steps so far, and its ended episodes' mean return."""
        for row in self.stored:
            row.copy_(self.step())
        values, targets, ended, returns = self.stored[..., 6:].unbind(2)
        advantages, carried = targets - values, GAMMA * LAMBDA * (1 - ended)
        for step in reversed(range(self.work.steps - 1)):
            advantages[step].addcmul_(carried[step], advantages[step + 1])
        standardised = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        more = torch.stack([standardised, advantages + values], 2)
        self.batch.copy_(torch.cat([self.stored[..., :6], more], 2).flatten(0, 1))
        for _ in range(self.work.epochs):
            for rows in torch.randperm(self.work.batch, device=self.device).split(len(self.rows)):
                self.rows.copy_(rows)
                self.update()
        self.steps += self.work.batch
        return self.steps, (returns.sum() / ended.sum()).item()
