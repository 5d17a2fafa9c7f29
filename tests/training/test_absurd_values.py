"""Each numeric key of each stock trainer refuses an absurd value by name, before any work."""

import contextlib
import math
import random
import re
import typing

import pytest

from rollflow import ConfigError, algorithms
from rollflow.algorithms import offline
from rollflow.core.settings import Section
from rollflow.curiosity import read_curiosity
from rollflow.workers import WorkerSet
from tests.offline.test_files import logged

TRAINERS = [name for name in algorithms.__all__ if name.endswith("Trainer")]
CURIOSITIES = ["icm", "micm", "disagreement", "ndigo", "rnd"]
MAY_BE_NEGATIVE = {"cost_limit", "target_entropy", "attention_init_gru_gate_bias"}
MAY_BE_NEGATIVE |= {"v_min", "v_max", "lagrangian_thresh"}
# Whole numbers that only say when something happens, or cap it. A huge one costs nothing.
MAY_BE_HUGE = re.compile(
    r".*seed|.*_(interval|freq|delay|staleness|failures|smoothing|duration)|learning_starts.*"
    r"|training_steps|epsilon_timesteps|timesteps_per_iteration|beta_annealing_batches"
    r"|curiosity.sgd_minibatch_size|random_timesteps|bc_iters|input_evaluation_episodes"
    r"|output_max_file_size"
)


def kinds_of_number(annotation):
    if annotation in (int, float):
        return {annotation}
    return set().union(*map(kinds_of_number, typing.get_args(annotation)))


def numeric_keys():
    """The keys that any section declares as numbers, each with `int`, `float` or both."""
    kinds, sections = {}, [Section]
    for section in sections:
        sections += section.__subclasses__()
        for key, field in section.fields_by_key().items():
            if section.__module__.startswith("rollflow.") and kinds_of_number(field.annotation):
                kinds.setdefault(key, set()).update(kinds_of_number(field.annotation))
    return {key: kind for key, kind in kinds.items() if key != "input"}  # It names places.


def absurd_values(key, rng):
    values = [math.nan, math.inf, -math.inf, 10**400, 10**5000, "many", "9" * 5000, "1e999"]
    values += [10 ** rng.uniform(39, 308), -(10 ** rng.uniform(39, 308)), rng.getrandbits(2000)]
    if key != "clip_rewards":
        values.append(rng.choice([True, False]))
    if key not in MAY_BE_NEGATIVE:
        values.append(-rng.randrange(100, 10**9))
    return values


def config_with(base, path, value):
    """`value` under a key such as `model.max_seq_len`. A list of sizes gets it as its item."""
    parent, _, key = path.rpartition(".")
    value = {"fcnet_hiddens": [value], "conv_filters": [[value, 1, 1]]}.get(key, value)
    return base | ({parent: {**base.get(parent, {}), key: value}} if parent else {key: value})


def assert_refused_by_name(trainer_class, base, path, value):
    with pytest.raises(ConfigError) as caught:
        trainer_class(config_with(base, path, value))
    message = str(caught.value)
    assert f"'{path}'" in message and len(message) < 500, message
    assert re.fullmatch(r"['A-Z].*[.?]", message) and not re.search(": it [A-Z]", message), message


def check_keys(trainer_class, base, paths):
    kinds = numeric_keys()
    for path in paths:
        if (key := path.rpartition(".")[2]) not in kinds:
            continue
        rng = random.Random(f"{trainer_class.__name__} {path}")
        tiny, huge = 10 ** -rng.uniform(50, 320), rng.randrange(10**12, 10**18)
        values = absurd_values(key, rng)
        if kinds[key] == {int}:
            values += (
                [tiny] if MAY_BE_HUGE.fullmatch(path) or path == "buffer_size" else [tiny, huge]
            )
        for value in values:
            assert_refused_by_name(trainer_class, base, path, value)
        for value in (tiny, huge, 0, 1e38):  # These suit some keys.
            with refused_by_name_or_not_at_all(path):
                trainer_class.resolve_config(config_with(base, path, value))


@contextlib.contextmanager
def refused_by_name_or_not_at_all(path):
    try:
        yield
    except ConfigError as error:
        assert f"'{path}" in str(error)


@pytest.fixture
def no_workers(monkeypatch):
    monkeypatch.setattr(WorkerSet, "start", None)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainers_keys(name, no_workers, tmp_path):
    trainer_class = getattr(algorithms, name)
    is_continuous = name in ("SACTrainer", "TD3Trainer", "DDPGTrainer", "CQLTrainer")
    base = {"env": "Pendulum-v1" if is_continuous else "CartPole-v1"}
    if name in offline.__all__:
        logged(tmp_path, base["env"], 1)
        base["input"] = tmp_path
    config = trainer_class.resolve_config(base)
    check_keys(trainer_class, base, [*config, *(f"model.{key}" for key in config["model"])])


@pytest.mark.parametrize("kind", CURIOSITIES)
def test_the_keys_of_curiosity(kind, no_workers):
    base = {"env": "CartPole-v1", "curiosity": {"type": kind}}
    _, settings = read_curiosity(base["curiosity"])
    check_keys(algorithms.PPOTrainer, base, [f"curiosity.{key}" for key in settings])


def test_a_buffer_that_cannot_fit_is_refused_before_any_sampling():
    assert_refused_by_name(algorithms.DQNTrainer, {"env": "CartPole-v1"}, "buffer_size", 10**18)


@pytest.mark.parametrize(
    ("key", "model"),
    [
        ("fcnet_hiddens", {"fcnet_hiddens": [2**20, 2**20]}),
        ("lstm_cell_size", {"use_lstm": True, "lstm_cell_size": 2**20}),
        ("attention_dim", {"use_attention": True, "attention_dim": 2**20}),
    ],
)
def test_a_model_that_cannot_fit_is_refused_by_its_widest_key(key, model):
    with pytest.raises(ConfigError, match=f"GiB.*'model.{key}'"):
        algorithms.PPOTrainer({"env": "CartPole-v1", "model": model})
