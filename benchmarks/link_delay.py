"""A3C, EASGD and ASP with their default settings, over a link with a simulated delay.

Each item reaches the driver's operators 50 ms after its worker finished it. An A3C worker has to
wait that long for new weights. The others go on training, as with many requests in flight.
The argument is the number of seeds.
"""

import statistics
import sys
import time
from collections import deque

from rollflow.algorithms import A3CTrainer, ASPTrainer, EASGDTrainer
from rollflow.dataflow import LocalIterator, NotReady
from rollflow.execution import (
    ApplyGradients,
    ASPUpdateLearnerWeights,
    AsyncGradients,
    Concurrently,
    EASGDUpdateLearnerWeights,
    LocalTrainOneStep,
    StandardMetricsReporting,
    get_shared_metrics,
)

GOAL, MOST_STEPS = 400, 400_000


def delayed(items, seconds, sender_waits=False):
    on_the_wire = deque()

    def send(item):
        metrics = get_shared_metrics()
        on_the_wire.append((time.perf_counter() + seconds, metrics.current_actor, item))
        if sender_waits:
            metrics.hold(metrics.current_actor)

    def arrivals(_):
        while True:
            if not on_the_wire or on_the_wire[0][0] > time.perf_counter():
                time.sleep(0.0005)
                yield NotReady()
                continue
            metrics = get_shared_metrics()
            _, metrics.current_actor, item = on_the_wire.popleft()
            if sender_waits:
                metrics.release(metrics.current_actor)
            yield item

    if not seconds:
        return items
    branches = [items.for_each(send), LocalIterator(arrivals)]
    return Concurrently(branches, round_robin_weights=[1, "*"], output_indexes=[1])


def a3c(workers, config):
    gradients = delayed(AsyncGradients(workers), config["delay"], sender_waits=True)
    return gradients.for_each(ApplyGradients(workers, update_all=False))


def local_updates(workers, config, threshold=None):
    updates = LocalTrainOneStep(workers, 1, 0, threshold, standardize_fields=["advantages"])
    gathered = updates.gather_async(config["max_requests_in_flight_per_worker"])
    return delayed(gathered, config["delay"]).zip_with_source_actor()


def easgd(workers, config):
    return local_updates(workers, config).for_each(EASGDUpdateLearnerWeights(workers))


def asp(workers, config):
    updates = local_updates(workers, config, config["significance_threshold"])
    return updates.for_each(ASPUpdateLearnerWeights(workers))


def bytes_from_workers(name, trainer, info):
    dense = 4 * sum(weight.size for weight in trainer.get_policy().get_weights().values())
    if name == "A3C":
        return dense * trainer.get_policy().weights_version
    return info["num_bytes_sent"] if name == "ASP" else dense * info["num_weight_broadcasts"]


def run(name, base, dataflow, delay, seed):
    trainer_class = base.with_updates(
        default_config={"delay": delay, "evaluation_interval": 1},
        execution_plan=lambda w, c: StandardMetricsReporting(dataflow(w, c), w, c),
    )
    with trainer_class({"seed": seed}, "CartPole-v1") as trainer:
        while (result := trainer.train())["evaluation"]["episode_reward_mean"] < GOAL:
            if result["timesteps_total"] > MOST_STEPS:
                raise SystemExit(f"{name} did not reach {GOAL} with seed {seed}.")
        steps, seconds = result["timesteps_total"], result["time_total_s"]
        return (
            steps / seconds,
            steps,
            seconds,
            bytes_from_workers(name, trainer, result["info"]) / steps,
        )


def main():
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 3)
    print(f"\n| Plan | Delay, ms | Steps/s | Steps to {GOAL} | Seconds | Bytes sent a step |")
    print("|---|" + "--:|" * 5)
    plans = {"A3C": (A3CTrainer, a3c), "EASGD": (EASGDTrainer, easgd), "ASP": (ASPTrainer, asp)}
    for name, plan in plans.items():
        for delay in (0, 0.05):
            runs = [run(name, *plan, delay, seed) for seed in seeds]
            rate, steps, seconds, sent = map(statistics.median, zip(*runs, strict=True))
            cells = f"{rate:,.0f} | {steps:,} | {seconds:.1f} | {sent:.0f}"
            print(f"| {name} | {1000 * delay:.0f} | {cells} |")


if __name__ == "__main__":
    main()
