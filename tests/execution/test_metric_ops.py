import math

from rollflow.execution import (
    CollectMetrics,
    OncePerTimeInterval,
    OncePerTimestepsElapsed,
    ParallelRollouts,
    StandardMetricsReporting,
    TrainOneStep,
    _get_global_vars,
    metric_ops,
)
from rollflow.testing import metrics_context, stand_in_workers
from rollflow.workers import EpisodeSummary, FinishedEpisodes


def test_collect_metrics_is_nan_until_an_episode_ends_and_counts_each_once():
    workers = stand_in_workers(2, rows=2)
    collect = CollectMetrics(workers)
    workers.sample()
    assert math.isnan(collect(None)["episode_reward_mean"])
    workers.sample()
    for new in (2, 0):
        result = collect(None)
        assert (result["episodes_this_iter"], result["episodes_total"]) == (new, 2)
        assert (result["episode_reward_max"], result["episode_len_mean"]) == (6, 3)
    assert result["num_healthy_workers"] == 2


def test_collect_metrics_smooths_over_the_latest_episodes():
    workers, arrivals = stand_in_workers(), iter([[1, 2, 3, 6], [10], []])
    workers.take_episodes = lambda _: FinishedEpisodes(
        0, [EpisodeSummary(r, 1) for r in next(arrivals)]
    )
    collect = CollectMetrics(workers, min_history=2)
    assert [collect(None)["episode_reward_mean"] for _ in range(3)] == [3, 8, 8]


def test_collect_metrics_can_listen_to_some_workers():
    workers = stand_in_workers(3)
    workers.sample()
    assert (
        CollectMetrics(workers, selected_workers=workers.remote_workers()[:1])(None)[
            "episodes_total"
        ]
        == 2
    )


def test_reporting_goes_by_steps_and_earlier_results_stay_as_they_were():
    workers = stand_in_workers(rows=6)
    train_op = ParallelRollouts(workers).for_each(TrainOneStep(workers))
    results = StandardMetricsReporting(train_op, workers, {"timesteps_per_iteration": 10}).take(2)
    assert [result["timesteps_total"] for result in results] == [12, 24]
    assert [result["info"]["num_steps_trained"] for result in results] == [12, 24]
    assert [result["info"]["num_steps_trained_this_iter"] for result in results] == [12, 12]
    assert {"learn_time_ms", "learn_throughput"} <= results[0]["timers"].keys()


def test_once_per_timesteps_elapsed():
    once, answers = OncePerTimestepsElapsed(10), []
    with metrics_context() as metrics:
        for metrics.counters["num_steps_sampled"] in (5, 12, 21, 22):
            answers.append(once(None))
        assert _get_global_vars() == {"timestep": 22}
    assert answers == [False, True, False, True]


def test_once_per_time_interval(monkeypatch):
    once, answers = OncePerTimeInterval(5), []
    for now in (100, 104, 105, 109, 111):
        monkeypatch.setattr(metric_ops.time, "monotonic", lambda now=now: now)
        answers.append(once(None))
    assert answers == [False, False, True, False, True]
