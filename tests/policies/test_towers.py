import threading

import numpy as np
import pytest
import torch

from rollflow import ConfigError, NonFiniteError
from rollflow.policies import A2CPolicy, PPOPolicy, ops, ppo_loss, pure
from tests.helpers import FRAMEWORKS, assert_same, flat, make_worker, relative_error
from tests.policies.test_compiling import SETTINGS, KeepsAWeight
from tests.policies.test_models import Small


class PerRow(PPOPolicy):
    @pure
    def loss(self, model, dist_class, batch):
        loss, statistics = ppo_loss(self, model, dist_class, batch)
        self.errors = model.value_function() - batch["value_targets"]
        return loss, {**statistics, "td_error": self.errors}

    @pure
    def stats(self, batch):
        """From what the loss left behind, and from `self.model`. Each must be this tower's."""
        extremes = {"min_error": self.errors, "max_error": self.errors}
        return extremes | {
            "error": ops.mean(self.errors),
            "value": ops.mean(self.model.value_function()),
        }


def off_policy_batch(rows, **arguments):
    """Weights that have moved on from those that sampled it, so that every term is at work."""
    worker = make_worker(length=rows, num_envs=1, **SETTINGS, **arguments)
    batch = worker.sample()
    batch["vf_preds"][::2] = batch["value_targets"][::2]
    for _ in range(20):
        worker.learn_on_batch(batch)
    return batch, worker.get_policy().get_state()


def on_towers(towers, state, policy=PerRow, **arguments):
    worker = make_worker(policy=policy, num_gpus=towers, _fake_gpus=True, **SETTINGS, **arguments)
    worker.get_policy().set_state(state)
    return worker.get_policy()


