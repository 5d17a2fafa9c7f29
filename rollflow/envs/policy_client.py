"""The client of a `PolicyServer`."""

import http.client
import json
import threading
import time
import urllib.parse
from typing import Any

import numpy as np

from rollflow.core.errors import ConfigError
from rollflow.envs.external import EpisodeError

_SECONDS_BETWEEN_TRIES = 0.2


def as_json(value: Any) -> bytes:
    """Returns JSON in which NumPy's arrays and numbers are lists and numbers."""

    def plain(part: Any) -> Any:
        if not isinstance(part, np.ndarray | np.generic):
            raise TypeError(f"A {type(part).__name__} cannot be sent as JSON.")
        return part.tolist()

    return json.dumps(value, default=plain).encode()


class PolicyClient:
    """Makes the calls of an `ExternalEnv` to the server at `address`, from any number of threads.

    A call raises `EpisodeError` if the server refuses it, and `ConnectionError` once the run has
    stopped. It waits up to `timeout_s` for an answer, and as long for a server that is starting.
    """

    def __init__(self, address: str, token: str | None = None, timeout_s: float = 300) -> None:
        self._url = urllib.parse.urlsplit(address if "//" in address else f"http://{address}")
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise ConfigError(f"An address is like http://127.0.0.1:9900, not {address!r}.")
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self._timeout_s, self._own, self._has_connected = timeout_s, threading.local(), False

    def start_episode(self, episode_id: str | None = None, training_enabled: bool = True) -> str:
        """Opens an episode, and returns its id."""
        given = {"episode_id": episode_id, "training_enabled": training_enabled}
        return self._post("start_episode", **given)["episode_id"]

    def get_action(self, episode_id: str, observation: Any) -> Any:
        """Returns the policy's action, with a list of numbers as an array."""
        answer = self._post("get_action", episode_id=episode_id, observation=observation)
        return _with_arrays(answer["action"])

    def log_action(self, episode_id: str, observation: Any, action: Any) -> None:
        """Records an action that the simulator has chosen itself."""
        self._post("log_action", episode_id=episode_id, observation=observation, action=action)

    def log_returns(self, episode_id: str, reward: Any, info: Any = None, done: Any = None) -> None:
        """Adds to the last action's reward, and sets its info."""
        self._post("log_returns", episode_id=episode_id, reward=reward, info=info, done=done)

    def end_episode(self, episode_id: str, observation: Any, truncated: bool = False) -> None:
        """Ends an episode at this observation. Pass `truncated` if a time limit has ended it."""
        self._post(
            "end_episode", episode_id=episode_id, observation=observation, truncated=truncated
        )

    def _post(self, call: str, **arguments: Any) -> Any:
        path, body = f"{self._url.path.rstrip('/')}/{call}", as_json(arguments)
        connection, self._own.connection = getattr(self._own, "connection", None), None
        try:
            status, text = self._exchange(connection or self._connect(), path, body)
        except ConnectionError:
            if connection is None:
                raise
            # The server closes a connection that has been idle.
            status, text = self._exchange(self._connect(), path, body)
        if status == http.HTTPStatus.OK:
            return json.loads(text)
        reason = json.loads(text)["error"] if text.startswith('{"error"') else text.strip()
        if status == http.HTTPStatus.SERVICE_UNAVAILABLE:
            raise ConnectionError(reason)
        raise (EpisodeError if status in (400, 413, 429) else ConfigError)(reason)

    def _exchange(self, connection: Any, path: str, body: bytes) -> tuple[int, str]:
        try:
            connection.request("POST", path, body, self._headers)
            response = connection.getresponse()
            answer = response.status, response.read().decode(errors="replace")
        except BaseException:
            connection.close()
            raise
        self._own.connection = connection
        return answer

    def _connect(self) -> http.client.HTTPConnection:
        is_secure, deadline = self._url.scheme == "https", time.monotonic() + self._timeout_s
        kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        connection = kind(self._url.netloc, timeout=self._timeout_s)
        while True:
            try:
                connection.connect()
            except ConnectionRefusedError:
                if self._has_connected or time.monotonic() > deadline:
                    raise
                time.sleep(_SECONDS_BETWEEN_TRIES)
            else:
                self._has_connected = True
                return connection


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(part) for key, part in value.items()}
    if not isinstance(value, list):
        return value
    parts = list(map(_with_arrays, value))
    is_regular = len({(type(part), np.shape(part)) for part in parts}) == 1
    return (
        np.array(parts) if is_regular and not isinstance(parts[0], dict | tuple) else tuple(parts)
    )
