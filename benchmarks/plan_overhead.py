"""What the plan machinery costs per stage and item, on stages that do nothing."""

import itertools
import time

from rollflow.dataflow import LocalIterator

DEPTH, ITEMS, REPEATS = 10, 20_000, 5


def rejoined(iterator):
    first, second = iterator.duplicate(2)
    return first.union(second, output_indexes=[0])


# Each builder, and how many stages it adds.
STAGES = {
    "for_each": (lambda it: it.for_each(lambda item: item), 1),
    "filter": (lambda it: it.filter(lambda item: True), 1),
    "combine": (lambda it: it.combine(lambda item: [item]), 1),
    "transform": (lambda it: it.transform(iter), 1),
    "batch, flatten": (lambda it: it.batch(1).flatten(), 2),
    "shuffle": (lambda it: it.shuffle(1), 1),
    "scope": (lambda it: it.scope("part"), 1),
    "duplicate, union": (rejoined, 4),
}


def microseconds(build, stages):
    plan = LocalIterator(itertools.repeat(0))
    for _ in range(DEPTH):
        plan = build(plan)
    started = time.perf_counter()
    plan.take(ITEMS)
    return 1e6 * (time.perf_counter() - started) / (ITEMS * DEPTH * stages)


def main():
    print("\n| Stage | µs per stage and item |\n|---|--:|")
    for name, (build, stages) in STAGES.items():
        times = sorted(microseconds(build, stages) for _ in range(REPEATS))
        print(f"| {name} | {times[REPEATS // 2]:.2f} |")


if __name__ == "__main__":
    main()
