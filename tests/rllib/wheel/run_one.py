"""Runs one example: `run_one ITERATIONS FILE [FLAGS]`. With 0 iterations it runs to its own end."""

import os
import runpy
import sys

from ray import tune

from rollflow.rllib import register_trainers
from tests.rllib.wheel import local_ray  # noqa: F401

if __name__ == "__main__":
    iterations, sys.argv, run = int(sys.argv[1]), sys.argv[2:], tune.run

    def run_briefly(trainable, **options):
        if iterations and "stop" in options:
            options["stop"] = {"training_iteration": iterations}
        return run(trainable, **{"storage_path": os.path.abspath("results")} | options)

    tune.run = run_briefly
    register_trainers()
    runpy.run_path(sys.argv[0], run_name="__main__")
