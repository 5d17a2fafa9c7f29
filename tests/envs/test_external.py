"""Simulators that call the policy: in this process, and over HTTP on loopback."""

import contextlib
import json
import socket
import threading
import time
import urllib.error
import urllib.request

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from rollflow import ConfigError
from rollflow.algorithms import A3CTrainer, DQNTrainer, IMPALATrainer, PPOTrainer
from rollflow.envs import (
    EpisodeError,
    ExternalEnv,
    ExternalMultiAgentEnv,
    PolicyClient,
    PolicyServer,
)
from rollflow.offline import read_episodes
from rollflow.sampling import external_collector
from tests.helpers import make_worker
from tests.many_agents import by_name

OBS, TORQUE = Box(0, 99, (1,)), Box(-2, 2, (1,))


@pytest.fixture(autouse=True)
def _idle_soon(monkeypatch):
    monkeypatch.setattr(external_collector, "_IDLE_S", 0.3)


def sampled(script, actions=None, kind=ExternalEnv, obs=OBS, limits=None, **config):
    """Samples until `script(env)` has ended. Returns the rows and the worker."""
    has_ended = threading.Event()

    class Scripted(kind):
        def run(self):
            script(self)
            has_ended.set()

    worker = make_worker(
        lambda _: Scripted(actions or Discrete(2), obs, **limits or {}),
        length=3,
        num_envs=1,
        **config,
    )
    batches = [worker.sample()]
    while not has_ended.is_set() or batches[-1].count:
        batches.append(worker.sample())
    episodes = worker.take_episodes().latest
    worker.stop()
    return batches[0].concat_samples(batches), episodes, worker.policy_map


def play(env, start, steps, **options):
    episode = env.start_episode(**options)
    for step in range(steps):
        env.get_action(episode, [start + step])
        env.log_returns(episode, 1)
        env.log_returns(episode, step)
    return episode


@pytest.mark.parametrize("model", [{}, {"use_lstm": True}])
def test_overlapping_episodes_keep_their_own_steps_rewards_and_endings(model):
    def script(env):
        first, second = play(env, 0, 2), play(env, 10, 3)
        env.end_episode(play(env, 20, 2, training_enabled=False), [22])
        env.end_episode(env.start_episode(), [30])
        env.get_action(first, [2])
        env.end_episode(second, [13], truncated=True)
        env.end_episode(first, [3])

    batch, episodes, _ = sampled(script, model=model)
    names = "obs", "new_obs", "rewards", "terminateds", "truncateds"
    rows = sorted(tuple(np.hstack([row[name] for name in names])) for row in batch.rows())
    assert rows == [
        *[(0, 1, 1, 0, 0), (1, 2, 2, 0, 0), (2, 3, 0, 1, 0)],
        *[(10, 11, 1, 0, 0), (11, 12, 2, 0, 0), (12, 13, 3, 0, 1)],
    ]
    assert len(set(batch["eps_id"])) == 2 and "advantages" in batch
    assert [(episode.reward, episode.length) for episode in episodes] == [(3, 2), (6, 3), (3, 3)]


def test_the_output_claims_no_probability_for_a_simulators_own_action(tmp_path):
    def script(env):
        for act in (env.get_action, lambda episode, obs: env.log_action(episode, obs, [1])):
            act(episode := env.start_episode(), [0])
            env.end_episode(episode, [0])
        with pytest.raises(EpisodeError, match="outside"):
            env.log_action(env.start_episode(), [0], [77])

    sampled(script, TORQUE, output=tmp_path)
    assert [np.isnan(one["action_logp"][0]) for one in read_episodes(tmp_path)] == [False, True]


@pytest.mark.parametrize("model", [{}, {"use_gru": True, "lstm_use_prev_action": True}])
def test_a_logged_action_is_stored_with_its_own_probability(model):
    def script(env):
        episode = env.start_episode()
        for action in (2, -1):
            env.log_action(episode, [0], [action])
        env.end_episode(episode, [0])

    batch, _, policies = sampled(script, TORQUE, model=model)
    assert batch["actions"].tolist() == [[1], [-0.5]]
    logp = policies["default_policy"].logp_of(batch["action_dist_inputs"], batch["actions"])
    assert batch["action_logp"] == pytest.approx(logp)
    assert not model or batch["prev_actions"].tolist() == [[0], [1]]


