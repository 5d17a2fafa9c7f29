"""Opening a checkpoint runs none of its code."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import hashlib
import json
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import uuid
import zoneinfo

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import CloudpickleWrapper
from safetensors import numpy as safetensors
from typer.testing import CliRunner

from rollflow import CheckpointError, load_policy
from rollflow.algorithms import PPOTrainer
from rollflow.cli.commands import app
from rollflow.core import pickling
from rollflow.core.pickling import Pickled
from rollflow.core.trust import Trust, Unloadable, Untrusted
from rollflow.envs import CountingEnv
from rollflow.training.checkpoints import files
from tests.fixtures.kinds import KINDS
from tests.helpers import ROOT

CONFIG = {"env": "CartPole-v1", "seed": 0, "train_batch_size": 32, "num_sgd_iter": 1}
RAN = []
STRANGER = """
import pathlib
pathlib.Path(__file__).with_name("ran").touch()
from rollflow.policies import PPOPolicy as Policy
from rollflow.envs import CountingEnv as Env
from tests.stateful_models import Base as Model
class Thing: pass
"""


def own_function(*arguments):
    RAN.append(arguments)


class OwnClass:
    def __init__(self, *arguments):
        RAN.append(arguments)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def load(data):
    return Pickled(data, Trust().using([spaces.Box])).load()


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """A module that could be imported. This gives the file that importing it makes."""
    (tmp_path / "stranger.py").write_text(STRANGER)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "ran"
    forget_the_stranger()


def forget_the_stranger():
    """As in a new process, where its class has never been."""
    if module := sys.modules.pop("stranger", None):
        module.Thing.__name__ = "Forgotten"


def test_no_pickle_gets_a_call_through(tmp_path):
    mark, numpy_helper = str(tmp_path / "ran"), np.random.default_rng(0).__reduce__()[0]
    touching = Calls(os.system, f"touch {mark}")
    for attempt in [
        touching,
        Calls(subprocess.Popen, ["touch", mark]),
        Calls(eval, f"open({mark!r}, 'w')"),
        Calls(open, mark, "w"),
        Calls(getattr, pathlib.Path(mark), "touch"),
        Calls(getattr, own_function, "__globals__"),
        Calls(own_function),
        Calls(list, Calls(iter, own_function, 1)),
        Calls(np.ndarray, (1,), "O", bytes(8)),
        Calls(OwnClass),
        Calls(numpy_helper, "x", own_function),
        Calls(pickle.loads, pickle.dumps(touching)),
        Calls(torch.storage._load_from_bytes, pickle.dumps(touching)),
        CloudpickleWrapper(touching),
        collections.defaultdict(os.getpid),
        functools.partial(os.system, "true"),
        Calls(PPOTrainer, CONFIG),
        Trust(everything=True),
    ]:
        with pytest.raises((Untrusted, Unloadable)):
            load(pickle.dumps(attempt))
    with pytest.raises(Untrusted, match="os.system"):
        load(f"c{__name__}\nos.system\n.".encode())
    with pytest.raises(Untrusted):
        load(b"cnumpy.random.tests.test_smoke\nRNG\n.")
    assert not os.path.exists(mark) and not RAN and "numpy.random.tests" not in sys.modules


def test_code_that_was_pickled_by_value_is_looked_up_and_never_run():
    namespace = {"__name__": __name__}
    exec("forged = lambda: 'theirs'", namespace)
    data = cloudpickle.dumps(namespace.pop("forged"))
    gc.collect()
    with pytest.raises(Unloadable, match="with the same code"):
        load(data)

    class Local:
        pass

    factor = 3
    scale, thing = load(cloudpickle.dumps([lambda x: factor * x, Local()]))
    assert scale(2) == 6 and type(thing) is Local


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: float


Pair = collections.namedtuple("Pair", "a b")
TABLE = pd.DataFrame(
    {"price": [1.5, 2.5], "name": ["a", "b"], "kind": pd.Categorical(["x", "y"])},
    pd.date_range("2024-01-01", periods=2),
)
VALUES = [
    *(np.float32(0.1), np.int8(3), 1j, 2**80, b"\x00", range(3), frozenset({1, (2, 3)}), {1, 2}),
    *(pathlib.Path("/data"), datetime.date(2024, 1, 2), datetime.timedelta(3), uuid.UUID(int=7)),
    *(decimal.Decimal("1.10"), collections.OrderedDict(b=1, a=2), collections.Counter("aab")),
    *(
        collections.defaultdict(list, a=[1]),
        {(0, 1): None, "$": 2},
        Colour.RED,
        Point(1),
        Pair(1, 2),
    ),
    *(np.array(["a", "bc"]), np.zeros(2, [("a", "i4")]), np.dtype("f2"), np.float32, np.tanh),
    *(spaces.Dict(a=spaces.Box(0, 1, (2,))), torch.ones(2), torch.nn.ReLU, TABLE, TABLE["price"]),
    *(pd.Timestamp("2024-01-02"), own_function, OwnClass, functools.partial(own_function, 1)),
    *(
        max,
        np.mean,
        torch.tanh,
        torch.nn.functional.relu,
        ValueError("x"),
        np.ma.masked_equal([1, 2], 1),
    ),
    *(
        datetime.datetime(2024, 1, 2, tzinfo=zoneinfo.ZoneInfo("UTC")),
        float("nan"),
        "1e-4",
        (1, [2, (3,)]),
        collections.deque([1], 4),
    ),
]


def test_every_value_of_a_config_comes_back_as_it_went_in(tmp_path):
    trainer_class = PPOTrainer.with_updates(default_config={"mine": None})
    with trainer_class({**CONFIG, "mine": VALUES}) as trainer:
        loaded = load_policy(trainer.save(tmp_path)).config["mine"]
    assert list(map(type, loaded)) == list(map(type, VALUES))
    assert list(map(repr, loaded)) == list(map(repr, VALUES))


def test_shared_and_circular_references_survive():
    thing = OwnClass.__new__(OwnClass)
    thing.itself, thing.items = thing, [np.random.default_rng(0)] * 2
    loaded = load(pickling.dumps(thing))
    assert loaded.itself is loaded and loaded.items[0] is loaded.items[1]
    assert loaded.items[0].random() == thing.items[0].random()


def forged(folder, role, edit):
    """Edits one file of a checkpoint, or its manifest, and makes every hash right again."""
    manifest = json.loads((folder / "checkpoint.json").read_text())
    if role is None:
        edit(manifest)
    else:
        path = folder / (entry := manifest["files"][role])["name"]
        if role.endswith(".json"):
            edit(data := json.loads(path.read_text()))
            path.write_text(json.dumps(data))
        else:
            edit(data := safetensors.load(path.read_bytes()))
            path.write_bytes(safetensors.save(data))
        entry["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
    manifest["sha256"] = files._manifest_digest(manifest)
    (folder / "checkpoint.json").write_text(json.dumps(manifest))


@pytest.fixture(params=["format 1", "format 2"])
def checkpoint(request, tmp_path):
    """Its folder, and functions that edit its policy's description and its run's config."""
    folder = tmp_path / "checkpoint"
    if request.param == "format 1":
        shutil.copytree(ROOT / "tests/fixtures/format-1/filters", folder)
        return (
            folder,
            lambda edit: forged(folder, None, lambda m: edit(m["policies"]["default_policy"])),
            lambda edit: forged(folder, None, lambda m: edit(m["config"])),
        )
    with PPOTrainer(KINDS["filters"].config) as trainer:
        trainer.train()
        trainer.save(folder)
    return (
        folder,
        lambda edit: forged(folder, "policy-0.json", edit),
        lambda edit: forged(folder, "config.json", lambda data: edit(data["config"])),
    )


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def imported(path):
    return {"$": "import", "v": path}


@pytest.mark.parametrize(
    "edit",
    [
        lambda policy: policy.update({"class": "stranger:Policy"}),
        lambda policy: policy.update({"class": "__main__:Gone", "acts_like": "stranger:Policy"}),
        lambda policy: policy["config"]["model"].update(custom_model="stranger:Model"),
        lambda policy: policy["config"]["model"].update(custom_model=imported("stranger:Model")),
        lambda policy: policy["config"]["model"].update(custom_action_dist="stranger:Thing"),
        lambda policy: policy["config"]["model"].update(custom_model="subprocess:run"),
        lambda policy: policy["config"].update(anything=imported("stranger:Thing")),
    ],
)
def test_a_policy_that_names_a_strangers_code_is_refused(edit, checkpoint, stranger):
    folder, edit_policy, _ = checkpoint
    edit_policy(edit)
    with pytest.raises(CheckpointError, match="names '(stranger|subprocess):.*trust="):
        load_policy(folder)
    for name in ("evaluate", "export"):
        done = command(name, folder)
        assert (done.exit_code, "--trust" in done.stderr) == (2, True)
    assert not stranger.exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"env": "stranger:Env"},
        {"env": "stranger:CartPole-v1"},
        {"env": imported("stranger:Env")},
        {"env": "os:system"},
        {"callbacks": "stranger:Thing"},
        {"env_config": {"x": imported("stranger:Thing")}},
    ],
    ids=str,
)
def test_evaluate_imports_nothing_that_the_run_names(changes, checkpoint, stranger):
    folder, _, edit_config = checkpoint
    edit_config(lambda config: config.update(changes))
    done = command("evaluate", folder)
    assert (done.exit_code, "--trust" in done.stderr, stranger.exists()) == (2, True, False)


def test_a_module_that_is_vouched_for_is_imported(checkpoint, stranger):
    folder, edit_policy, edit_config = checkpoint
    edit_policy(lambda policy: policy.update({"class": "stranger:Policy"}))
    edit_config(lambda config: config.update(env="stranger:CartPole-v1"))
    assert command("evaluate", folder, "--trust", "stranger", "--episodes", 1).exit_code == 0
    assert stranger.exists()
    forget_the_stranger()
    assert load_policy(folder, trust=True).get_weights()


@pytest.mark.parametrize("name", ["stranger\nThing\n)\x81", "os\nsystem\n(Vtrue\ntR"])
def test_restore_refuses_a_forged_pickle_in_the_state(name, checkpoint, stranger):
    folder, _, _ = checkpoint
    is_old = "state.safetensors" in (folder / "checkpoint.json").read_text()
    data = np.frombuffer(f"c{name}.".encode("latin-1"), np.uint8)
    forged(
        folder, "state.safetensors" if is_old else "state-0.safetensors", lambda a: a.update(x=data)
    )
    value = {"$": "pickle", "v": {"$": "bytes", "v": "x" if is_old else "0/x"}}
    forged(folder, "state.json", lambda state: state["plan"]["metrics"]["info"].update(x=value))
    with PPOTrainer(KINDS["filters"].config) as trainer:
        with pytest.raises(CheckpointError, match="names '(stranger:Thing|os:system)'"):
            trainer.restore(folder)
        assert (trainer.iteration, stranger.exists()) == (0, False)


class Hoarder(CountingEnv):
    """Picks up an object of a class that it imports late."""

    def step(self, action):
        import stranger

        self.thing = stranger.Thing()
        return super().step(action)


def test_an_environments_state_needs_its_classes_to_be_known_or_trusted(tmp_path, stranger):
    config = {**CONFIG, "env": Hoarder, "num_envs_per_worker": 1}
    with PPOTrainer(config) as trainer:
        trainer.train()
        folder = trainer.save(tmp_path / "checkpoint")
    for settings, trust in [
        ({}, ["stranger"]),
        ({}, True),
        ({"checkpoint_trust": ["stranger:Thing"]}, False),
    ]:
        forget_the_stranger()
        stranger.unlink()
        with PPOTrainer(config) as trainer:
            with pytest.raises(CheckpointError, match="names 'stranger:Thing'"):
                trainer.restore(folder)
            assert (trainer.iteration, stranger.exists()) == (0, False)
        with PPOTrainer(config | settings) as trainer:
            trainer.restore(folder, trust=trust)
            assert trainer.workers.local_worker().foreach_env(lambda env: env.thing)
