"""Measures an iteration of the league example, and a worker's memory, with 2 and 200 snapshots."""

import statistics
import sys
import time
from pathlib import Path

import psutil

from rollflow.algorithms import ppo
from rollflow.execution import ChooseOpponents, StandardMetricsReporting, WinRates

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from league import CONFIG, LeagueTrainer

ROUNDS, ITERATIONS = 3, 15


def plan(workers, config):
    """The example's plan, with a league that does not grow."""
    table = WinRates(workers)
    results = StandardMetricsReporting(ppo.dataflow(workers, config), workers, config)
    return results.for_each(table).for_each(ChooseOpponents(table, "learner"))


def started(snapshots):
    config = CONFIG | {"seed": 0, "num_workers": 2, "compile": True}
    trainer = LeagueTrainer.with_updates(execution_plan=plan)(config)
    for number in range(snapshots):
        trainer.add_policy(f"v{number}", policy="learner", frozen=True)
    for _ in range(5):
        trainer.train()
    return trainer


def main():
    import ray.cloudpickle

    ray.cloudpickle.register_pickle_by_value(sys.modules["league"])
    trainers = {snapshots: started(snapshots) for snapshots in (2, 200)}
    seconds = {snapshots: [] for snapshots in trainers}
    for _ in range(ROUNDS):
        for snapshots, trainer in trainers.items():
            began = time.perf_counter()
            for _ in range(ITERATIONS):
                trainer.train()
            seconds[snapshots].append((time.perf_counter() - began) / ITERATIONS)
    for snapshots, trainer in trainers.items():
        memory = trainer.workers.foreach_worker(lambda _: psutil.Process().memory_info().rss)[1:]
        each = [round(1000 * one) for one in seconds[snapshots]]
        median, mebibytes = statistics.median(each), max(memory) / 2**20
        print(f"{snapshots} snapshots: {median} ms {each}, {mebibytes:.0f} MiB a worker")
        trainer.stop()


if __name__ == "__main__":
    main()
