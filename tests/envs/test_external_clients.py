"""Clients in processes of their own train a policy over HTTP."""

import contextlib
import socket
import subprocess
import sys

import gymnasium
import psutil
import pytest

from rollflow.algorithms import PPOTrainer
from rollflow.envs import PolicyServer
from tests.helpers import child_environment

PLAYING = """
game = gymnasium.make("CartPole-v1")
while True:
    episode, obs, over = client.start_episode(), game.reset()[0], False
    while not over:
        obs, reward, terminated, truncated, _ = game.step(client.get_action(episode, obs))
        client.log_returns(episode, reward)
        over = terminated or truncated
    client.end_episode(episode, obs, not terminated)
"""
OURS = """
import sys, gymnasium
from rollflow.envs import PolicyClient

client = PolicyClient(sys.argv[1])
"""
URLLIB = """
import json, sys, time, urllib.request, gymnasium

def send(call, body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{sys.argv[1]}/{call}", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)

def post(call, **arguments):
    return send(call, json.dumps(arguments, default=lambda array: array.tolist()).encode())

class client:
    start_episode = lambda: post("start_episode")["episode_id"]
    get_action = lambda id, obs: post("get_action", episode_id=id, observation=obs)["action"]
    log_returns = lambda id, reward: post("log_returns", episode_id=id, reward=reward)
    end_episode = lambda id, obs, cut: post(
        "end_episode", episode_id=id, observation=obs, truncated=cut
    )

while True:  # Until the server listens.
    try:
        client.end_episode(client.start_episode(), gymnasium.make("CartPole-v1").reset()[0], True)
        break
    except OSError:
        time.sleep(0.2)
"""
NONSENSE = """
attempts = [
    lambda: send("get_action", b"{ not JSON"),
    lambda: send("get_action", b"[" * 100_000),
    lambda: send("get_action", b" " * 5_000_000),
    lambda: post("get_action", episode_id=client.start_episode(), observation=[float("nan")] * 4),
    lambda: post("get_action", episode_id=client.start_episode(), observation=[0] * 100_000),
    lambda: post("log_returns", episode_id=client.start_episode(), reward=1e300),
]
while True:
    for attempt in attempts:
        try:
            sys.exit(f"It was answered with {attempt()}.")
        except OSError:
            time.sleep(0.1)
"""


@pytest.mark.parametrize(
    "goal",
    [pytest.param(40, marks=pytest.mark.slow), pytest.param(400, marks=pytest.mark.learning)],
)
@pytest.mark.timeout(1800)
def test_ppo_learns_from_four_clients_of_which_one_is_killed_and_one_sends_nonsense(goal):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    game, megabytes = gymnasium.make("CartPole-v1"), []
    spaces = game.action_space, game.observation_space
    with contextlib.ExitStack() as stack:
        config = {"env": lambda _: PolicyServer(*spaces, port), "seed": 0, "compile": False}
        trainer, clients = stack.enter_context(PPOTrainer(config)), []
        for source in (OURS + PLAYING, OURS + PLAYING, URLLIB + PLAYING, URLLIB + NONSENSE):
            command = [sys.executable, "-c", source, f"http://127.0.0.1:{port}"]
            clients.append(stack.enter_context(subprocess.Popen(command, env=child_environment())))
            stack.callback(clients[-1].kill)
        trainer.train()
        clients[0].kill()
        while not (result := trainer.train())["episode_reward_mean"] >= goal or len(megabytes) < 2:
            assert result["timesteps_total"] < 200_000
            assert [client.poll() for client in clients[1:]] == [None] * 3
            megabytes.append(psutil.Process().memory_full_info().uss // 10**6)
    print(f" reached {goal} in {result['timesteps_total']:,} steps; MB: {megabytes}")
    assert megabytes[-1] < megabytes[0] + 30
