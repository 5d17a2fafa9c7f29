"""PPO on the CPU and on a GPU, eager and compiled, with a dense and a convolutional model.

It needs PyTorch and tests/gpu/requirements.txt, but not Ray, and Rollflow need not be installed.
From the repository's root: python -m benchmarks.gpu
"""

import argparse
import itertools
import time

import gymnasium
import numpy as np
import torch

from rollflow.algorithms import PPOTrainer

EPOCHS = 4
WARM_UP_ITERATIONS = 2


class RandomFrames(gymnasium.Env):
    """Observations of Atari's shape that cost almost nothing, so that the model is measured."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 4), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def __init__(self, config=None):
        self._frames = np.random.default_rng(0).integers(0, 256, (16, 84, 84, 4), np.uint8)
        self._steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._frames[0], {}

    def step(self, action):
        self._steps += 1
        frame = self._frames[self._steps % len(self._frames)]
        return frame, float(action == 0), False, self._steps >= 500, {}


# Each model's environment, number of environments, and rows of a batch and of a minibatch.
MODELS = {"dense": ("CartPole-v1", 16, 2048, 256), "conv": (RandomFrames, 8, 1024, 256)}


def calls_per_second(function, seconds):
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - started < seconds:
        function()
        calls += 1
    return calls / (time.perf_counter() - started)


def measure(model, settings, seconds, shrink):
    """Returns the cells of one row: the mode that ran, the warm-up time and the two rates."""
    env, envs, rows, minibatch = MODELS[model]
    rows, minibatch = rows // shrink, minibatch // shrink
    config = {"env": env, "seed": 0, "num_envs_per_worker": envs, "num_sgd_iter": EPOCHS}
    config |= {"train_batch_size": rows, "sgd_minibatch_size": minibatch, **settings}
    with PPOTrainer(config) as trainer:
        started = time.perf_counter()
        for _ in range(WARM_UP_ITERATIONS):
            steps = trainer.train()["timesteps_this_iter"]
        warm_up_s = time.perf_counter() - started
        steps_per_s = steps * calls_per_second(trainer.train, seconds)
        policy, batch = trainer.get_policy(), trainer.workers.local_worker().sample()

        def learn():
            policy.load_batch_into_buffer(batch)
            policy.learn_epochs(EPOCHS, minibatch)  # It reads statistics, so the device is done.

        rows_per_s = EPOCHS * batch.count * calls_per_second(learn, seconds)
        mode = "eager"
        if settings["compile"]:
            mode = "compiled" if policy.learner.compilations else "eager (compiling failed)"
    return mode, f"{warm_up_s:.1f}", f"{rows_per_s:,.0f}", f"{steps_per_s:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=5, help="how long each figure is timed")
    parser.add_argument("--fake-gpus", action="store_true", help="run the GPU's code on the CPU")
    parser.add_argument("--quick", action="store_true", help="tiny batches, to see that it runs")
    options = parser.parse_args()
    if not options.fake_gpus and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. To try the benchmark without one, pass --fake-gpus.")
    gpu = "fake GPU" if options.fake_gpus else torch.cuda.get_device_name()
    devices = {"CPU": {}, gpu: {"num_gpus": 1, "_fake_gpus": options.fake_gpus}}
    seconds, shrink = (0, 16) if options.quick else (options.seconds, 1)
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} CPU threads\n")
    print("| Model | Device | Learner | Warm-up, s | Learner, rows/s | End to end, steps/s |")
    print("|---|---|---|--:|--:|--:|")
    for model, device, compile in itertools.product(options.models, devices, (False, True)):
        cells = measure(model, devices[device] | {"compile": compile}, seconds, shrink)
        print("|", " | ".join([model, device, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