def test_agents_come_and_go_and_an_unknown_one_costs_only_its_episode():
    def script(env):
        episode = env.start_episode()
        assert env.get_action(episode, {"a": [0], "b": [1]}).keys() == {"a", "b"}
        env.log_returns(episode, {"a": 1, "b": 2}, done={"b": True})
        assert env.get_action(episode, {"a": [2], "b": [3]}).keys() == {"a"}
        with pytest.raises(EpisodeError, match="'c'.*dropped"):
            env.get_action(env.start_episode(), {"c": [0]})
        env.log_returns(episode, {"a": 4})
        env.end_episode(episode, {"a": [4]})

    agents = {"policies": ["a", "b"], "policy_mapping_fn": by_name}
    batch, [episode], _ = sampled(script, kind=ExternalMultiAgentEnv, multiagent=agents)
    assert [batch[name]["rewards"].tolist() for name in "ab"] == [[1, 4], [2]]
    assert (batch["b"]["terminateds"][0], batch.count, episode.reward) == (True, 2, 7)


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        ("get_action", [[1, 2]], "shape"),
        ("get_action", [[float("nan")]], "within ±1e9"),
        ("get_action", [["one"]], "does not fit"),
        ("end_episode", [[1e30]], "within ±1e9"),
        ("end_episode", [[1], "no"], "true or false"),
        ("log_action", [[1], 2], "outside Discrete"),
        ("log_returns", [float("inf")], "A reward must be"),
        ("log_returns", [10**400], "A reward must be"),
        ("log_returns", [1, "text"], "must be a dictionary"),
    ],
)
def test_a_bad_call_drops_its_episode_and_the_steps_before_it_stay(call, arguments, message):
    def script(env):
        other, episode = play(env, 10, 1), play(env, 0, 2)
        with pytest.raises(EpisodeError, match=f"{message}.*has been dropped"):
            getattr(env, call)(episode, *arguments)
        with pytest.raises(EpisodeError, match="No episode"):
            env.get_action(episode, [0])
        env.end_episode(other, [11])

    batch, episodes, _ = sampled(script)
    assert sorted(zip(batch["obs"][:, 0], batch["dones"], strict=True)) == [(0, False), (10, True)]
    assert len(episodes) == 1


def test_masks_open_episodes_idle_time_and_ids_are_checked():
    def script(env):
        with pytest.raises(EpisodeError, match="allows no action"):
            env.get_action(env.start_episode(), {"action_mask": [0, 0]})
        with pytest.raises(EpisodeError, match="or not this one"):
            env.log_action(env.start_episode(), {"action_mask": [1, 0]}, 1)
        assert env.get_action(env.start_episode("idle"), {"action_mask": [0, 1]}) == 1
        with pytest.raises(EpisodeError, match="which is the limit"):
            env.start_episode()
        time.sleep(1.1)
        env.start_episode()
        with pytest.raises(EpisodeError, match="has been used"):
            env.start_episode("idle")

    limits = {"max_concurrent": 1, "idle_timeout_s": 1}
    assert sampled(script, obs=Dict({"action_mask": MultiBinary(2)}), limits=limits)[0].count == 0


class Endless(ExternalEnv):
    def __init__(self, config):
        super().__init__(Discrete(2), OBS)
        self.fails = config.get("fails")

    def run(self):
        time.sleep(0.5)  # So that some fragment is empty.
        while not self.fails:
            self.end_episode(play(self, 0, 7), [7])
        raise OSError("the simulator is on fire")


