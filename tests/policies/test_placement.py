"""Where tensors are, and when they move."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
import torch

from rollflow import load_policy
from rollflow.algorithms import PPOTrainer
from rollflow.backends.tf2 import devices as tf_devices
from rollflow.envs import MatchingEnv
from rollflow.policies import PPOPolicy, ppo_loss, pure
from tests.helpers import flat, make_worker, relative_error
from tests.policies.pretend_gpus import pretend_gpus
from tests.policies.test_compiling import Normalised
from tests.policies.test_learner import WithTorchAdam
from tests.policies.test_models import NEST, observing, pixels

ROWS = 50


def trained(policy, batch, epochs=2):
    policy.load_batch_into_buffer(batch)
    policy.learn_epochs(epochs, 16)
    return flat(policy.get_weights())


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"policy": WithTorchAdam},
        {"model": {"custom_model": Normalised}, "length": 32},
        {"env": MatchingEnv, "env_config": {"space": NEST}},
        {"env": observing(pixels(8, 8, 3)), "model": {"fcnet_hiddens": [8]}},
    ],
    ids=["default", "users optimizer", "users model", "nests", "images"],
)
def test_no_tensor_meets_one_on_another_gpu(arguments, monkeypatch):
    arguments = {"length": 25, "num_gpus": 3, **arguments}
    on_cpu = make_worker(**arguments, _fake_gpus=True)
    batch = on_cpu.sample()
    expected = trained(on_cpu.get_policy(), batch)
    with pretend_gpus(monkeypatch, 3):
        worker = make_worker(**arguments)
        policy = worker.get_policy()
        assert {weight.device for weight in policy.model.parameters()} == {torch.device("cuda:0")}
        assert relative_error(trained(policy, batch), expected) < 1e-4
        policy.apply_gradients(policy.compute_gradients(worker.sample())[0])
        policy.set_state(policy.get_state())
        policy.use_devices(0)
        assert np.isfinite(trained(policy, batch)).all()


def test_the_pretend_gpus_notice_a_tensor_on_the_wrong_one(monkeypatch):
    class Careless(PPOPolicy):
        def loss(self, *arguments):
            return ppo_loss(self, *arguments)[0] * torch.ones(1, device="cuda:0").sum()

    with pretend_gpus(monkeypatch, 2), pytest.raises(RuntimeError, match="cuda:0.*cuda:1"):
        worker = make_worker(policy=Careless, num_gpus=2)
        worker.learn_on_batch(worker.sample())


def test_a_batch_crosses_to_each_gpu_once_and_the_host_waits_only_at_the_end(monkeypatch):
    with pretend_gpus(monkeypatch, 2) as record:
        worker = make_worker(length=ROWS // 2, num_gpus=2)
        policy, batch, seen = worker.get_policy(), worker.sample(), {}
        for epochs in (1, 1, 7):
            record.clear()
            policy.load_batch_into_buffer(batch)
            loaded = Counter(record.uploads)
            policy.learn_epochs(epochs, 10)
            seen[epochs] = loaded, record.uploads[loaded.total() :], record.host_waits
    # Observations, logits, and four columns of one number a row.
    shapes = {(ROWS, 4): 1, (ROWS, 2): 1, (ROWS,): 4}
    expected = {(gpu, shape, True): n for gpu in (0, 1) for shape, n in shapes.items()}
    for epochs, (loaded, later, _) in seen.items():
        assert loaded == expected
        assert later == [(gpu, (epochs * ROWS,), True) for gpu in (0, 1)]  # The rows' order.
    assert seen[1][2] == seen[7][2] <= 4
    assert len(record.streams_copied_on - {None}) == 2


def test_a_trainer_on_gpus_saves_a_policy_that_opens_on_a_cpu(monkeypatch, tmp_path):
    config = {"num_gpus": 2, "train_batch_size": 64, "num_sgd_iter": 1, "evaluation_duration": 1}
    with pretend_gpus(monkeypatch, 2), PPOTrainer(config, "CartPole-v1") as trainer:
        trainer.train()
        trainer.evaluate()
        trainer.save(tmp_path)
        weights = flat(trainer.get_policy().get_weights())
    monkeypatch.undo()
    assert (flat(load_policy(tmp_path).get_weights()) == weights).all()


class Locating(PPOPolicy):
    @pure
    def loss(self, model, dist_class, batch):
        loss, statistics = ppo_loss(self, model, dist_class, batch)
        weight = tf.convert_to_tensor(model.by_name["value.head.bias"])
        tensors = [batch["obs"], weight, self.hyper["clip_param"], loss]
        self.places.append({tensor.device[-5:] for tensor in tensors})
        return loss, statistics


@pytest.mark.parametrize("compile", [False, True])
def test_on_tensorflow_a_batch_crosses_once_and_each_tower_keeps_to_its_device(
    compile, monkeypatch
):
    worker = make_worker(
        policy=Locating, length=32, framework="tf2", num_gpus=2, _fake_gpus=True, compile=compile
    )
    policy, batch, uploads = worker.get_policy(), worker.sample(), []
    policy.places, upload = [], tf_devices.upload
    traced, function_class = [], type(tf.function(lambda: None))
    trace = function_class.get_concrete_function
    monkeypatch.setattr(
        function_class, "get_concrete_function", lambda *x: traced.append(trace(*x)) or traced[-1]
    )
    trained(policy, batch, epochs=1)
    assert policy.places[:2] == [{"CPU:0"}, {"CPU:1"}]

    def recorded(value, device):
        result = upload(value, device)
        uploads.append((result.backing_device[-5:], tuple(result.shape)))
        return result

    monkeypatch.setattr(tf_devices, "upload", recorded)
    counts = []
    for epochs in (1, 5):
        uploads.clear()
        trained(policy, batch, epochs)
        counts.append(len(uploads))
        assert [device for device, shape in uploads if shape == (64, 4)] == ["CPU:0", "CPU:1"]
    assert counts[0] == counts[1]
    if compile:
        [program] = traced
        calls = [op for op in program.graph.get_operations() if "PartitionedCall" in op.type]
        assert [op.device[-5:] for op in calls] == ["CPU:0", "CPU:1", "CPU:0"]
