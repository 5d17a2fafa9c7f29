import pytest
from ray.tune import Trainable

from rollflow import ConfigError, Trainer, build_trainer, with_common_config
from rollflow.algorithms import A2CTrainer, PPOTrainer, a2c, ppo
from rollflow.envs import CountingEnv
from rollflow.execution import (
    CollectMetrics,
    Concurrently,
    ParallelRollouts,
    StandardMetricsReporting,
    synchronous_parallel_sample,
    train_one_step,
)
from rollflow.policies import A2CPolicy, PPOPolicy
from rollflow.testing import StandInPolicy, stand_in_workers
from tests.helpers import assert_same, run_python

SMALL = {"env": "CartPole-v1", "train_batch_size": 256, "num_sgd_iter": 1}


def test_a_result_has_its_keys():
    with PPOTrainer(SMALL) as trainer:
        assert isinstance(trainer, Trainable)
        trainer.train()
        result = trainer.train()
    assert (result["training_iteration"], trainer.iteration) == (2, 2)
    assert result["timesteps_total"] == result["agent_timesteps_total"] == 512
    assert (
        result["episode_reward_min"] < result["episode_reward_mean"] < result["episode_reward_max"]
    )
    assert result["episode_len_mean"] == pytest.approx(result["episode_reward_mean"])
    assert result["info"]["learner"]["default_policy"].keys() == {"learner_stats", "custom_metrics"}
    assert {"sample_time_ms", "learn_throughput"} <= result["timers"].keys()
    with pytest.raises(RuntimeError, match="stopped"):
        trainer.train()


def two(workers, config):
    return StandardMetricsReporting(ParallelRollouts(workers), workers, config)


def with_keywords(workers, config, **kwargs):
    return two(workers, config)


def as_a_loop(trainer, workers, config):
    collect = CollectMetrics(workers)
    while True:
        yield collect(train_one_step(trainer, synchronous_parallel_sample(worker_set=workers)))


@pytest.mark.parametrize("plan", [two, with_keywords, as_a_loop])
def test_each_signature_of_a_plan(plan):
    class Subclass(Trainer):
        default_policy = StandInPolicy
        execution_plan = staticmethod(plan)

    for trainer_class in (
        Subclass,
        build_trainer("Mine", default_policy=StandInPolicy, execution_plan=plan),
    ):
        with trainer_class({"train_batch_size": 16}, env=CountingEnv) as trainer:
            assert [trainer.train()["timesteps_total"] for _ in range(2)] == [16, 32]


def test_the_parts_of_build_trainer():
    events = []
    Mine = build_trainer(
        "Mine",
        default_policy=A2CPolicy,
        execution_plan=two,
        default_config=with_common_config({"clipped": False, "lr": 0.5}),
        get_policy_class=lambda config: PPOPolicy if config["clipped"] else None,
        validate_config=lambda config: events.append(config["lr"]),
        before_init=lambda trainer: events.append(hasattr(trainer, "workers")),
        after_init=lambda trainer: events.append(type(trainer.get_policy())),
    )
    Mine(env=CountingEnv).stop()
    Clipped = Mine.with_updates(name="Clipped", default_config={"clipped": True})
    Clipped({"clip_param": 0.1}, CountingEnv).stop()
    assert events == [0.5, False, A2CPolicy, 0.5, False, PPOPolicy]
    assert (Clipped.__name__, Clipped.__module__) == ("Clipped", __name__)
    with pytest.raises(ConfigError, match="Did you mean 'execution_plan'"):
        Mine.with_updates(executon_plan=two)


def test_a_plan_that_gives_no_results_is_named():
    with pytest.raises(ConfigError, match="must return an iterator.*not None"):
        PPOTrainer.with_updates(execution_plan=lambda workers, config: None)(SMALL)
    unreported = PPOTrainer.with_updates(execution_plan=ppo.dataflow)
    with (
        unreported(SMALL) as trainer,
        pytest.raises(TypeError, match=r"UpdateKL.*gave tuple.*dictionary"),
    ):
        trainer.train()


def test_two_trainers_keep_their_own_metrics():
    with PPOTrainer(SMALL) as first, PPOTrainer(SMALL) as second:
        steps = [trainer.train()["timesteps_total"] for trainer in (first, second, first)]
    assert steps == [256, 256, 512]


def test_two_stock_dataflows_in_one_plan_count_apart():
    workers = stand_in_workers(policy_ids=["p", "a"], rows=8)
    branches = [
        ppo.dataflow(workers, {"train_batch_size": 16}, ["p"]).scope("ppo"),
        a2c.dataflow(workers, {"train_batch_size": 8}, ["a"]).scope("a2c"),
    ]
    info = StandardMetricsReporting(Concurrently(branches), workers, {}).take(4)[-1]["info"]
    assert [part["num_steps_trained"] for part in (info["ppo"], info["a2c"], info)] == [32, 16, 48]
    assert [list(part["learner"]) for part in (info["ppo"], info["a2c"], info)] == [
        ["p"],
        ["a"],
        ["p", "a"],
    ]


def test_schedules_and_the_kl_penalty_reach_the_update():
    schedules = {
        "lr_schedule": [[0, 1e-3], [512, 0]],
        "clip_param_schedule": [[0, 0.4], [1024, 0]],
        "entropy_coeff_schedule": [[256, 0.5], [512, 0.1]],
    }
    with PPOTrainer(SMALL | schedules | {"kl_coeff": 0.4, "kl_target": 10}) as trainer:
        results = [trainer.train(), trainer.train()]
        before = trainer.get_weights()
        results.append(trainer.train())
        assert_same(trainer.get_weights(), before)
    used = [result["info"]["learner"]["default_policy"]["learner_stats"] for result in results]
    assert [s["cur_lr"] for s in used] == pytest.approx([1e-3, 5e-4, 0])
    assert [s["cur_clip_param"] for s in used] == pytest.approx([0.4, 0.3, 0.2])
    assert [s["cur_entropy_coeff"] for s in used] == pytest.approx([0.5, 0.5, 0.1])
    assert [s["cur_kl_coeff"] for s in used] == pytest.approx([0.4, 0.2, 0.1])


def test_weights_carry_a_trainers_behaviour_to_another():
    config = {"env": "Pendulum-v1", "observation_filter": "MeanStdFilter"}
    with A2CTrainer(config) as first, A2CTrainer(config) as second:
        first.train()
        second.set_weights(first.get_weights())
        assert_same(*(t.compute_single_action([1, 0, 3], explore=False) for t in (first, second)))


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 2])
def test_one_seed_gives_identical_weights_in_two_processes(num_workers):
    source = """
        import hashlib, sys
        from rollflow.algorithms import PPOTrainer

        for seed in sys.argv[2:]:
            config = {"num_workers": sys.argv[1], "seed": seed, "train_batch_size": 512}
            config |= {"observation_filter": "MeanStdFilter", "normalize_rewards": True}
            with PPOTrainer(config, env="CartPole-v1") as trainer:
                for _ in range(4):
                    trainer.train()
                weights = trainer.get_policy().get_weights().values()
                print(hashlib.sha256(b"".join(w.tobytes() for w in weights)).hexdigest())
    """
    [first] = run_python(source, num_workers, 7, PYTHONHASHSEED="1").split()
    other, second = run_python(source, num_workers, 8, 7, PYTHONHASHSEED="2").split()
    assert first == second != other