@pytest.mark.parametrize("trainer_class", [PPOTrainer, DQNTrainer, IMPALATrainer, A3CTrainer])
def test_any_trainer_learns_from_it_restores_and_leaves_no_thread(trainer_class, tmp_path):
    config = {"num_workers": 0, "timesteps_per_iteration": 100, "compile": False}
    config |= {} if trainer_class is A3CTrainer else {"train_batch_size": 32}
    config |= {"learning_starts": 0} if trainer_class is DQNTrainer else {}
    with trainer_class(config, Endless) as trainer:
        trainer.train()
        trainer.restore(trainer.save(tmp_path))
        trainer.reset_config({"lr": 0.01})
        result = trainer.train()
        assert result["episode_reward_min"] == 28 and result["info"]["num_steps_trained"] > 0
        with pytest.raises(ConfigError, match="cannot be told to play"):
            trainer.evaluate()
    for thread in threading.enumerate():
        if thread.name == "rollflow-external":
            thread.join(5)
            assert not thread.is_alive()


def test_an_error_in_run_is_raised_by_the_trainer():
    trainer = PPOTrainer({"env_config": {"fails": True}}, Endless)
    with trainer, pytest.raises(OSError, match="on fire"):
        trainer.train()


@contextlib.contextmanager
def served(actions=TORQUE, port=0, **options):
    worker = make_worker(
        lambda _: PolicyServer(actions, OBS, port, **options), length=2, num_envs=1
    )
    [server], batches, stops = worker.made_envs, [], threading.Event()

    def sample():
        while not stops.is_set() or batches[-1].count:
            batches.append(worker.sample())

    while not batches or not server.is_listening.is_set():
        batches.append(worker.sample())
    (thread := threading.Thread(target=sample)).start()
    try:
        yield f"http://127.0.0.1:{server.port}", batches
    finally:
        stops.set()
        thread.join()
        worker.stop()


def post(url, body, **headers):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", **headers})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_a_client_plays_and_nonsense_beside_it_costs_nothing():
    with served(max_request_bytes=10**5, max_concurrent=2) as (address, batches):
        client = PolicyClient(address)
        episode = play(client, 0, 2)
        assert client.get_action(episode, np.float32([2])).shape == (1,)
        for call, body, headers, status in [
            ("get_action", b"{", {}, 400),
            ("get_action", b"\xff", {}, 400),
            ("get_action", b"[" * 50_000, {}, 400),
            ("get_action", b"[1]", {}, 400),
            ("get_action", b'{"episode_id": [], "observation": 1}', {}, 400),
            ("start_episode", b'{"episode_id": "\\ud800", "self": 1}', {}, 400),
            ("get_action", b" " * 10**5, {}, 413),
            ("close", b"{}", {}, 404),
            ("start_episode", None, {}, 405),
            ("start_episode", b"{}", {"Content-Type": "text/plain"}, 415),
            ("start_episode", b"{}", {"Host": "example.com"}, 403),
            ("start_episode", b"{}", {}, 200),
            ("start_episode", b"{}", {}, 429),
        ]:
            assert post(f"{address}/{call}", body, **headers)[0] == status, (
                call,
                body and body[:40],
            )
        with pytest.raises(EpisodeError, match="No episode 'other'"):
            client.get_action("other", [0])
        client.end_episode(episode, [3])
    assert batches[0].concat_samples(batches)["rewards"].tolist() == [1, 2, 0]
    with pytest.raises(ConnectionError):
        client.start_episode()


def test_beyond_loopback_it_needs_a_token_and_a_token_is_checked():
    with pytest.raises(ConfigError, match="give the server a token"):
        PolicyServer(TORQUE, OBS, host="0.0.0.0")
    with pytest.raises(ConfigError, match="16 or more"):
        PolicyServer(TORQUE, OBS, token="short")
    with served(token="t" * 16, multi_agent=True) as (address, _):
        for token in (None, "u" * 16):
            with pytest.raises(ConfigError, match="Authorization: Bearer"):
                PolicyClient(address, token).start_episode()
        client = PolicyClient(address, "t" * 16)
        assert client.get_action(client.start_episode(), {"a": [0]})["a"].shape == (1,)


def test_a_port_in_use_is_named_and_a_stopped_server_frees_its_own():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with (
            pytest.raises(ConfigError, match=f"Cannot listen on 127.0.0.1:{port}"),
            served(port=port),
        ):
            pass
    for _ in range(2):
        with served(port=port) as (address, _):
            assert PolicyClient(address).start_episode("mine") == "mine"
