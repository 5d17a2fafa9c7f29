"""On simulated GPUs: what crosses to and from the host, and when the host has to wait."""

import numpy as np
import pytest
import torch

from rollflow import NonFiniteError
from rollflow.algorithms import (
    A2CTrainer,
    APPOTrainer,
    DQNTrainer,
    IMPALATrainer,
    PPOTrainer,
    SACTrainer,
    VMPOTrainer,
)
from rollflow.envs.torch import TensorCartPole
from rollflow.execution import CollectMetrics
from rollflow.policies import APPOPolicy, DualPPOPolicy, IMPALAPolicy, PPOPolicy, VMPOPolicy
from tests.envs.tensor_envs import SteppedCartPole, TensorPendulum
from tests.helpers import assert_same, make_worker
from tests.policies.pretend_gpus import pretend_gpus
from tests.policies.test_models import observing, pixels

ENVS, STEPS = 6, 8
FRAGMENT = {"num_envs_per_worker": ENVS, "rollout_fragment_length": STEPS}
EPISODE_STATISTICS = (2, ENVS, STEPS)  # The rewards, and the flags.
BASE = {**FRAGMENT, "seed": 0, "compile": False, "timesteps_per_iteration": 4 * ENVS * STEPS}
EPOCHS = {"train_batch_size": 2 * ENVS * STEPS, "sgd_minibatch_size": 32, "num_sgd_iter": 2}
FILTERS = {"observation_filter": "MeanStdFilter", "normalize_rewards": True, "clip_rewards": 5}
REPLAY = {"learning_starts": 50, "buffer_size": 150, "observation_filter": "MeanStdFilter"}
SMALL = {"model": {"fcnet_hiddens": [8]}}


@pytest.mark.parametrize(
    ("trainer_class", "env", "config"),
    [
        (PPOTrainer, TensorCartPole, EPOCHS | FILTERS),
        (PPOTrainer, TensorCartPole, EPOCHS | {"num_gpus": 2}),
        (PPOTrainer, TensorPendulum, EPOCHS | {"num_gpus": 2, "shard_batches": True}),
        (PPOTrainer, SteppedCartPole, EPOCHS),
        (A2CTrainer, TensorCartPole, {"train_batch_size": ENVS * STEPS}),
        (DQNTrainer, TensorCartPole, REPLAY | {"worker_side_prioritization": True}),
        (DQNTrainer, TensorCartPole, REPLAY | {"prioritized_replay": False, "num_gpus": 2}),
        (SACTrainer, TensorPendulum, REPLAY | SMALL | {"training_intensity": 4}),
    ],
)
def test_between_two_reports_only_the_episode_statistics_go_to_the_host(
    trainer_class, env, config, monkeypatch
):
    before_each_report, report = [], CollectMetrics.__call__

    def reporting(self, *item):
        before_each_report.append((record.downloads.copy(), record.host_waits))
        result = report(self, *item)
        record.clear()
        return result

    monkeypatch.setattr(CollectMetrics, "__call__", reporting)
    config = {**BASE, "num_gpus": 1, **config}
    with pretend_gpus(monkeypatch, 2) as record, trainer_class(config, env) as trainer:
        results = [trainer.train() for _ in range(3)]
        sampled = trainer.workers.local_worker().sample()
        assert {column.device for column in sampled.values()} == {torch.device("cuda:0")}
    for result, (downloads, waits) in zip(results[1:], before_each_report[1:], strict=True):
        fragments = result["timesteps_this_iter"] // (ENVS * STEPS)
        assert downloads == fragments * [EPISODE_STATISTICS]
        assert waits == fragments > 1
        statistics = result["info"]["learner"]["default_policy"]["learner_stats"]
        assert type(statistics) is dict
        assert np.isfinite(statistics["total_loss"])


@pytest.mark.parametrize(
    ("trainer_class", "config"),
    [
        (VMPOTrainer, EPOCHS),
        (IMPALATrainer, {"num_workers": 0, "train_batch_size": ENVS * STEPS}),
        (APPOTrainer, {"num_workers": 0, "train_batch_size": ENVS * STEPS}),
        (PPOTrainer, EPOCHS | {"kl_coeff": 0.2, "curiosity": {"type": "icm", "dual": True}}),
        (PPOTrainer, EPOCHS | {"model": {"use_lstm": True}}),
    ],
)
def test_the_other_algorithms_train_evaluate_and_resume_with_tensors(
    trainer_class, config, monkeypatch, tmp_path
):
    config = {**BASE, "num_gpus": 1, "_fake_gpus": True, "evaluation_duration": 1, **config}
    with trainer_class(config, TensorCartPole) as trainer:
        statistics = trainer.train()["info"]["learner"]["default_policy"]["learner_stats"]
        assert np.isfinite(statistics["total_loss"])
        assert trainer.evaluate()["evaluation"]["episode_reward_mean"] > 0
        trainer.restore(trainer.save(tmp_path))
        assert trainer.train()["training_iteration"] == 2


