from rollflow.execution import ParallelRollouts, Publish, ReportUntilDone, TrainOneStep
from rollflow.testing import make_batch, metrics_context, stand_in_workers


def test_it_publishes_on_intervals_and_at_the_end_and_then_trains_no_more():
    workers = stand_in_workers(1)
    updates = ParallelRollouts(workers).for_each(TrainOneStep(workers, sync_weights=False))
    published = updates.filter(Publish(workers, 2, last=5))
    results = ReportUntilDone(published, workers, {"training_steps": 5}, lambda: False).take(4)
    steps = [(result["info"]["training_step"], result["done"]) for result in results]
    assert steps == [(2, False), (4, False), (5, True), (5, True)]
    assert results[3]["episodes_total"] == results[2]["episodes_total"] > 0
    assert workers.foreach_policy(lambda policy, _: policy.w) == [5, 5]
    assert workers.local_worker().get_policy().target_updates == 2


def test_none_publishes_at_once_and_is_no_update():
    workers = stand_in_workers(1)
    publish, policy = Publish(workers, 9), workers.local_worker().get_policy()
    policy.w = 3
    with metrics_context() as metrics:
        assert [publish(make_batch()), publish(None)] == [False, True]
    assert (metrics.info["training_step"], policy.target_updates) == (1, 0)
    assert workers.remote_workers()[0].get_policy().w == 3
