"""An `ExternalEnv` whose simulators are other programs, which call it over HTTP with JSON."""

import hmac
import inspect
import ipaddress
import json
import threading
import urllib.parse
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any

from rollflow.core.errors import ConfigError, brief, check_count
from rollflow.core.imports import import_extra
from rollflow.core.notices import logger
from rollflow.envs.external import Closed, EpisodeError, ExternalMultiAgentEnv, TooManyEpisodes
from rollflow.envs.policy_client import as_json
from rollflow.envs.spaces import as_gymnasium_space

# Each call, and the key under which its result is sent.
_CALLS = {
    "start_episode": "episode_id",
    "get_action": "action",
    "log_action": None,
    "log_returns": None,
    "end_episode": None,
}
_SHORTEST_TOKEN = 16
_SPARE_THREADS = 4
_IDLE_CONNECTION_S = 60


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class PolicyServer(ExternalMultiAgentEnv):
    """Serves the calls of an `ExternalEnv` at `POST /<call>`, from the worker's first sample on.

    It listens on loopback unless it is given another `host`, and then needs a `token`. With
    `multi_agent`, values are dictionaries by agent id. `limits` are those of `ExternalEnv`.
    """

    def __init__(
        self,
        action_space: Any,
        observation_space: Any,
        port: int = 9900,
        *,
        host: str = "127.0.0.1",
        token: str | None = None,
        multi_agent: bool = False,
        max_request_bytes: int = 2**22,
        **limits: Any,
    ) -> None:
        self._waitress = import_extra("waitress", "server", "PolicyServer")
        if token is None and not _is_loopback(host):
            raise ConfigError(
                f"Anyone who reaches {host} could train the policy, so give the server a token, "
                "such as one from secrets.token_hex()."
            )
        is_text = isinstance(token, str) and token.isascii() and token.isprintable()
        if token is not None and not (is_text and len(token.strip()) >= _SHORTEST_TOKEN):
            raise ConfigError(
                f"A token needs {_SHORTEST_TOKEN} or more printable ASCII characters."
            )
        if check_count("port", port, least=0) > 65535:
            raise ConfigError(f"A port is at most 65535, not {port}.")
        if not multi_agent:
            action_space, observation_space = map(
                as_gymnasium_space, (action_space, observation_space)
            )
        super().__init__(action_space, observation_space, **limits)
        self.has_many_agents, self.host = multi_agent, host
        self.port = int(port)
        """With 0 it is any free one, which is known once `is_listening` is set."""
        self.is_listening = threading.Event()
        self._authorization = token and f"Bearer {token.strip()}".encode()
        self._max_request_bytes = check_count("max_request_bytes", max_request_bytes)
        self._server: Any = None
        self._sockets: dict[int, Any] = {}
        self._has_stopped = threading.Event()

    def run(self) -> None:
        """Serves until the worker stops."""
        try:
            self._server = server = self._waitress.create_server(
                self._application,
                self._sockets,
                host="127.0.0.1" if self.host == "localhost" else self.host,
                port=self.port,
                threads=self.max_concurrent + _SPARE_THREADS,
                connection_limit=2 * self.max_concurrent + 100,
                max_request_body_size=self._max_request_bytes,
                max_request_header_size=2**14,
                channel_timeout=_IDLE_CONNECTION_S,
                asyncore_use_poll=True,
            )
        except (OSError, ValueError) as error:
            self._waitress.wasyncore.close_all(self._sockets)
            raise ConfigError(
                f"Cannot listen on {self.host}:{self.port}: {error}. Each worker needs a port of "
                "its own, such as 9900 + env_config.worker_index."
            ) from error
        self.port = int(server.effective_port)
        self.is_listening.set()
        logger.info("The policy server listens on %s:%d.", self.host, self.port)
        try:
            while not self.inbox.is_closed:
                self._waitress.wasyncore.loop(0.1, True, self._sockets, count=1)
        finally:
            server.task_dispatcher.shutdown()
            self._waitress.wasyncore.close_all(self._sockets)
            self._has_stopped.set()

    def close(self) -> None:
        """Waits until the port is free again."""
        if self._server is not None:
            self._has_stopped.wait(10)

    def _application(self, request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        status, answer = self._refusal(request) or self._call(request)
        body = as_json({"error": answer} if isinstance(answer, str) else answer)
        headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
        respond(f"{status.value} {status.phrase}", headers)
        return [body]

    def _refusal(self, request: dict[str, Any]) -> tuple[HTTPStatus, str] | None:
        if self._authorization:
            given = request.get("HTTP_AUTHORIZATION", "").encode("latin-1")
            if not hmac.compare_digest(given, self._authorization):
                return HTTPStatus.UNAUTHORIZED, "Send the header 'Authorization: Bearer <token>'."
        # The check of the host and that of the type keep a web page in the user's browser out.
        elif not _is_loopback(_host_in(request.get("HTTP_HOST", ""))):
            return HTTPStatus.FORBIDDEN, "Without a token, address the server as 127.0.0.1."
        if request["PATH_INFO"][1:] not in _CALLS:
            return HTTPStatus.NOT_FOUND, f"The calls are /{', /'.join(_CALLS)}."
        if request["REQUEST_METHOD"] != "POST":
            return HTTPStatus.METHOD_NOT_ALLOWED, "Use POST."
        if request.get("CONTENT_TYPE", "").partition(";")[0].strip().lower() != "application/json":
            return HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send 'Content-Type: application/json'."
        return None

    def _call(self, request: dict[str, Any]) -> tuple[HTTPStatus, Any]:
        method = getattr(self, name := request["PATH_INFO"][1:])
        try:
            arguments = json.loads(request["wsgi.input"].read() or b"{}")
            inspect.signature(method).bind(**arguments)
        except (ValueError, TypeError, RecursionError) as error:
            wanted = ", ".join(inspect.signature(method).parameters)
            return HTTPStatus.BAD_REQUEST, f"Send a JSON object of {wanted}: {brief(str(error))}"
        try:
            result = method(**arguments)
        except TooManyEpisodes as error:
            return HTTPStatus.TOO_MANY_REQUESTS, str(error)
        except EpisodeError as error:
            return HTTPStatus.BAD_REQUEST, str(error)
        except Closed:
            return HTTPStatus.SERVICE_UNAVAILABLE, "The run has stopped."
        return HTTPStatus.OK, {key: result} if (key := _CALLS[name]) else {}


def _host_in(header: str) -> str | None:
    try:
        return urllib.parse.urlsplit(f"//{header}").hostname
    except ValueError:
        return None