@pytest.mark.parametrize("policy", [VMPOPolicy, IMPALAPolicy, APPOPolicy, DualPPOPolicy])
def test_the_other_policies_sample_and_learn_with_every_column_on_the_gpu(policy, monkeypatch):
    with pretend_gpus(monkeypatch, 2) as record:
        worker = make_worker(TensorCartPole, policy, STEPS, ENVS, num_gpus=2, compile=False)
        worker.sample()
        record.clear()
        batch = worker.sample()
        if policy is DualPPOPolicy:
            batch.update(twin_advantages=batch["rewards"], twin_value_targets=batch["rewards"])
        worker.get_policy().load_batch_into_buffer(batch[1:].take(np.arange(40)[::-1]))
        info = worker.get_policy().learn_epochs(2, 16)
        assert record.downloads == [EPISODE_STATISTICS] or policy is VMPOPolicy
        assert np.isfinite(info["learner_stats"]["total_loss"])


def test_with_a_memory_only_flags_follow_the_episode_statistics_to_the_host(monkeypatch):
    with pretend_gpus(monkeypatch, 2) as record:
        config = {"model": {"use_lstm": True}, "num_gpus": 2, "compile": False}
        worker = make_worker(TensorCartPole, PPOPolicy, STEPS, ENVS, **config)
        for _ in range(2):
            record.clear()
            worker.get_policy().load_batch_into_buffer(worker.sample())
            worker.get_policy().learn_epochs(3, 16)
    assert record.downloads == [EPISODE_STATISTICS, *3 * [(ENVS * STEPS,)]]
    assert record.host_waits == 4


def test_a_gradient_that_is_not_finite_is_undone_at_once_and_reported_when_read(monkeypatch):
    with pretend_gpus(monkeypatch, 1):
        worker = make_worker(TensorCartPole, num_gpus=1, compile=False)
        policy, good, bad = worker.get_policy(), worker.sample(), worker.sample()
        bad["advantages"][-1] = np.nan
        before = policy.get_state()
        policy.load_batch_into_buffer(bad)
        policy.learn_epochs(1, 16, shuffle=False)
        of_good = policy.learn_on_batch(good)
        for key in ("weights", "learner"):
            assert_same(policy.get_state()[key], before[key])
        with pytest.raises(NonFiniteError, match="since its statistics were last read"):
            of_good["learner_stats"]["total_loss"]
        assert np.isfinite(policy.learn_on_batch(good)["learner_stats"]["total_loss"])
        with pytest.raises(NonFiniteError, match="'advantages' holds a NaN.*row 63"):
            dict(policy.learn_on_batch(bad)["learner_stats"])
        policy.learn_on_batch(bad)
        with pytest.raises(NonFiniteError, match="since its statistics were last read"):
            policy.learn_on_batch(good.to_numpy())
        (statistics := policy.learn_on_batch(good)["learner_stats"])["own"] = 1
        assert {"own", "total_loss"} < dict(statistics).keys()


@pytest.mark.parametrize(
    ("policy", "model"),
    [(VMPOPolicy, {}), (VMPOPolicy, {"use_gru": True}), (PPOPolicy, {"use_attention": True})],
)
def test_the_host_waits_no_more_often_for_more_epochs(policy, model, monkeypatch):
    with pretend_gpus(monkeypatch, 2) as record:
        worker = make_worker(policy=policy, model=model, num_gpus=2, compile=False)
        policy, batch, waits = worker.get_policy(), worker.sample(), []
        for epochs in (1, 1, 4):
            record.clear()
            policy.load_batch_into_buffer(batch)
            policy.learn_epochs(epochs, 16)
            waits.append(record.host_waits)
    assert waits[1] == waits[2]


def test_a_small_model_samples_numpy_environments_without_a_wait_for_each_step(monkeypatch):
    with pretend_gpus(monkeypatch, 1) as record:
        waits = []
        for length in (4, 40):
            worker = make_worker(length=length, num_gpus=1)
            record.clear()
            batch = worker.sample()
            waits.append(record.host_waits)
    assert waits[0] == waits[1] <= 3
    assert_same(batch["actions"], make_worker(length=40).sample()["actions"])


def test_images_cross_as_bytes_and_without_a_wait(monkeypatch):
    with pretend_gpus(monkeypatch, 1) as record:
        worker = make_worker(observing(pixels(8, 8, 3)), length=4, num_gpus=1, compile=False)
        record.clear()
        record.uploaded_types.clear()
        worker.learn_on_batch(worker.sample())
    assert {dtype for axes, dtype in record.uploaded_types if axes == 4} == {torch.uint8}
    assert all(is_free for *_, is_free in record.uploads)
