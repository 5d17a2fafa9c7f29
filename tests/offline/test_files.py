"""Reading and writing logged data."""

import base64
import gzip
import json
import os
import pickle
import zipfile
from pathlib import Path

import gymnasium
import h5py
import lz4.frame
import minari
import numpy as np
import pytest
import tree
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from rollflow import ConfigError, SampleBatch
from rollflow.algorithms import BCTrainer, PPOTrainer
from rollflow.envs import CountingEnv, MatchingEnv
from rollflow.offline import DatasetError, estimate_return, read_episodes
from rollflow.policies import BCPolicy, PPOPolicy
from tests.helpers import ROOT, assert_same, make_worker
from tests.many_agents import Relay, by_name

NESTED = spaces.Dict(
    {"a": spaces.Box(-3, 5, (2,)), "b": spaces.Tuple([spaces.Discrete(3, start=1)] * 2)}
)


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.chdir(tmp_path)


def logged(output, env="Pendulum-v1", fragments=12, **config):
    worker = make_worker(env, length=50, output=output, **config)
    sampled = [worker.sample() for _ in range(fragments)]
    worker.stop()
    return SampleBatch.concat_samples(sampled)


def in_order(batch, names):
    order = np.lexsort(
        [tree.flatten(batch["obs"])[0].reshape(batch.count, -1)[:, 0], batch["action_logp"]]
    )
    return {name: batch.take(order)[name] for name in names}


