from custom_operator import CountBonus, execution_plan

from rollflow.testing import make_batch, metrics_context, stand_in_workers


def test_a_rare_state_earns_more():
    with metrics_context() as metrics:
        batch = CountBonus(scale=2)(make_batch(new_obs=[7, 7, 7, 7, 9], rewards=[0] * 5))
    assert batch["rewards"].tolist() == [1, 1, 1, 1, 2]
    assert metrics.info["states_seen"] == 2


def test_the_plan_trains_on_the_bonus():
    workers = stand_in_workers(batches=[make_batch(new_obs=[3], rewards=[0])])
    config = {"bonus_scale": 5, "gamma": 1, "lambda": 1, "num_sgd_iter": 1, "sgd_minibatch_size": 0}
    next(execution_plan(workers, config))
    [learned] = workers.local_worker().get_policy().learned
    assert learned["value_targets"].tolist() == [5]
