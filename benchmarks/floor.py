"""What a workload cannot do without: stepping its environments, and its matrix products.

The two are timed apart and added, the products on one thread or two, whichever is faster.
Arguments: as for the systems.
"""

import functools
import importlib
import itertools
import json
import math
import sys
import time

import gymnasium
import torch
from workloads import WORKLOADS, DQNWorkload, IMPALAWorkload, SACWorkload

SECONDS = 1.0
NATURE_CNN = [(4, 32, 8, 4, 84), (32, 64, 4, 2, 20), (64, 64, 3, 1, 9)]


def seconds_per_call(function):
    function()
    started, calls = time.perf_counter(), 0
    while (passed := time.perf_counter() - started) < SECONDS:
        function()
        calls += 1
    return passed / calls


def env_seconds(workload):
    if getattr(workload, "is_atari", False) or getattr(workload, "native", False):
        importlib.import_module("ale_py")
        games = gymnasium.make_vec(workload.env, workload.envs)
        games.reset(seed=0)
        actions = itertools.cycle([games.action_space.sample() for _ in range(100)])
        return seconds_per_call(lambda: games.step(next(actions))) / workload.envs
    env = gymnasium.make(workload.env)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(1000)]
    actions = [action if action.ndim else int(action) for action in actions]

    def steps():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return seconds_per_call(steps) / len(actions)


def product(a, b):
    return functools.partial(torch.mm, out=a @ b), a, b


def dense(widths, rows, backward, is_first=True):
    """The products of one pass, each ready to call. The observations need no gradient."""
    for depth, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        x, w, y = (
            torch.rand(n, m) for n, m in [(rows, inputs), (inputs, outputs), (rows, outputs)]
        )
        yield product(x, w)
        if backward:
            yield product(x.T, y)
        if backward and (depth or not is_first):
            yield product(y, w.T)


def convolutions(rows, backward):
    for depth, (inputs, outputs, kernel, stride, side) in enumerate(NATURE_CNN):
        shapes = (rows, inputs, side, side), (outputs, inputs, kernel, kernel)
        x, w = (torch.rand(s).contiguous(memory_format=torch.channels_last) for s in shapes)
        yield torch.conv2d, x, w, None, stride
        if backward:
            settings = (
                None,
                [stride] * 2,
                [0, 0],
                [1, 1],
                False,
                [0, 0],
                1,
                [depth > 0, True, False],
            )
            yield (
                torch.ops.aten.convolution_backward,
                torch.conv2d(x, w, None, stride),
                x,
                w,
                *settings,
            )


def timed(*passes):
    calls = [*itertools.chain(*passes)]
    return seconds_per_call(lambda: [function(*arguments) for function, *arguments in calls])


def product_seconds(workload):
    """For each step: acting on it, and its share of the updates."""
    if getattr(workload, "is_atari", False):
        acting, update = (
            timed(convolutions(rows, backward), dense([3136, 512, 7], rows, backward, False)) / rows
            for rows, backward in [(workload.envs, False), (workload.minibatch, True)]
        )
        return acting + workload.epochs * update
    env = gymnasium.make(workload.env)
    if isinstance(workload, SACWorkload):
        size, rows, widths = env.observation_space.shape[0], workload.batch, [workload.width] * 2
        actor, critic = [size, *widths, 2], [size + 1, *widths, 1]
        # Each critic runs as a target, is trained, and runs forward and back for the actor's loss.
        critics = [dense(critic, rows, backward) for backward in [False, True, False, False] * 2]
        actors = dense(actor, 1, False), dense(actor, rows, False), dense(actor, rows, True)
        return timed(*actors, *critics)
    hidden = [env.observation_space.shape[0], 64, 64]
    actor, critic = [*hidden, int(getattr(env.action_space, "n", 1))], [*hidden, 1]
    if isinstance(workload, DQNWorkload):
        update = timed(dense(actor, workload.batch, True), dense(actor, workload.batch, False))
        return timed(dense(actor, 1, False)) + update / workload.steps_per_update
    if isinstance(workload, IMPALAWorkload):
        envs, rows, epochs = workload.envs // workload.workers, workload.batch, 1
    else:
        envs, rows, epochs = workload.envs, workload.minibatch, workload.epochs
    update = timed(dense(actor, rows, True), dense(critic, rows, True))
    return timed(dense(actor, envs, False)) / envs + epochs * update / rows


def main():
    workload = WORKLOADS[sys.argv[1]]
    cores = getattr(workload, "workers", 1)
    env, products = env_seconds(workload), math.inf
    for threads in range(1, 2 // cores + 1):
        torch.set_num_threads(threads)
        products = min(products, product_seconds(workload))
    figures = {"env_us": 1e6 * env, "products_us": 1e6 * products}
    print(json.dumps({"steps_per_s": cores / (env + products), **figures}))


if __name__ == "__main__":
    main()
