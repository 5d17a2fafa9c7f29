import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollflow import ConfigError, NonFiniteError, SampleBatch
from rollflow.backends.torch.updater import TorchUpdater
from rollflow.learning.minibatches import minibatch_rows
from rollflow.learning.statistics import reduce_statistic
from rollflow.policies import PPOPolicy, ops, ppo_loss, pure
from tests.helpers import assert_same, flat, make_worker, relative_error


@given(st.integers(1, 200), st.integers(0, 70), st.integers(1, 3))
def test_every_row_trains_once_per_epoch(count, size, epochs):
    minibatches = list(minibatch_rows(count, size, epochs, np.random.default_rng(0)))
    assert max(map(len, minibatches)) == min(size or count, count)
    for epoch in np.concatenate(minibatches).reshape(epochs, count):
        assert sorted(epoch) == list(range(count))


class Recording(PPOPolicy):
    def loss(self, model, dist_class, batch):
        self.seen.append(batch["row"].tolist())
        loss, _ = ppo_loss(self, model, dist_class, batch)
        rows = batch["row"].float()
        return loss, {"row": rows.mean(), "max_row": rows.max(), "td_error": 2 * rows}


def recording():
    worker = make_worker(policy=Recording, length=25)
    batch, policy = worker.sample(), worker.get_policy()
    batch["row"], policy.seen = np.arange(50), []
    return policy, batch


def test_the_loss_sees_every_row_each_epoch_in_a_new_order():
    policy, batch = recording()
    policy.load_batch_into_buffer(batch)
    info = policy.learn_epochs(2, 16)
    assert list(map(len, policy.seen)) == [16, 16, 16, 2] * 2
    first, second = np.concatenate(policy.seen).reshape(2, 50).tolist()
    assert sorted(first) == sorted(second) == list(range(50))
    assert list(range(50)) != first != second
    assert info["learner_stats"]["row"] == pytest.approx(24.5)
    assert info["learner_stats"]["max_row"] == 49
    assert_same(info["td_error"], 2 * np.arange(50))


def test_buffers_are_kept_apart():
    policy, batch = recording()
    policy.load_batch_into_buffer(batch[:20], 0)
    policy.load_batch_into_buffer(batch[20:], 1)
    policy.learn_on_batch(batch[:1])
    policy.learn_on_loaded_batch(3, 1, size=2)
    policy.learn_on_loaded_batch(18, 0, size=5)
    assert policy.seen == [[0], [23, 24], [18, 19]]


def test_statistics_skip_nans():
    assert reduce_statistic("loss", [1, np.nan, 4], [2, 5, 1]) == 2
    assert reduce_statistic("min_q", [np.nan, 3, 4], [1, 1, 1]) == 3
    assert np.isnan(reduce_statistic("loss", [np.nan], [1]))


class WithTorchAdam(PPOPolicy):
    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), self.config["lr"], eps=1e-5)


def test_our_adam_is_pytorchs_and_both_follow_the_learning_rate():
    workers = [make_worker(policy=policy) for policy in (PPOPolicy, WithTorchAdam)]
    batch, start = workers[0].sample(), flat(workers[0].get_policy().get_weights())
    for worker in workers:
        for lr in (1e-3, 1e-3, 5e-3, 1e-4):
            worker.get_policy().hyper["lr"] = lr
            worker.learn_on_batch(batch)
    ours, theirs = (flat(worker.get_policy().get_weights()) - start for worker in workers)
    assert relative_error(ours, theirs) < 1e-4


def test_the_gradient_is_clipped_by_its_whole_norm():
    class WithSGD(PPOPolicy):
        def make_optimizer(self):
            return torch.optim.SGD(self.model.parameters(), lr=1)

    worker = make_worker(policy=WithSGD, grad_clip=0.25)
    policy, batch = worker.get_policy(), worker.sample()
    start, gradient = flat(policy.get_weights()), flat(policy.compute_gradients(batch)[0])
    norm = policy.learn_on_batch(batch)["learner_stats"]["grad_gnorm"]
    assert norm == pytest.approx(np.linalg.norm(gradient)) and norm > 1
    assert relative_error(start - flat(policy.get_weights()), 0.25 * gradient / norm) < 1e-4


def test_the_three_parts_unfused_equal_one_update():
    whole, halves = make_worker().get_policy(), make_worker().get_policy()
    batch = make_worker().sample()
    gradients, _ = halves.compute_gradients(batch)
    parts = [torch.tensor(flat(halves.compute_gradients(b)[0])) for b in (batch[:10], batch[10:])]
    assert relative_error(TorchUpdater.reduce(parts, [10, 54]).numpy(), flat(gradients)) < 1e-5
    whole.learn_on_batch(batch)
    halves.apply_gradients(gradients)
    assert_same(whole.get_weights(), halves.get_weights())