@pytest.mark.parametrize(
    ("framework", "compile", "env", "counts"),
    [
        *[(f, False, env, (2, 3, 4)) for f in FRAMEWORKS for env in ("CartPole-v1", "Pendulum-v1")],
        pytest.param("tf2", True, "CartPole-v1", (2, 3, 4), marks=pytest.mark.slow),
        pytest.param("torch", True, "CartPole-v1", (2,), marks=pytest.mark.slow),
    ],
)
def test_any_number_of_towers_gives_the_gradients_and_statistics_of_one(
    framework, compile, env, counts
):
    batch, state = off_policy_batch(67, env=env)
    one = on_towers(1, state, framework=framework, env=env)
    expected, known = one.compute_gradients(batch)
    in_order = one.compute_values(batch["obs"]) - batch["value_targets"]
    assert known["learner_stats"]["max_error"] == pytest.approx(in_order.max(), rel=1e-5)
    for towers in counts:
        policy = on_towers(towers, state, framework=framework, env=env, compile=compile)
        actual, info = policy.compute_gradients(batch)
        assert bool(policy.learner.compilations) == compile
        errors = [relative_error(flat(actual, n), flat(expected, n)) for n in ("policy", "value")]
        print(f"{towers} towers: policy {errors[0]:.1e}, value {errors[1]:.1e}")
        assert max(errors) < 1e-5
        assert info["learner_stats"] == pytest.approx(known["learner_stats"], rel=1e-5, abs=1e-7)
        np.testing.assert_allclose(info["td_error"], in_order, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("framework", "compile"), [("torch", False), ("tf2", False), ("tf2", True)]
)
def test_epochs_on_towers_equal_those_on_one_even_with_fewer_rows_left_than_towers(
    framework, compile
):
    batch, state = off_policy_batch(34)
    moved, infos = [], []
    for towers in (1, 3):
        policy = on_towers(towers, state, framework=framework, compile=compile)
        policy.load_batch_into_buffer(batch)
        infos.append(policy.learn_epochs(2, 16))
        moved.append(flat(policy.get_weights()) - flat(state["weights"]))
    assert relative_error(moved[1], moved[0]) < 1e-4
    assert infos[1]["learner_stats"] == pytest.approx(infos[0]["learner_stats"], rel=1e-4, abs=1e-6)
    np.testing.assert_allclose(infos[1]["td_error"], infos[0]["td_error"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_towers_follow_new_weights_and_settings(framework):
    batch, state = off_policy_batch(20)
    gradients = []
    for towers in (1, 2):
        policy = make_worker(framework=framework, num_gpus=towers, _fake_gpus=True).get_policy()
        policy.learn_on_batch(batch)
        policy.set_weights(state["weights"])
        policy.hyper["entropy_coeff"] = 3
        gradients.append(flat(policy.compute_gradients(batch)[0], "policy"))
    assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_nan_on_the_last_tower_changes_nothing(framework):
    batch, state = off_policy_batch(20)
    policy = on_towers(3, state, framework=framework)
    batch["advantages"][19] = np.nan
    with pytest.raises(NonFiniteError, match="'advantages'.*row 19"):
        policy.learn_on_batch(batch)
    assert_same(policy.get_weights(), state["weights"])
    assert_same(policy.get_state()["learner"]["optimizer"], state["learner"]["optimizer"])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_moving_to_other_devices_keeps_what_was_learned(framework):
    batch, state = off_policy_batch(20)
    moved, made = (on_towers(towers, state, framework=framework) for towers in (0, 2))
    moved.use_devices(2, fake=True)
    for policy in (moved, made):
        policy.learn_on_batch(batch)
    assert_same(moved.get_state(), made.get_state())


class Shared(Small):
    """One layer under three names, with a hook on its gradient."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.middle = torch.nn.Linear(16, 16)
        self.logits, self.value = (
            torch.nn.Sequential(self.middle, head) for head in (self.logits, self.value)
        )
        self.middle.bias.register_hook(lambda gradient: 0 * gradient)


@pytest.mark.parametrize(
    ("towers", "compile"), [(2, False), pytest.param(1, True, marks=pytest.mark.slow)]
)
def test_a_layer_with_several_names_and_a_hook_trains_as_it_does_eagerly_on_one(towers, compile):
    moved = []
    for settings in ({}, {"num_gpus": towers, "_fake_gpus": True, "compile": compile}):
        worker = make_worker(model={"custom_model": Shared}, **settings)
        policy, batch = worker.get_policy(), worker.sample()
        start = policy.get_weights()
        for _ in range(3):
            policy.learn_on_batch(batch)
        moved.append({name: weight - start[name] for name, weight in policy.get_weights().items()})
    assert relative_error(*(flat(each, "middle") for each in moved)) < 1e-3
    assert not moved[1]["middle.bias"].any() and policy.learner.compilations == compile


def test_the_towers_backward_passes_run_at_the_same_time():
    meeting = threading.Barrier(3, timeout=20)
    arrivals = []

    class Meeting(PPOPolicy):
        def loss(self, *arguments):
            loss, _ = ppo_loss(self, *arguments)
            loss.register_hook(lambda _: arrivals.append(meeting.wait()))
            return loss

    worker, threads = (
        make_worker(policy=Meeting, num_gpus=3, _fake_gpus=True),
        threading.enumerate(),
    )
    worker.learn_on_batch(worker.sample())
    assert sorted(arrivals) == [0, 1, 2] and threading.enumerate() == threads


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_one_buffer_loads_while_another_trains(framework):
    inside, loaded = threading.Event(), threading.Event()

    class Pausing(PPOPolicy):
        def loss(self, model, dist_class, batch):
            inside.set()
            assert loaded.wait(20)
            return ppo_loss(self, model, dist_class, batch)[0], {"td_error": batch["row"]}

    worker = make_worker(policy=Pausing, framework=framework, num_gpus=2, _fake_gpus=True)
    policy, batch = worker.get_policy(), worker.sample()
    batch["row"] = np.arange(64.0)
    loaded.set()
    for index in (0, 1):
        policy.load_batch_into_buffer(batch[:32], index)
        policy.learn_epochs(1, 0, index)
    inside.clear(), loaded.clear()

    def load():
        inside.wait(20)
        policy.load_batch_into_buffer(batch[32:], 1)
        loaded.set()

    loader = threading.Thread(target=load)
    loader.start()
    rows = [policy.learn_epochs(1, 0, index)["td_error"] for index in (0, 1)]
    loader.join()
    assert np.concatenate(rows).tolist() == list(range(64))


def test_a_weight_that_only_the_first_tower_would_train_is_an_error():
    worker = make_worker(policy=KeepsAWeight, num_gpus=2, _fake_gpus=True)
    with pytest.raises(ConfigError, match="reference kept outside"):
        worker.learn_on_batch(worker.sample())


def test_a_loss_that_spans_rows_refuses_towers():
    class TopHalf(A2CPolicy):
        supports_towers = False

    with pytest.raises(ConfigError, match="TopHalf cannot share a minibatch among 2 fake GPUs"):
        make_worker(policy=TopHalf, num_gpus=2, _fake_gpus=True)


def test_weights_saved_from_a_data_parallel_wrapper_load():
    source, target = (make_worker(seed=seed).get_policy() for seed in (1, 2))
    saved = torch.nn.DataParallel(source.model).state_dict()
    assert all(name.startswith("module.") for name in saved)
    target.set_weights(saved)
    assert_same(target.get_weights(), source.get_weights())
