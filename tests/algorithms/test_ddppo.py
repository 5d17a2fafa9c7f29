import ipaddress
import os

import numpy as np
import psutil
import pytest

from rollflow import ConfigError, NonFiniteError, SampleBatch
from rollflow.algorithms import DDPPOTrainer
from rollflow.execution import AllReduceTraining, ParallelRollouts
from rollflow.policies import PPOPolicy, ppo_loss
from rollflow.testing import stand_in_workers
from rollflow.workers import get_global_worker
from tests.helpers import assert_same, flat, make_worker, relative_error
from tests.policies.test_compiling import Normalised

CONFIG = {"env": "CartPole-v1", "seed": 0, "train_batch_size": 128, "sgd_minibatch_size": 32}
CONFIG |= {"num_sgd_iter": 2, "kl_coeff": 0.2, "kl_target": 1e-9}
CONFIG |= {"lr_schedule": [[0, 1e-3], [1280, 0]]}


class Fragile(PPOPolicy):
    fault = None

    def postprocess_fragment(self, batch):
        batch = super().postprocess_fragment(batch)
        if self.fault == "nan":
            batch["value_targets"][3] = np.nan
        return batch

    def loss(self, *arguments):
        if self.fault == "raise":
            raise ZeroDivisionError("in the loss")
        return ppo_loss(self, *arguments)


@pytest.fixture(scope="module")
def shared(ray_cluster):
    with DDPPOTrainer.with_updates(default_policy=Fragile)(CONFIG) as trainer:
        yield trainer


@pytest.fixture
def trainer(shared):
    shared._restart(CONFIG)
    return shared


def everyones_weights(trainer):
    return trainer.workers.foreach_worker(lambda worker: worker.get_weights())


@pytest.mark.slow
def test_workers_stay_identical_and_follow_schedules_and_the_kl_penalty(trainer):
    start = trainer.get_weights()
    results = [trainer.train() for _ in range(3)]
    local, *remote = everyones_weights(trainer)
    assert_same(remote, [local, local])
    assert (flat(local["default_policy"]) != flat(start["default_policy"])).all()
    statistics = results[-1]["info"]["learner"]["default_policy"]["learner_stats"]
    assert (statistics["cur_kl_coeff"], statistics["cur_lr"]) == pytest.approx((0.45, 8e-4))
    assert results[-1]["timesteps_total"] == results[-1]["info"]["num_steps_trained"] == 384


def training_on(trainer, batches, **sizes):
    given = ParallelRollouts(trainer.workers, mode="raw").for_each(
        lambda _: batches[get_global_worker().worker_index - 1]
    )
    return AllReduceTraining(given, trainer.workers, **sizes)


@pytest.mark.slow
def test_a_step_on_uneven_batches_is_a_step_on_both_together(trainer):
    alone = make_worker(length=40, kl_coeff=0.2, adam_epsilon=10)
    trainer.reset_config({"adam_epsilon": 10})  # So that a step is in proportion to its gradient.
    start, batch = flat(alone.get_policy().get_weights()), alone.sample()
    [info] = training_on(trainer, [batch[:13], batch[13:]]).take(1)
    known = alone.learn_on_batch(batch)["default_policy"]["learner_stats"]
    for key in ("grad_gnorm", "total_loss"):
        assert info["default_policy"]["learner_stats"][key] == pytest.approx(known[key], rel=1e-5)
    moved = [flat(who.get_policy().get_weights()) - start for who in (trainer, alone)]
    assert relative_error(*moved) < 1e-2


def test_a_worker_without_rows_takes_the_steps_of_the_others(trainer):
    alone = make_worker(length=40, kl_coeff=0.2, adam_epsilon=10)
    trainer.reset_config({"adam_epsilon": 10})
    start, batch = flat(alone.get_policy().get_weights()), alone.sample()
    training_on(trainer, [batch[:0], batch]).take(1)
    alone.learn_on_batch(batch)
    local, *remote = everyones_weights(trainer)
    assert_same(remote, [local, local])
    moved = [flat(who.get_policy().get_weights()) - start for who in (trainer, alone)]
    assert relative_error(*moved) < 1e-2


