import numpy as np
import pytest

from rollflow import ConfigError, load_policy
from rollflow.algorithms import A3CTrainer, APPOTrainer, ASPTrainer, EASGDTrainer, IMPALATrainer
from rollflow.dataflow import metrics_context
from rollflow.dataflow.gathering import GatherAsync
from rollflow.execution.replicas import ExchangedWeights, replica_of
from rollflow.policies import A2CPolicy
from tests.helpers import assert_same, relative_error

pytestmark = pytest.mark.usefixtures("ray_cluster")


def vector(policy):
    return ExchangedWeights(policy).get().astype(np.float64)


class Walking(A2CPolicy):
    """Adds up what its own optimizer has done, apart from all exchange."""

    walked = 0

    def learn_epochs(self, *arguments, **keywords):
        before = vector(self)
        info = super().learn_epochs(*arguments, **keywords)
        self.walked = self.walked + vector(self) - before
        return info


def land_everything(trainer):
    """Lets what is on its way arrive, and asks for no more."""
    stages = trainer.plan.stage.upstream()
    [gather] = [stage for stage in stages if isinstance(stage, GatherAsync)]
    [exchange] = [stage for stage in stages if "UpdateLearnerWeights" in stage.name]
    with metrics_context(trainer.plan.shared_metrics.get()):
        for client in gather.clients:
            while client.calls:
                exchange.operator((client.actor, client.receive(gather)))
    trainer.workers.local_worker().settle()


def assert_replicas_agree(trainer):
    def without_unsent(worker):
        return vector(worker.get_policy()) - replica_of(worker).unsent("default_policy")

    for shared in trainer.workers.foreach_worker(lambda w: w.worker_index and without_unsent(w))[
        1:
    ]:
        assert relative_error(shared, vector(trainer.get_policy())) < 1e-5


CONFIG = {"env": "CartPole-v1", "seed": 0, "observation_filter": "MeanStdFilter"}
CONFIG |= {"lr_schedule": {"type": "linear", "total_steps": 10**6}}


@pytest.mark.slow
def test_on_real_workers_easgd_conserves_the_sum_and_saves_the_centre(tmp_path):
    with EASGDTrainer.with_updates(default_policy=Walking)(CONFIG) as trainer:
        start = vector(trainer.get_policy())
        results = [trainer.train() for _ in range(6)]
        land_everything(trainer)
        now, walked = zip(
            *trainer.workers.foreach_policy(lambda p, _: (vector(p), p.walked)), strict=True
        )
        error = relative_error(sum(now) - 3 * start, sum(walked))
        print(f" EASGD: relative error {error:.1e}")
        assert error < 1e-5 and results[-1]["info"]["num_weight_broadcasts"] >= 12
        assert np.linalg.norm(now[0] - start) > 0.3 * np.linalg.norm(now[1] - start)
        assert_same(vector(load_policy(trainer.save(tmp_path))), now[0])
        assert_schedules_and_normalisers_reach_the_workers(trainer, results[-1])


def assert_schedules_and_normalisers_reach_the_workers(trainer, result):
    assert (
        result["info"]["learner"]["default_policy"]["learner_stats"]["cur_lr"]
        < trainer.config["lr"]
    )
    rows = trainer.workers.foreach_policy(lambda p, _: p.get_weights()["normalizer.obs.rows"])
    assert (
        0.25 * result["timesteps_total"]
        < min(rows)
        <= max(rows)
        <= result["timesteps_total"] + 2000
    )


@pytest.mark.slow
def test_on_real_workers_each_asp_replica_is_what_it_should_be(tmp_path):
    with ASPTrainer.with_updates(default_policy=Walking)(CONFIG | {"max_staleness": 3}) as trainer:
        start = vector(trainer.get_policy())
        results = [trainer.train() for _ in range(4)]
        land_everything(trainer)
        assert_replicas_agree(trainer)
        _, *own = trainer.workers.foreach_worker(
            lambda w: (
                vector(w.get_policy()),
                w.get_policy().walked,
                replica_of(w).unsent("default_policy"),
            )
        )
        all_sent = sum(walked - unsent for _, walked, unsent in own)
        errors = [relative_error(now - start, all_sent + unsent) for now, _, unsent in own]
        errors.append(relative_error(vector(trainer.get_policy()) - start, all_sent))
        print(f" ASP: largest relative error {max(errors):.1e}")
        assert max(errors) < 1e-5 and all(np.abs(unsent).max() > 0 for _, _, unsent in own)
        info = results[-1]["info"]
        assert abs(info["WorkerIteration/Worker1"] - info["WorkerIteration/Worker2"]) <= 3 + 2
        assert 0 < info["num_bytes_sent"] < info["num_bytes_if_dense"] / 5
        assert_schedules_and_normalisers_reach_the_workers(trainer, results[-1])

        trainer.train()
        trainer.save(tmp_path)  # With updates on their way.
        trainer.train()
        trainer.restore(tmp_path)
        trainer.train()
        land_everything(trainer)
        assert_replicas_agree(trainer)


@pytest.mark.learning
@pytest.mark.parametrize("framework", ["torch", "tf2"])
def test_each_algorithm_learns_on_the_same_two_workers(framework):
    config = {"env": "CartPole-v1", "seed": 0, "framework": framework}
    with IMPALATrainer(config) as host:
        for algorithm in (IMPALATrainer, APPOTrainer, A3CTrainer, EASGDTrainer, ASPTrainer):
            host.__class__ = algorithm  # Spares ten processes their start-up.
            host._restart(config)
            while not (result := host.train())["episode_reward_mean"] >= 60:  # It starts as NaN.
                assert result["timesteps_total"] < 100_000, algorithm
            if algorithm in (IMPALATrainer, APPOTrainer, A3CTrainer):
                info = result["info"]
                assert 0 < info["policy_lag"] <= info["policy_lag_max"] < 30
                assert 0 < info["learner_idle_share"] < 1 and 0 <= info["learner_queue_depth"] <= 2


@pytest.mark.parametrize(
    ("trainer", "config", "message"),
    [
        (A3CTrainer, {"train_batch_size": 500}, "learns from each fragment"),
        (EASGDTrainer, {"num_workers": 0}, "Set 'num_workers'"),
        (EASGDTrainer, {"moving_rate": 1.5}, "'moving_rate'"),
        (ASPTrainer, {"significance_by": "layer"}, "'significance_by'"),
        (IMPALATrainer, {"moving_rate": 0.5}, "Unknown config key"),
    ],
)
def test_what_cannot_work_is_refused(trainer, config, message):
    with pytest.raises(ConfigError, match=message):
        trainer(config, "CartPole-v1")
