"""Messages: calls to an actor whose results nobody needs, which travel with its next request.

A Ray call costs the driver far more than the bytes that it carries. So a message waits in the
actor's `Outbox`, and any other call to that actor sends it first, which keeps them in order.
"""

import itertools
import pickle
import time
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from rollflow.core.ray_compat import before_each_call, function_caller
from rollflow.dataflow.serialized import LARGEST_INLINE_BYTES, pickled_plainly

T = TypeVar("T")

_MOST_WAITING = 64


class Message:
    """A call of `method`, serialized once however many actors get it.

    A large one is put in Ray's object store. Give `size` for arguments that are mere arrays or
    numbers, which need less care. `on_sent` is given the ref of each call that carries it.
    """

    def __init__(
        self,
        method: str,
        *arguments: Any,
        size: int | None = None,
        on_sent: Callable[[Any], None] | None = None,
    ) -> None:
        self.on_sent = on_sent
        call = method, arguments
        self.payload: Any = None
        if size is None:
            self.payload = pickled_plainly(call)
        elif size <= LARGEST_INLINE_BYTES:
            self.payload = pickle.dumps(call, protocol=5)
        if self.payload is None or len(self.payload) > LARGEST_INLINE_BYTES:
            import ray

            self.payload = ray.put(call)


class Posted(NamedTuple):
    """A message for one actor. It replaces any earlier one with its `key`, unless that is None."""

    message: Message
    key: Hashable
    number: int


_numbers = itertools.count(1)
_SENDER = uuid.uuid4().hex  # Another process that uses the same actor has numbers of its own.


def numbered(message: Message, key: Hashable = None) -> Posted:
    """Returns the message with a number that is higher than any before."""
    return Posted(message, None if key is None else (_SENDER, key), next(_numbers))


class Outbox:
    """The messages that wait for one actor's next call."""

    def __init__(self, actor: Any) -> None:
        self._actor = weakref.ref(actor)
        self._waiting: dict[Hashable, Posted] = {}
        self.called_at = time.monotonic()
        """When the actor last got a call that was neither a request nor a message."""
        self.sees_calls = before_each_call(actor, self._before_call)

    def _before_call(self, method: str) -> None:
        if method != MessageReceiver.receive.__name__:
            self.called_at = time.monotonic()
            self.flush()

    def add(self, posted: Posted) -> None:
        key = posted.number if posted.key is None else posted.key
        self._waiting.pop(key, None)
        self._waiting[key] = posted
        if len(self._waiting) > _MOST_WAITING or not self.sees_calls:
            self.flush()

    def take(self) -> Sequence[Posted]:
        """Removes the messages, and returns them in the order in which they were added."""
        waiting, self._waiting = self._waiting, {}
        return list(waiting.values())

    def flush(self) -> None:
        """Sends the messages in a call of their own."""
        if self._waiting:
            send(self._actor(), self.take())


def send(actor: Any, messages: Sequence[Posted], request: Any = None, *awaited: Any) -> Any:
    """Makes one Ray call that delivers the messages, and returns its ref.

    The result is that of `request`: a function of the actor, and its further arguments. The call
    fails if one of the refs in `awaited` does.
    """
    inline = []
    stored: list[Any] = []
    for message, key, number in messages:
        is_inline = type(message.payload) is bytes
        inline.append((message.payload if is_inline else len(stored), key, number))
        if not is_inline:
            stored.append(message.payload)
    # Ray passes bytes on as they are, and wraps anything else at a cost.
    arguments = pickle.dumps((inline, request)), *stored, *awaited
    if (method := getattr(actor, MessageReceiver.receive.__name__, None)) is not None:
        ref = method.remote(*arguments)
    else:
        ref = function_caller(actor).remote(_receive, *arguments)
    for message, _, _ in messages:
        if message.on_sent is not None:
            message.on_sent(ref)
    return ref


# The number of the latest message that this process has received, by key.
_latest: dict[Hashable, int] = {}


def _receive(actor: Any, pickled: bytes, *stored: Any) -> Any:
    messages, request = pickle.loads(pickled)
    errors = []
    for payload, key, number in messages:
        if key is not None:
            if number <= _latest.get(key, 0):  # It has come through an aggregator too.
                continue
            _latest[key] = number
        try:
            method, arguments = pickle.loads(payload) if type(payload) is bytes else stored[payload]
            getattr(actor, method)(*arguments)
        except Exception as error:  # The later ones, such as weights, must still arrive.
            errors.append(error)
    if errors:
        raise errors[0]
    return request and request[0](actor, *request[1:])


class MessageReceiver:
    """The base of our actors. It gives them a cheaper route than Ray's for calling a function."""

    def receive(self, pickled: bytes, *stored: Any) -> Any:
        """Runs the messages and the request that `send` has sent."""
        return _receive(self, pickled, *stored)

    def apply(self, fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Returns `fn(actor, *args, **kwargs)`, computed in the actor's process."""
        return fn(self, *args, **kwargs)
