"""Kills a run's actors at random, takes a node away and gives it back, and reports what it saw."""

import collections
import gc
import os
import random
import signal
import threading
import time

import gymnasium
import numpy as np
import psutil
import ray
from torch import nn

from rollflow.algorithms import ApexTrainer, IMPALATrainer
from rollflow.policies.torch import TorchModel


class Cue(gymnasium.Env):
    """One half of an image is lit. Once the file `pays` exists, naming that half pays 1."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 4), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, config):
        self.pays = config["pays"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.reward = 0, float(os.path.exists(self.pays))
        return self.observe(), {}

    def observe(self):
        self.half = self.np_random.integers(2)
        image = np.zeros((2, 42, 84, 4), np.uint8)
        image[self.half] = 255
        return image.reshape(84, 84, 4)

    def step(self, action):
        self.steps += 1
        reward = self.reward * (action == self.half)
        return self.observe(), reward, self.steps == 10, False, {}


class TwoPixels(TorchModel):
    """Linear in one pixel of each half, so that the cores go to moving the images."""

    def __init__(self, obs_space, action_space, num_outputs, model_config):
        super().__init__(obs_space, action_space, num_outputs, model_config)
        self.outputs, self.value = nn.Linear(2, num_outputs), nn.Linear(2, 1)

    def forward(self, batch):
        self.lit = (batch["obs"][:, ::42, 0, 0] > 0).float()
        return self.outputs(self.lit), []

    def value_function(self):
        return self.value(self.lit)[:, 0]


CONFIG = {"env": Cue, "seed": 0, "num_workers": 3, "recreate_failed_workers": True, "gamma": 0.5}
CONFIG |= {"model": {"custom_model": TwoPixels}, "lr": 0.02, "compile": False}
CONFIG |= {"num_envs_per_worker": 2, "rollout_fragment_length": 16, "timesteps_per_iteration": 256}
TRAINERS = {
    "IMPALA": (IMPALATrainer, {"num_aggregation_workers": 2, "train_batch_size": 64}),
    "Ape-X": (ApexTrainer, {"buffer_size": 1000, "learning_starts": 200, "training_intensity": 2}),
}
KINDS = "RolloutWorker", "Aggregator", "RestartingShard"


def actors():
    return sorted(ray._private.state.actors().values(), key=lambda actor: actor["ActorID"])


def run(name, kills, remove_node, add_node):
    trainer_class, config = TRAINERS[name]
    config = CONFIG | config | {"env_config": {"pays": os.path.abspath("pays")}}
    with trainer_class(config) as trainer:
        seen, pids = _train_through(trainer, kills, remove_node, add_node)
    del trainer
    gc.collect()
    psutil.wait_procs([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], timeout=20)
    left = [thread.name for thread in threading.enumerate() if thread.name.startswith("rollflow")]
    left += [actor["ActorClassName"] for actor in actors() if actor["State"] != "DEAD"]
    left += filter(psutil.pid_exists, pids)
    left += [one.path for one in psutil.Process().memory_maps() if "memfd:rollflow" in one.path]
    return seen | {"left": left}


def _train_through(trainer, kills, remove_node, add_node):
    trainer.train()  # Ray lists a new actor only after a while.
    rng, turns, everyone = random.Random(0), [], range(len(actors()))
    killed, pids, megabytes = collections.Counter(), [], []

    def train_until(condition):
        deadline = time.monotonic() + 300
        while not condition(result := trainer.train()):
            assert time.monotonic() < deadline
        return result

    def is_back(number):
        actor = actors()[number]
        is_new = actor["State"] == "ALIVE" and actor["Pid"] not in pids
        return is_new and psutil.pid_exists(actor["Pid"])  # Ray is slow to miss a lost node's.

    def all_are_back(result):
        return result["num_healthy_workers"] == 3 and all(map(is_back, everyone))

    for kill in range(kills):
        if kill == kills // 2:
            train_until(all_are_back)
            remove_node()
            train_until(lambda result: result["num_healthy_workers"] == 2)
            add_node()
        turns = turns or rng.sample(everyone, len(everyone))
        number = turns.pop()
        train_until(lambda _, number=number: is_back(number))
        victim = actors()[number]
        os.kill(victim["Pid"], signal.SIGKILL)
        pids.append(victim["Pid"])
        killed.update(kind for kind in KINDS if victim["ActorClassName"].endswith(kind))
        megabytes.append(psutil.Process().memory_full_info().uss / 1e6)
    steps = train_until(all_are_back)["timesteps_total"]
    open("pays", "x").close()
    seen = {"killed": killed, "megabytes": megabytes, "steps": steps}
    result = train_until(lambda result: result["episode_reward_mean"] > 9)  # Chance gives 5.
    seen["steps_to_learn"] = result["timesteps_total"] - steps
    seen["rows_lost"] = result["info"].get("num_replay_rows_lost")
    return seen, pids + [actor["Pid"] for actor in actors()]
