import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from rollflow import ConfigError, NonFiniteError, load_policy
from rollflow.algorithms import PPOTrainer
from rollflow.envs import MatchingEnv, WithActionMask
from rollflow.learning import compile_schedule
from rollflow.policies import (
    A2CPolicy,
    Distribution,
    PPOPolicy,
    add_advantages,
    build_policy_class,
    ops,
    ppo_loss,
    pure,
)
from rollflow.policies.tf2 import KerasModel
from tests.helpers import assert_same, flat, make_worker, relative_error, run_python
from tests.policies.test_compiling import SETTINGS, Branching, ReadsTheNumber, Unmarked
from tests.policies.test_models import NEST, Picky, Small, observing, pixels
from tests.policies.test_towers import off_policy_batch


def tf_worker(*arguments, **config):
    return make_worker(*arguments, framework="tf2", **config)


class SmallKeras(KerasModel):
    def __init__(self, obs_space, action_space, num_outputs, model_config):
        super().__init__(obs_space, action_space, num_outputs, model_config)
        self.body = keras.Sequential([keras.layers.Dense(16, "tanh")])
        self.logits, self.value = keras.layers.Dense(num_outputs), keras.layers.Dense(1)

    def forward(self, batch):
        self.hidden = self.body(batch["obs_flat"])
        return self.logits(self.hidden), []

    def value_function(self):
        return self.value(self.hidden)[:, 0]


CASES = {
    "discrete": {},
    "continuous": {"env": "Pendulum-v1", "observation_filter": "MeanStdFilter"},
    "nests": {"env": MatchingEnv, "env_config": {"space": NEST}},
    "masks": {"env": lambda _: WithActionMask(Picky())},
    "images": {
        "env": observing(pixels(9, 8, 3)),
        "model": {"vf_share_layers": False, "fcnet_hiddens": [8]},
    },
}


@pytest.mark.parametrize("policy_class", [PPOPolicy, A2CPolicy])
@pytest.mark.parametrize("case", CASES)
def test_both_frameworks_give_the_same_loss_and_gradients(case, policy_class):
    arguments = {"policy": policy_class, **CASES[case]}
    batch, state = off_policy_batch(40, **arguments)
    results = []
    for framework, compile in [("torch", False), ("tf2", False), ("tf2", True)]:
        worker = make_worker(framework=framework, compile=compile, **SETTINGS, **arguments)
        worker.get_policy().set_state(state)
        results.append(worker.get_policy().compute_gradients(batch))
        assert worker.get_policy().learner.compilations == compile
    (expected, known), *others = results
    for actual, info in others:
        errors = [relative_error(flat(actual, n), flat(expected, n)) for n in ("policy", "value")]
        print(f"policy {errors[0]:.1e}, value {errors[1]:.1e}")
        assert max(errors) < 1e-4
        assert info["learner_stats"] == pytest.approx(known["learner_stats"], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    "name",
    "abs exp tanh relu elu silu sigmoid softplus mean sum_last argmax log_softmax to_int".split(),  # noqa: SIM905
)
def test_ops_agree_with_numpy(name):
    x, op = 5 * np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32), getattr(ops, name)
    np.testing.assert_allclose(op(x), op(tf.constant(x)).numpy(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "mean", "std"),
    [("gumbel_like", 0.5772, 1.2825), ("normal_like", 0, 1), ("uniform_like", 0.5, 0.2887)],
)
def test_random_ops_have_their_distributions(name, mean, std):
    first, second = (getattr(ops, name)(tf.zeros(200_000), None).numpy() for _ in range(2))
    assert (first.mean(), first.std()) == pytest.approx((mean, std), abs=0.02)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


