import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollflow import ConfigError
from rollflow.algorithms import PPOTrainer
from rollflow.learning.minibatches import by_share, minibatch_rows
from rollflow.policies import IMPALAPolicy, VMPOPolicy
from tests.helpers import FRAMEWORKS, flat, make_worker, relative_error
from tests.policies.pretend_gpus import pretend_gpus
from tests.policies.test_towers import PerRow

TOWERS = {"num_gpus": 3, "_fake_gpus": True, "compile": False}


@given(st.integers(1, 5), st.integers(1, 6), st.integers(0, 60), st.sampled_from([None, 1, 2]))
def test_each_epoch_takes_every_row_once_and_evenly_from_the_shares(shares, each, more, parts):
    count, rng = 2 * shares + more, np.random.default_rng(0)
    epoch = list(minibatch_rows(count, shares * each, 1, rng, parts, shares=shares))
    assert sorted(np.concatenate([by_share(rows, shares) for rows in epoch])) == [*range(count)]
    assert len(epoch) == (parts or -(-count // (shares * each)))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("policy", [PerRow, IMPALAPolicy, VMPOPolicy])
def test_the_same_minibatches_give_the_same_update(framework, policy):
    changes, infos = [], []
    for is_sharded in (False, True):
        config = {"framework": framework, "shard_batches": is_sharded, **TOWERS}
        worker = make_worker(policy=policy, length=25, **config)
        own, batch = worker.get_policy(), worker.sample()
        batch["advantages"] = np.random.default_rng(0).normal(size=50)  # V-MPO ranks ties by order.
        start, gradients = flat(own.get_weights()), own.compute_gradients(batch)[0]
        own.load_batch_into_buffer(batch)
        infos.append(own.learn_epochs(2, 12, shuffle=False))
        changes.append(np.concatenate([flat(gradients), flat(own.get_weights()) - start]))
    assert relative_error(*changes) < 1e-4
    assert infos[1]["learner_stats"] == pytest.approx(infos[0]["learner_stats"], 1e-3, 1e-5)
    assert infos[1].get("td_error", 0) == pytest.approx(infos[0].get("td_error", 0), 1e-4)


def test_each_gpu_gets_and_holds_only_its_share(monkeypatch):
    with pretend_gpus(monkeypatch, 4) as record:
        worker = make_worker(length=64, num_gpus=4, shard_batches=True)
        policy, batch = worker.get_policy(), worker.sample()
        record.clear()
        policy.load_batch_into_buffer(batch)
        policy.learn_epochs(2, 32)
        assert [(gpu, shape) for gpu, shape, _ in record.uploads if shape[1:] == (4,)] == [
            (gpu, (32, 4)) for gpu in range(4)
        ]
        assert policy.learner.updater.loaded("obs", 0).shape == (32, 4)


def test_a_minibatch_that_cannot_take_evenly_is_refused():
    config = {**TOWERS, "shard_batches": True}
    with pytest.raises(ConfigError, match="multiple of the 3 towers, not 256"):
        PPOTrainer(config, "CartPole-v1")
    worker = make_worker(**config)
    worker.get_policy().load_batch_into_buffer(worker.sample())
    with pytest.raises(ValueError, match="must start at a multiple of 3"):
        worker.get_policy().learn_on_loaded_batch(1, size=4)


def test_a_model_with_memory_gets_whole_batches_with_one_notice(said):
    worker = make_worker(model={"use_gru": True}, shard_batches=True, **TOWERS)
    worker.learn_on_batch(worker.sample())
    [notice] = said
    assert "every tower holds every row" in notice