def test_workers_with_different_numbers_of_minibatches_do_not_wait_for_ever(trainer):
    batch = make_worker(length=40).sample()
    training_on(trainer, [batch[:13], batch[13:]], sgd_minibatch_size=16).take(1)
    steps = trainer.workers.foreach_policy(lambda p, _: p.get_state()["learner"]["optimizer"])
    assert [optimizer["steps"] for optimizer in steps] == [0, 5, 5]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("nan", NonFiniteError, "'value_targets'.*from worker 2"),
        ("raise", ZeroDivisionError, "in the loss"),
    ],
)
def test_one_workers_fault_is_raised_and_training_can_go_on(trainer, fault, error, message):
    def set_fault(value):
        trainer.workers.foreach_worker(
            lambda w: setattr(w.get_policy(), "fault", value if w.worker_index == 2 else None)
        )

    trainer.train()
    before = everyones_weights(trainer)
    set_fault(fault)
    with pytest.raises(error, match=message):
        trainer.train()
    assert_same(everyones_weights(trainer), before)
    set_fault(None)
    assert trainer.train()["info"]["num_steps_trained"] == 256


def test_workers_that_have_drifted_apart_are_noticed(trainer):
    def nudge(worker):
        worker.get_policy().model.value.head.bias.data += worker.worker_index

    trainer.workers.foreach_worker(nudge)
    with pytest.raises(RuntimeError, match="no longer the same"):
        trainer.train()


def test_the_local_policys_weights_reach_the_workers_and_it_saves_their_optimizer(
    trainer, tmp_path
):
    policy = trainer.get_policy()
    policy.set_weights(policy.get_weights() | {"value.head.bias": np.array([100.0])})
    trainer.train()
    assert policy.get_weights()["value.head.bias"] == pytest.approx([100], abs=0.1)
    trainer.save(tmp_path)
    assert policy.get_state()["learner"]["optimizer"]["steps"] == 8


def test_every_socket_of_the_workers_is_on_loopback(trainer):
    trainer.train()
    pids = trainer.workers.foreach_worker(lambda worker: os.getpid())[1:]
    sockets = [socket for pid in pids for socket in psutil.Process(pid).net_connections()]
    addresses = [ipaddress.ip_address(a.ip) for s in sockets for a in (s.laddr, s.raddr) if a]
    assert addresses and all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses)


@pytest.mark.slow
def test_it_resumes_exactly_with_batch_norm_and_normalisers(trainer, tmp_path):
    config = CONFIG | {"model": {"custom_model": Normalised}, "observation_filter": "MeanStdFilter"}
    trainer._restart(config)
    trainer.train()
    trainer.save(tmp_path)
    trainer.train()
    expected = everyones_weights(trainer)
    assert_same(expected[1], expected[2])
    assert expected[1]["default_policy"]["normalizer.obs.rows"] == 256
    trainer._restart(config)
    trainer.restore(tmp_path)
    trainer.train()
    assert_same(everyones_weights(trainer), expected)


@pytest.mark.slow
def test_a_worker_that_a_checkpoint_lacks_gets_the_others_optimizer(trainer, tmp_path):
    with type(trainer)(CONFIG | {"num_workers": 1}) as smaller:
        smaller.train()
        smaller.save(tmp_path)
    trainer.restore(tmp_path)
    trainer.train()
    assert_same(*everyones_weights(trainer)[1:])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"framework": "tf2"}, "PyTorch only"),
        ({"num_workers": 0}, "learns on its workers"),
        ({"num_gpus": 1}, "'num_gpus_per_worker'"),
        ({"num_gpus_per_worker": 0.5}, "a whole GPU for each worker"),
        ({"sgd_minibatch_size": 1}, "Raise it to 2"),
        ({"num_gpus_per_worker": 16}, "16 GPUs each would wait for ever"),
    ],
)
def test_what_cannot_work_is_refused(changes, message, ray_cluster):
    with pytest.raises(ConfigError, match=message):
        DDPPOTrainer(CONFIG | changes)


def test_the_operator_wants_batches_on_real_workers():
    workers = stand_in_workers(2, [SampleBatch(obs=[1])])
    with pytest.raises(TypeError, match="mode='raw'"):
        AllReduceTraining(ParallelRollouts(workers), workers)
    with pytest.raises(ConfigError, match="needs remote workers"):
        AllReduceTraining(ParallelRollouts(workers, mode="raw"), workers)