def test_whole_updates_agree_with_pytorch_and_follow_new_settings_without_recompiling():
    batch, state = off_policy_batch(64)
    moved = []
    for framework, compile in [("torch", False), ("tf2", True)]:
        policy = make_worker(framework=framework, compile=compile, **SETTINGS).get_policy()
        policy.set_state(state)
        for rows, (name, value) in zip(
            (64, 48, 32), [("lr", 3e-3), ("clip_param", 0.01), ("kl_coeff", 50)], strict=True
        ):
            policy.hyper[name] = value
            policy.load_batch_into_buffer(batch[:rows])
            policy.learn_epochs(2, 16)
        policy.apply_gradients(policy.get_weights())
        moved.append(flat(policy.get_weights()) - flat(state["weights"]))
    assert relative_error(moved[1], moved[0]) < 1e-3
    assert policy.learner.compilations == 1


def test_auto_compiles_after_a_fixed_number_of_steps(monkeypatch):
    monkeypatch.setitem(compile_schedule.EAGER_STEPS, "tf2", 2)
    worker, counts = tf_worker(), []
    for _ in range(4):
        worker.learn_on_batch(worker.sample())
        counts.append(worker.get_policy().learner.compilations)
    assert counts == [0, 0, 1, 1]


class CallsPython(PPOPolicy):
    @pure
    def loss(self, *arguments):
        loss, _ = ppo_loss(self, *arguments)
        return loss, {"twice": tf.reshape(tf.numpy_function(np.abs, [loss], tf.float32), [])}


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (Unmarked, "not marked @pure"),
        (Branching, "compiling failed"),
        (CallsPython, "compiling failed"),
        (ReadsTheNumber, "would be frozen"),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_and_says_so_once(policy, reason, caplog):
    eager, fallen_back = (tf_worker(policy=policy, compile=c, **SETTINGS) for c in (False, True))
    batch = eager.sample()
    for worker in (eager, fallen_back) * 2:
        worker.learn_on_batch(batch)
    assert_same(fallen_back.get_weights(), eager.get_weights())
    [notice] = [record.message for record in caplog.records if record.name == "rollflow"]
    assert "eagerly" in notice and reason in notice


def test_sampling_sees_a_variable_that_a_user_assigns():
    policy, obs = tf_worker().get_policy(), np.zeros((1, 4), np.float32)
    before = policy.compute_values(obs)
    policy.model.by_name["value.head.bias"].assign_add([7.0])
    assert policy.compute_values(obs) - before == pytest.approx([7])
    assert policy.get_weights()["value.head.bias"] == pytest.approx([7])


def test_a_keras_model_has_the_names_and_layouts_of_its_pytorch_twin():
    twin = make_worker(model={"custom_model": Small})
    batch, policy = twin.sample(), tf_worker(model={"custom_model": SmallKeras}).get_policy()
    policy.set_weights(twin.get_policy().get_weights())
    assert_same(policy.get_weights(), twin.get_policy().get_weights())
    np.testing.assert_allclose(policy.compute_values(batch["obs"]), batch["vf_preds"], atol=1e-6)
    gradients = [flat(p.compute_gradients(batch)[0]) for p in (policy, twin.get_policy())]
    assert relative_error(*gradients) < 1e-4


def functional(obs_space, action_space, num_outputs, model_config):
    obs = keras.Input(obs_space.shape)
    hidden = [keras.layers.Dense(32, "tanh")(obs) for _ in range(2)]
    return keras.Model(
        obs, [keras.layers.Dense(n)(h) for n, h in zip((num_outputs, 1), hidden, strict=True)]
    )


@pure
def plain_loss(policy, model, dist_class, batch):
    logits, _ = model(batch)
    surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["actions"], logits)
    errors = tf.square(model.value_function() - batch["value_targets"])
    return tf.reduce_mean(surprise * batch["advantages"] + 0.01 * errors)