def learned_state(policy):
    return policy.get_weights(), policy.get_state()["learner"]["optimizer"], policy.weights_version


@pytest.mark.parametrize("policy_class", [PPOPolicy, WithTorchAdam])
def test_a_nan_names_its_column_and_worker_and_changes_nothing(policy_class):
    worker = make_worker(policy=policy_class)
    policy, batch = worker.get_policy(), worker.sample()
    policy.learn_on_batch(batch)
    before, spoilt = learned_state(policy), batch.copy()
    spoilt["advantages"][40], spoilt["worker_index"][40] = np.nan, 3
    policy.load_batch_into_buffer(spoilt)
    with pytest.raises(NonFiniteError, match="'advantages'.* row 40, from worker 3"):
        policy.learn_epochs(2, 4)
    for single_step in (policy.compute_gradients, policy.learn_on_batch):
        with pytest.raises(NonFiniteError, match="'advantages'"):
            single_step(spoilt)
    gradients, _ = policy.compute_gradients(batch)
    gradients["value.head.bias"][0] = np.inf
    with pytest.raises(NonFiniteError, match="value.head.bias"):
        policy.apply_gradients(gradients)
    assert_same(learned_state(policy), before)
    policy.learn_on_batch(batch)
    assert np.linalg.norm(flat(policy.get_weights()) - flat(before[0])) > 0


def test_a_nan_made_by_the_loss_names_the_term():
    class Careless(PPOPolicy):
        @pure
        def loss(self, model, dist_class, batch):
            bonus = ops.mean(ops.sqrt(model(batch)[0] - 9))
            return bonus, {"bonus": bonus}

    worker = make_worker(policy=Careless)
    with pytest.raises(NonFiniteError, match="batch is finite.*bonus"):
        worker.learn_on_batch(worker.sample())


def test_a_missing_column_is_named():
    with pytest.raises(KeyError, match="reads 'action_dist_inputs'"):
        make_worker().learn_on_batch(SampleBatch(obs=np.zeros((2, 4))))


def test_weights_are_copies_and_are_set_whole_or_not_at_all():
    policy = make_worker().get_policy()
    before, changed = policy.get_weights(), policy.get_weights()
    for array in changed.values():
        array += 1
    with pytest.raises(ValueError, match=r"value.head.bias has shape \(2,\)"):
        policy.set_weights(changed | {"value.head.bias": np.zeros(2)})
    assert_same(policy.get_weights(), before)
    policy.set_weights(changed)
    assert_same(policy.get_weights(), changed)


@pytest.mark.parametrize("policy_class", [PPOPolicy, WithTorchAdam])
def test_a_policy_goes_on_exactly_from_its_state(policy_class):
    worker = make_worker(policy=policy_class, kl_coeff=0.2)
    first, batch = worker.get_policy(), worker.sample()
    second = make_worker(policy=policy_class, kl_coeff=0.2, seed=5).get_policy()
    first.learn_on_batch(batch)
    first.update_kl(1.0)
    second.set_state(first.get_state())
    for policy in (first, second):
        policy.load_batch_into_buffer(batch)
        policy.learn_epochs(2, 16)
    assert_same(first.get_state(), second.get_state())


@pytest.mark.parametrize(("kl", "factor"), [(0.001, 0.5), (0.01, 1), (0.1, 1.5)])
def test_the_kl_penalty_adapts(kl, factor):
    assert make_worker(kl_coeff=0.2).get_policy().update_kl(kl) == pytest.approx(0.2 * factor)
    assert make_worker(kl_coeff=0).get_policy().update_kl(kl) == 0


def test_weights_that_are_rebound_frozen_or_thawed_are_followed():
    worker = make_worker()
    policy, batch = worker.get_policy(), worker.sample()

    def changed():
        before = policy.get_weights()
        policy.learn_on_batch(batch)
        return {
            name.split(".")[0]
            for name, w in policy.get_weights().items()
            if (w != before[name]).any()
        }

    vector = torch.nn.utils.parameters_to_vector(policy.model.parameters()).detach()
    torch.nn.utils.vector_to_parameters(0.5 * vector, policy.model.parameters())
    assert np.abs(policy.compute_values(batch["obs"])).mean() < np.abs(batch["vf_preds"]).mean() / 2
    assert changed() == {"policy", "value"}
    policy.model.policy.requires_grad_(False)
    assert changed() == {"value"}
    policy.model.policy.requires_grad_(True)
    assert changed() == {"policy", "value"}
    policy.model.requires_grad_(False)
    for _ in range(2):
        with pytest.raises(ConfigError, match="no weights to train"):
            changed()