@pytest.mark.parametrize("place", ["folder", "minari:group/name-v0"])
@pytest.mark.parametrize(
    "config",
    [
        {"env": "Pendulum-v1", "output_max_file_size": 10**4},
        {"env": "CartPole-v1", "model": {"use_lstm": True, "lstm_use_prev_action": True}},
        {"env": MatchingEnv, "env_config": {"space": NESTED}, "fragments": 1},
    ],
)
def test_what_was_written_comes_back_as_it_was_sampled(place, config):
    sampled = logged(place, **config)
    config = {key: value for key, value in config.items() if key in ("env", "env_config", "model")}
    reader = make_worker(length=sampled.count, num_envs=1, input=place, **config)
    read = reader.sample()
    assert read.keys() - {"new_obs"} == sampled.keys() - {"new_obs"}
    names = ["obs", "new_obs", "rewards", "terminateds", "action_logp"]
    assert_same(in_order(read, names), in_order(sampled, names))
    for found, wanted in zip(
        *(tree.flatten(in_order(b, ["actions", "vf_preds"])) for b in (read, sampled)), strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_minari_opens_what_we_write_with_the_environments_own_actions_and_rewards():
    sampled = logged("minari:pendulum/test-v0", normalize_rewards=True, fragments=5)
    logged("minari:pendulum/test-v0", fragments=4)
    dataset = minari.load_dataset("pendulum/test-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (6, 900)
    assert "pendulum/test-v0" in minari.list_local_datasets()
    env, episode = gymnasium.make("Pendulum-v1").unwrapped, dataset[0]
    assert episode.truncations[-1] and not episode.terminations.any()
    assert abs(episode.actions).max() == 2 and episode.rewards[0] != sampled["rewards"][0]
    for step in range(200):
        cos, sin, speed = episode.observations[step]
        env.state = np.array([np.arctan2(sin, cos), speed])
        obs, reward, *_ = env.step(episode.actions[step])
        assert [*obs, reward] == pytest.approx(
            [*episode.observations[step + 1], episode.rewards[step]], abs=1e-4
        )
    with pytest.raises(ConfigError, match="other spaces"):
        PPOTrainer({"output": "minari:pendulum/test-v0"}, "CartPole-v1")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_we_read_what_minari_writes_and_need_no_environment(data_format):
    obs = np.arange(8, dtype=np.float32).reshape(4, 2)
    ends = {"terminations": [False, False, True], "truncations": [False] * 3}
    episode = EpisodeBuffer(
        observations=obs, actions=np.array([0, 1, 0]), rewards=[1.0, 2.0, 3.0], infos={}, **ends
    )
    given = {"observation_space": spaces.Box(0, 9, (2,)), "action_space": spaces.Discrete(2)}
    minari.create_dataset_from_buffers("theirs-v1", [episode], data_format=data_format, **given)
    [read] = read_episodes("minari:theirs-v1")
    assert_same(
        [read["obs"], read["new_obs"], read["dones"]],
        [obs[:3], obs[1:], ends["terminations"] * np.ones(3)],
    )
    config = {"input": "minari:theirs-v1", "learning_starts": 0, "timesteps_per_iteration": 0}
    with BCTrainer(config) as trainer:
        assert trainer.train()["info"]["num_steps_trained"] == 256
        with pytest.raises(ConfigError, match="no environment to play in"):
            trainer.evaluate()


@pytest.mark.slow
def test_we_read_what_rllibs_writer_wrote_and_it_reads_ours():
    from ray.rllib.offline import JsonReader, JsonWriter
    from ray.rllib.policy.sample_batch import SampleBatch as Theirs

    sampled = logged("ours", "CartPole-v1", fragments=1)
    names = ["obs", "new_obs", "actions", "rewards", "terminateds", "truncateds", "action_logp"]
    writer = JsonWriter("theirs", compress_columns=["obs", "new_obs"])
    writer.write(Theirs({name: sampled[name] for name in [*names, "eps_id"]}))
    read = SampleBatch.concat_samples(list(read_episodes("theirs")))
    assert_same(in_order(read, names), in_order(sampled, names))
    assert JsonReader("ours").next()["new_obs"] == pytest.approx(sampled["new_obs"])


def test_a_run_of_rllib_1_13_is_read_with_its_time_limits_once_its_actions_are_explained():
    source = str(ROOT / "tests/fixtures/rllib-1.13-pendulum.json")
    episodes = list(read_episodes(source))
    assert [(one.count, one["truncateds"].sum(), one["terminateds"].sum()) for one in episodes] == [
        (12, 1, 0)
    ] * 2
    with pytest.raises(ConfigError, match="Set 'actions_in_input_normalized'"):
        BCTrainer({"input": source}, "Pendulum-v1")
    config = {"input": source, "actions_in_input_normalized": True, "normalize_actions": False}
    read, env = (
        make_worker("Pendulum-v1", BCPolicy, 12, 1, **config).sample(),
        gymnasium.make("Pendulum-v1").unwrapped,
    )
    for row in read.rows():
        env.state = np.array([np.arctan2(row["obs"][1], row["obs"][0]), row["obs"][2]])
        assert env.step(row["actions"])[0] == pytest.approx(row["new_obs"], abs=1e-4)


def test_many_agents_are_written_and_read_by_policy():
    config = {"multiagent": {"policies": ["a", "b"], "policy_mapping_fn": by_name}}
    sampled = logged("relay", lambda _: Relay(), fragments=1, **config)
    read = make_worker(lambda _: Relay(), PPOPolicy, 100, 1, input="relay", **config).sample()
    for name in "ab":
        assert read[name].keys() - {"new_obs"} == sampled[name].keys() - {"new_obs"}
        assert read[name]["obs"].sum() == sampled[name]["obs"].sum()
    with pytest.raises(ConfigError, match="one policy's episodes"):
        PPOTrainer(config | {"output": "minari:relay-v0"}, Relay)


def line(**changes):
    obs = [[0, 0], [0, 1]]
    columns = {"obs": obs, "new_obs": [[0, 1], [0, 2]], "actions": [0, 1], "rewards": [1, 2]}
    return json.dumps({"type": "SampleBatch", **columns, "dones": [False, True], **changes})


def packed(value):
    pickled = value if isinstance(value, bytes) else pickle.dumps(value, 5)
    return base64.b64encode(lz4.frame.compress(pickled)).decode()


def test_a_file_as_people_save_it_gives_the_same(tmp_path):
    text = f"{line()}\n\n{line(obs=packed(np.asfortranarray([[0.0, 0], [0, 1]])))}"
    (tmp_path / "a b[1].json").write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "._a.json").write_bytes(b"\0\5")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    with zipfile.ZipFile(tmp_path / "c.zip", "w") as archive:
        archive.writestr("../inner.json", text)
    assert [one["obs"].tolist() for one in read_episodes(tmp_path)] == [[[0, 0], [0, 1]]] * 6
    assert len(list(read_episodes(["a b[1].json", "*.zip"]))) == 4
    assert len(os.listdir(tmp_path)) == 4


def test_flattened_observations_get_their_structure_back():
    flat = [[0.5, 1, 0, 0, 1, 1, 0, 0]] * 2
    with open("flat.json", "w") as file:
        file.write(line(obs=flat, new_obs=flat))
    config = {"observation_space": NESTED, "action_space": spaces.Discrete(2), "input": "flat.json"}
    with BCTrainer(config) as trainer:
        obs = trainer.workers.local_worker().sample()[:1]["obs"]
    assert_same(obs, {"a": np.array([[0.5, 1]]), "b": (np.array([3]), np.array([1]))})


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def doubling(depth):
    nest = [np.zeros(2)]
    for _ in range(depth):
        nest = [nest, nest]
    return nest


@pytest.mark.parametrize(
    ("damaged", "reason"),
    [
        (line()[:40], "line 1 column"),
        ("[1]", "it is not a JSON object"),
        ('{"type": "Table"}', "its 'type' is 'Table'"),
        ("[" * 10**5, "recursion"),
        (line(rewards=[1]), "same number of rows"),
        (line(rewards=["a", "b"]), "not a list of numbers"),
        (line(rewards=[1, float("nan")]), "a reward is not finite"),
        (line(actions=[0, 2]), "outside Discrete"),
        (line(obs=[[0, 0, 0]] * 2, new_obs=[[0, 0, 0]] * 2), "a row has 3 numbers"),
        (line(obs=packed(Runs())), "mkdir, and may hold only arrays"),
        (line(obs=packed(np.array([Runs(), 1]))), "other than numbers"),
        (line(obs=packed(doubling(50))), "at most 1,000"),
        (line(obs=packed(b"\x80\x02Nr\xff\xff\xff\xff.")), "too many objects"),
        (line(obs=packed(np.zeros((2, 2)))[:-8]), "cut short"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_line_is_named_or_left_out_and_runs_nothing(damaged, reason, tmp_path, caplog):
    (tmp_path / "data.json").write_text(f"{line()}\n{damaged}\n{line()}\n")
    with pytest.raises(DatasetError, match=f"data.json, line 2: .*{reason}"):
        make_worker(CountingEnv, BCPolicy, input="data.json").sample()
    worker = make_worker(CountingEnv, BCPolicy, input="data.json", input_skip_damaged=True)
    assert worker.sample()["rewards"].tolist() == [1, 2] * 32
    assert caplog.text.count("data.json, line 2") == 1 and os.listdir(tmp_path) == ["data.json"]


def test_a_damaged_episode_is_named_and_a_dataset_makes_no_environment(tmp_path):
    logged("minari:hurt-v0", CountingEnv, fragments=1)
    data = tmp_path / "minari/hurt-v0/data"
    with h5py.File(data / "main_data.hdf5", "a") as file:
        del file["episode_1/rewards"]
        file["episode_2"].create_dataset("infos/huge", (10**11,), "f4", chunks=(10**6,))
    with pytest.raises(DatasetError, match="hurt-v0/data, episode 1: "):
        list(read_episodes("minari:hurt-v0"))
    assert len(list(read_episodes(data.parent, skip_damaged=True))) == 32
    metadata = json.loads((data / "metadata.json").read_text())
    del metadata["action_space"]
    spec = gymnasium.envs.registration.EnvSpec("x-v0", "os:mkdir", kwargs={"path": "ran"})
    (data / "metadata.json").write_text(json.dumps(metadata | {"env_spec": spec.to_json()}))
    with pytest.raises(DatasetError, match="no spaces"):
        read_episodes("minari:hurt-v0")
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "learns from logged data"),
        ({"input": "nowhere"}, "nowhere has no Minari dataset"),
        ({"input": "minari:nowhere-v0"}, "None is downloaded"),
        ({"input": "s3://bucket/data"}, "must be in a folder"),
        ({"input": "empty.json"}, "holds no steps"),
        ({"input": "data.json", "env": None}, "JSON has no spaces"),
        ({"input": "data.json", "env": "CartPole-v1"}, "line 1: a row has 2 numbers"),
        ({"input": "data.json", "input_evaluation": ["is"]}, "neither 'action_logp'"),
        ({"input": "data.json", "output": "out"}, "samples nothing"),
        ({"input": {"data.json": 1, "sampler": 1}, "output": "data.json/out"}, "Cannot write"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(config, message, tmp_path):
    (tmp_path / "data.json").write_text(line())
    (tmp_path / "empty.json").write_text("\n")
    with pytest.raises(ConfigError, match=message):
        BCTrainer({"env": CountingEnv, **config})


def test_a_line_needs_no_type_and_an_empty_file_is_named():
    steps = {"obs": [0], "new_obs": [1], "actions": [0], "rewards": [2], "dones": [True]}
    Path("data.json").write_text(json.dumps(steps))
    assert [episode["rewards"].tolist() for episode in read_episodes("data.json")] == [[2]]
    Path("data.json").write_text("\n")
    with pytest.raises(DatasetError, match=r"data\.json holds no steps"):
        list(read_episodes("data.json"))


@pytest.mark.parametrize("place", ["folder", "minari:a-v0"])
@pytest.mark.parametrize("normalize_actions", [True, False])
def test_a_policy_like_the_logging_one_has_weights_of_one_in_any_units(place, normalize_actions):
    writer = make_worker("Pendulum-v1", length=50, output=place, output_max_file_size=10**4)
    for _ in range(9):  # Two environments, each with two episodes and a quarter.
        writer.sample()
    weights = writer.get_policy().get_weights()
    writer.stop()
    policy = make_worker("Pendulum-v1", normalize_actions=normalize_actions).get_policy()
    for name in () if normalize_actions else weights:  # The same actions, from -2 to 2.
        weights[name] = weights[name] * (1 + name.startswith("policy.head"))
        weights[name] = weights[name] + np.float32(np.log(2)) * name.endswith("log_std")
    policy.set_weights(weights)
    found = estimate_return(policy, place, actions_in_input_normalized=True)
    assert found["episodes"] == 4
    assert found["is"] == pytest.approx(found["logged"], rel=1e-3)


def test_rounding_does_not_cut_an_episode_and_files_are_found_at_any_depth():
    steps = {"obs": [0.1, 0.2], "new_obs": [0.2000001, 0.3], "actions": [0, 0], "rewards": [1, 1]}
    Path("a/b/c").mkdir(parents=True)
    for name in ("a/one.json", "a/b/c/two.json", "a/result.json"):
        Path(name).write_text(json.dumps(steps | {"dones": [False, True]}))
    assert [episode.count for episode in read_episodes("a/**/*.json")] == [2, 2]