@pytest.mark.parametrize("model", [SmallKeras, functional])
def test_a_users_keras_model_loss_and_optimizer_learn_compiled(model):
    Mine = build_policy_class(
        "Mine",
        "tf",
        loss_fn=plain_loss,
        postprocess_fn=add_advantages,
        optimizer_fn=lambda policy, config: keras.optimizers.RMSprop(config["lr"]),
    )
    config = {"seed": 0, "lr": 5e-3, "num_sgd_iter": 1, "compile": True}
    config |= {"model": {"custom_model": model}, "train_batch_size": 1024}
    with PPOTrainer.with_updates(default_policy=Mine)(config, "CartPole-v1") as trainer:
        best = max(trainer.train()["episode_reward_mean"] for _ in range(15))
        assert best > 60 and trainer.get_policy().learner.compilations == 1


class WithKerasSGD(PPOPolicy):
    def make_optimizer(self):
        return keras.optimizers.SGD(2 * self.config["lr"], momentum=0.5)


class WithTorchSGD(PPOPolicy):
    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 2 * self.config["lr"], momentum=0.5)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_keras_optimizer_follows_the_rate_is_saved_and_survives_a_nan(compile):
    worker = make_worker(policy=WithTorchSGD)
    twin, batch = worker.get_policy(), worker.sample()
    first, second = (tf_worker(policy=WithKerasSGD, compile=compile).get_policy() for _ in "12")
    start = flat(twin.get_weights())
    for policy in (twin, first):
        policy.hyper["lr"] = 0.01
        policy.load_batch_into_buffer(batch)
        policy.learn_epochs(1, 32)
    assert relative_error(*(flat(p.get_weights()) - start for p in (first, twin))) < 1e-4
    second.set_state(first.get_state())
    spoilt = batch.copy()
    spoilt["advantages"][40] = np.nan
    first.load_batch_into_buffer(spoilt)
    with pytest.raises(NonFiniteError, match="'advantages'"):
        first.learn_epochs(1, 32, shuffle=False)
    for policy in (first, second):
        policy.learn_on_batch(batch[:32])
    assert_same(first.get_weights(), second.get_weights())


class Noisy(SmallKeras):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        layers = keras.layers
        self.body = keras.Sequential([layers.BatchNormalization(), layers.Dense(8, "tanh")])
        self.value = keras.Sequential([layers.Dropout(0.5), layers.Dense(1)])


@pytest.mark.parametrize("towers", [0, 2])
def test_layers_train_only_in_the_learner_and_their_seeds_are_saved(towers):
    config = {"model": {"custom_model": Noisy}, "num_gpus": towers, "_fake_gpus": True}
    worker = tf_worker(compile=True, lr=0, **config)
    policy, batch = worker.get_policy(), worker.sample()
    assert not policy.get_weights()["body.0.running_mean"].any()
    assert_same(policy.compute_values(batch["obs"]), policy.compute_values(batch["obs"]))
    policy.learn_on_batch(batch)
    assert policy.get_weights()["body.0.running_mean"].all()
    state = policy.get_state()
    losses = [policy.learn_on_batch(batch)["learner_stats"]["vf_loss"] for _ in range(2)]
    policy.set_state(state)
    assert losses[1] != losses[0] == policy.learn_on_batch(batch)["learner_stats"]["vf_loss"]


def test_frozen_layers_and_changed_python_values_are_followed(caplog):
    class Tempered(SmallKeras):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.temperature = 1.0

        def forward(self, batch):
            return super().forward(batch)[0] / self.temperature, []

    worker = tf_worker(model={"custom_model": Tempered}, compile=True)
    policy, batch = worker.get_policy(), worker.sample()
    policy.learn_on_batch(batch)
    policy.model.body.trainable, before = False, policy.get_weights()
    policy.learn_on_batch(batch)
    moved = {n for n, weight in policy.get_weights().items() if (weight != before[n]).any()}
    assert {name.split(".")[0] for name in moved} == {"logits", "value"}
    policy.model.temperature = 1e9
    assert np.abs(worker.sample()["action_dist_inputs"]).max() < 1e-6
    entropy = policy.learn_on_batch(batch)["learner_stats"]["entropy"]
    assert entropy == pytest.approx(np.log(2)) and "temperature changes" in caplog.text


class Idiomatic(SmallKeras):
    """Things that Keras users do, each of which could go wrong without a word."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.body = keras.layers.Dense(8, "tanh", activity_regularizer=keras.regularizers.L2(1.0))
        self.dropout = keras.layers.Dropout(0.5)

    @tf.function
    def encode(self, obs):
        return self.body(obs)

    def forward(self, batch):
        self.hidden = self.encode(batch["obs_flat"])
        return self.logits(self.hidden), []


class Regularised(PPOPolicy):
    @pure
    def loss(self, model, dist_class, batch):
        loss, _ = ppo_loss(self, model, dist_class, batch)
        plain, training = (model.dropout(tf.ones(99), **how) for how in ({}, {"training": True}))
        statistics = {
            "activity": sum(model.losses),
            "least": ops.amin(training),
            "plain": ops.amin(plain),
        }
        return loss + sum(model.losses), statistics


@pytest.mark.parametrize("compile", [False, True])
def test_tf_functions_activity_losses_and_layers_outside_forward_work_in_the_learner(compile):
    worker = tf_worker(policy=Regularised, model={"custom_model": Idiomatic}, compile=compile)
    policy, batch = worker.get_policy(), worker.sample()
    for _ in range(2):
        gradients, info = policy.compute_gradients(batch)
        assert gradients["body.weight"].all()
        assert info["learner_stats"]["activity"] > 0 == info["learner_stats"]["least"]
        assert info["learner_stats"]["plain"] == 1
    assert policy.learner.compilations == compile and not tf.config.functions_run_eagerly()


def test_a_normalization_layer_follows_the_weights_that_it_is_given():
    first, second = (tf_worker(model={"custom_model": functional_with_scale}) for _ in "12")
    obs = second.sample()["obs"]
    first.get_policy().model.inner.layers[1].adapt(obs)
    second.set_weights(first.get_weights())
    assert_same(*(worker.get_policy().compute_values(obs) for worker in (first, second)))


def functional_with_scale(obs_space, action_space, num_outputs, model_config):
    obs = keras.Input(obs_space.shape)
    scaled = keras.layers.Normalization()(obs)
    return keras.Model(obs, [keras.layers.Dense(n)(scaled) for n in (num_outputs, 1)])


def test_keras_random_numbers_without_a_seed_differ_from_step_to_step():
    def loss(policy, *arguments):
        return ppo_loss(policy, *arguments)[0], {"noise": keras.random.normal(())}

    worker = tf_worker(policy=PPOPolicy.with_updates(loss_fn=loss))
    infos = [worker.get_policy().learn_on_batch(worker.sample()) for _ in range(3)]
    assert len({info["learner_stats"]["noise"] for info in infos}) == 3


def test_a_keras_optimizer_takes_a_layer_that_is_thawed():
    class Frozen(SmallKeras):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.logits.trainable = False

    worker = tf_worker(policy=WithKerasSGD, model={"custom_model": Frozen})
    policy, before = worker.get_policy(), worker.get_policy().get_weights()["logits.weight"]
    policy.model.logits.trainable = True
    worker.learn_on_batch(worker.sample())
    assert (policy.get_weights()["logits.weight"] != before).all()


@pytest.mark.parametrize(
    ("framework", "model"), [("torch", Small), ("tf2", SmallKeras), ("tf2", None)]
)
def test_a_copy_of_the_model_has_its_weights_and_is_not_trained(framework, model):
    worker = make_worker(framework=framework, model={"custom_model": model})
    policy, batch = worker.get_policy(), worker.sample()
    policy.learn_on_batch(batch)
    copy, weights = policy.copy_of_model(), policy.get_weights()
    policy.learn_on_batch(batch)
    assert_same(policy.backend.weights.read(copy), weights)


class ConvTwin(Small):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        nn = torch.nn
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, 1e-3), nn.ConvTranspose2d(4, 2, 2)
        self.body, self.last = nn.Sequential(*layers), nn.Linear(2 * 7 * 7, 16)

    def forward(self, batch):
        self.hidden = self.last(self.body(batch["obs"].permute(0, 3, 1, 2) / 255).flatten(1))
        return self.logits(self.hidden), []


class MyDense(keras.layers.Dense):
    pass


class KerasConvTwin(SmallKeras):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        layers = keras.layers
        convs = layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Conv2DTranspose(2, 2)
        self.body = keras.Sequential([*convs, layers.Permute((3, 1, 2)), layers.Flatten()])
        self.last = MyDense(16)

    def forward(self, batch):
        self.hidden = self.last(self.body(tf.cast(batch["obs"], tf.float32) / 255))
        return self.logits(self.hidden), []


def test_convolutional_twins_take_each_others_weights():
    env = observing(pixels(8, 8, 3))
    twin = make_worker(env, model={"custom_model": ConvTwin})
    policy = tf_worker(env, model={"custom_model": KerasConvTwin}).get_policy()
    twin.learn_on_batch(twin.sample())
    policy.set_weights(twin.get_policy().get_weights())
    batch = twin.sample()
    twin.get_policy().set_weights(policy.get_weights())
    for each in (policy, twin.get_policy()):
        np.testing.assert_allclose(each.compute_values(batch["obs"]), batch["vf_preds"], atol=1e-5)


class PlainCategorical(Distribution):
    @staticmethod
    def required_model_output_shape(action_space, model_config):
        return action_space.n

    def sample(self):
        return tf.random.categorical(self.inputs, 1)[:, 0]

    def deterministic_sample(self):
        return tf.argmax(self.inputs, 1)

    def logp(self, actions):
        return -tf.nn.sparse_softmax_cross_entropy_with_logits(actions, self.inputs)

    def entropy(self):
        return tf.zeros(len(self.inputs))

    def kl(self, other):
        return tf.zeros(len(self.inputs))


@pytest.mark.parametrize(
    "changes",
    [
        {"compile": True, "num_gpus": 2, "_fake_gpus": True},
        {"model": {"custom_model": Noisy, "custom_action_dist": PlainCategorical}},
    ],
    ids=["towers", "users parts"],
)
def test_a_run_resumes_bit_for_bit(changes, tmp_path):
    config = {"framework": "tf2", "seed": 1, "train_batch_size": 64, "sgd_minibatch_size": 32}
    config |= {"num_sgd_iter": 1, "kl_coeff": 0.2, "evaluation_duration": 1, **changes}
    with PPOTrainer(config, "CartPole-v1") as whole:
        whole.train()
        whole.save(tmp_path)
        whole.evaluate()
        whole.train()
    with PPOTrainer(config, "CartPole-v1") as resumed:
        resumed.restore(tmp_path)
        resumed.train()
    assert_same(resumed.get_weights(), whole.get_weights())


@pytest.mark.parametrize(("saver", "opener"), [("torch", "tf2"), ("tf2", "torch")])
def test_a_checkpoint_opens_in_the_other_framework(saver, opener, tmp_path):
    config = {"seed": 0, "observation_filter": "MeanStdFilter", "train_batch_size": 64}
    config |= {"num_sgd_iter": 2}
    with PPOTrainer(config | {"framework": saver}, "Pendulum-v1") as first:
        first.train()
        first.save(tmp_path)
        saved = first.get_policy().get_weights()
        policy, obs = load_policy(tmp_path, framework=opener), np.array([0.6, 0.8, 1])
        assert isinstance(policy.model, keras.Model if opener == "tf2" else torch.nn.Module)
        action = policy.compute_single_action(obs, explore=False)[0]
        assert action == first.compute_single_action(obs, explore=False)
        first.train()
    with PPOTrainer(config | {"framework": opener}, "Pendulum-v1") as second:
        second.restore(tmp_path)
        second.train()
    moved = [
        flat(t.get_policy().get_weights(), "policy") - flat(saved, "policy")
        for t in (first, second)
    ]
    assert relative_error(*moved) < 1e-3


@pytest.mark.slow
def test_remote_workers_act_on_a_keras_models_weights(ray_cluster):
    config = {"framework": "tf2", "num_workers": 1, "train_batch_size": 64, "num_sgd_iter": 1}
    with PPOTrainer(config | {"model": {"custom_model": functional}}, "CartPole-v1") as trainer:
        for _ in range(2):
            statistics = trainer.train()["info"]["learner"]["default_policy"]["learner_stats"]
            assert abs(statistics["kl"]) < 1e-6


class WithRawVariable(SmallKeras):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scale = tf.Variable(1.0)


class Scaling(keras.layers.Dense):
    def build(self, shape):
        super().build(shape)
        self.scale = tf.Variable(1.0)


class WithLateVariable(SmallKeras):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.value = Scaling(1)


class WithIdleLayer(SmallKeras):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.extra = keras.layers.Dense(1)


@pytest.mark.parametrize(
    ("framework", "model", "message"),
    [
        ("tf2", Small, "must be a Keras model"),
        ("torch", SmallKeras, "must be a torch.nn.Module"),
        ("tf2", WithLateVariable, "value.scale holds a tf.Variable"),
        ("tf2", keras.Sequential(), "has been made already"),
        ("tf2", WithRawVariable, "scale holds a tf.Variable.*add_weight"),
    ],
)
def test_a_model_that_cannot_work_is_refused(framework, model, message):
    spaces = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)
    with pytest.raises(ConfigError, match=message):
        PPOPolicy(*spaces, {"framework": framework, "model": {"custom_model": model}})


def test_a_layer_that_only_the_loss_would_build_is_named():
    def loss(policy, model, dist_class, batch):
        return ppo_loss(policy, model, dist_class, batch)[0] + ops.mean(model.extra(model.hidden))

    policy = PPOPolicy.with_updates(loss_fn=loss)
    worker = tf_worker(policy=policy, model={"custom_model": WithIdleLayer})
    with pytest.raises(ConfigError, match="extra.weight.*build"):
        worker.learn_on_batch(worker.sample())


START = """
    import sys
    {before}
    from rollflow import ConfigError
    from rollflow.algorithms import PPOTrainer
    try:
        config = {{"framework": "tf2", "train_batch_size": 32, "num_sgd_iter": 1, **{config}}}
        PPOTrainer(config, "CartPole-v1").train()
    except ConfigError as error:
        print(error)
    print("torch" in sys.modules, sys.modules["ray"].is_initialized())
"""


def test_without_tensorflow_it_says_what_to_install_before_ray_starts():
    source = START.format(before="sys.modules['tensorflow'] = None", config={"num_workers": 2})
    assert run_python(source).endswith("pip install '.[tf]'\nFalse False\n")


@pytest.mark.slow
def test_keras_on_another_backend_is_refused():
    printed = run_python(START.format(before="", config={}), KERAS_BACKEND="jax")
    assert "KERAS_BACKEND=tensorflow" in printed


def test_it_runs_without_loading_pytorch_even_if_tensorflow_had_started():
    before = "import tensorflow; tensorflow.zeros(1)"
    source = START.format(before=before, config={"num_gpus": 2, "_fake_gpus": True})
    assert run_python(source) == "False False\n"


def test_convolutions_are_compiled_a_step_at_a_time_and_train_as_they_do_eagerly():
    def trained(compile):
        settings = {"framework": "tf2", "compile": compile, "model": {"fcnet_hiddens": [8]}}
        worker = make_worker(observing(pixels(9, 8, 3)), **settings)
        worker.get_policy().load_batch_into_buffer(worker.sample())
        worker.get_policy().learn_epochs(2, 32)
        return worker.get_policy()

    compiled, eager = trained(True), trained(False)
    assert [key[0] for key in compiled.learner.updater._compiled.traces] == ["step"]
    assert relative_error(flat(compiled.get_weights()), flat(eager.get_weights())) < 1e-4
