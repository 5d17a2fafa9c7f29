"""Recording what timing decided in a run, and deciding it the same way in another.

Wherever a plan's next step depends on timing, it asks `current_order()`. A recording has one line
for each question: its name, and the numbers that answered it, such as `gather 1 3` when the first
and third workers had an item ready.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from rollflow.core.errors import ConfigError, brief
from rollflow.core.files import os_errors_explained
from rollflow.core.notices import logger, printable

_FORMAT = "rollflow-order-1"
_LONGEST_LINE = 2**20


class AnswerOrder:
    """Answers each question as things stand. It is the base of the recorder and the replayer."""

    def ask(
        self, question: str, observe: Callable[[], list[int]], among: Collection[int]
    ) -> list[int]:
        """Returns the numbers out of `among` that `observe` gives, or gave when recorded."""
        return observe()

    def check(self, what: str, checksum: Callable[[], int]) -> None:
        """Marks a point at which a replay must have the recorded run's checksum of `what`."""

    def close(self, failure: str | None = None) -> None:
        """Stops recording or replaying, for the reason `failure` if there is one."""


class _Current(threading.local):
    order = AnswerOrder()


_current = _Current()


def current_order() -> AnswerOrder:
    """Returns the order that this thread follows."""
    return _current.order


@contextlib.contextmanager
def following(order: AnswerOrder) -> Iterator[None]:
    """Has every iterator that the block pulls follow `order`, even one that a loop has made."""
    before, _current.order = _current.order, order
    try:
        yield
    finally:
        _current.order = before


class OrderRecorder(AnswerOrder):
    """Writes each answer at once, so that a crash loses none. It never replaces a file.

    `run` is one line that a replay must match.
    """

    def __init__(self, path: str, run: str) -> None:
        wanted = self.path = Path(path).expanduser()
        with os_errors_explained("record the order in", wanted):
            wanted.parent.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):
                try:
                    self._file = self.path.open("x", buffering=1, encoding="utf-8")
                    break
                except FileExistsError:
                    self.path = wanted.with_stem(f"{wanted.stem}.{number}")
        if self.path != wanted:
            logger.warning("%s exists, so the order is recorded in %s.", wanted, self.path)
        self._write(_FORMAT, run)

    def _write(self, *words: object) -> None:
        if not self._file.closed:
            self._file.write(" ".join(map(str, words)) + "\n")

    def ask(
        self, question: str, observe: Callable[[], list[int]], among: Collection[int]
    ) -> list[int]:
        self._write(question, *(answer := observe()))
        return answer

    def check(self, what: str, checksum: Callable[[], int]) -> None:
        if not self._file.closed:
            self._write(what, checksum())

    def close(self, failure: str | None = None) -> None:
        if failure and not self._file.closed:
            logger.warning("%s, which cannot be replayed. %s ends here.", failure, self.path)
        self._file.close()


class OrderReplayer(AnswerOrder):
    """Gives the recorded answers. After the last of them, the run goes on as timing has it."""

    def __init__(self, path: str, run: str) -> None:
        self.path = Path(path).expanduser()
        self._line, self._has_differed = 0, False
        with os_errors_explained("read the order in", self.path):
            self._file = self.path.open(encoding="utf-8-sig", errors="replace")
        header = self._next_words()
        if header != [_FORMAT, *run.split()]:
            self.close()
            if header[:1] != [_FORMAT]:
                raise ConfigError(f"{self.path} is not a file that 'record_order' has written.")
            recorded = printable(" ".join(header[1:]))[:200]
            raise ConfigError(f"{self.path} was recorded with {recorded}, but this run has {run}.")

    def _next_words(self) -> list[str]:
        """Returns the next line's words, or none at the end. A crash may have cut the last."""
        while (line := self._file.readline(_LONGEST_LINE)).endswith("\n"):
            self._line += 1
            if words := line.split():
                return words
        return []

    def _answer(self, question: str, among: Collection[int] | None = None) -> list[int] | None:
        if self._file.closed:
            return None
        if not (words := self._next_words()):
            self.close("The recording has ended")
            return None
        answer = [int(word) for word in words[1:] if word.isdecimal() and len(word) < 20]
        is_possible = among is None or set(answer).issubset(among)
        if words != [question, *map(str, answer)] or not is_possible:
            raise RuntimeError(
                f"The run no longer follows {self.path}. Line {self._line} has "
                f"{brief(' '.join(words))}, which does not answer the plan's {question!r}. "
                "Replay with the plan, the config and any checkpoint that were recorded."
            )
        return answer

    def ask(
        self, question: str, observe: Callable[[], list[int]], among: Collection[int]
    ) -> list[int]:
        answer = self._answer(question, among)
        return observe() if answer is None else answer

    def check(self, what: str, checksum: Callable[[], int]) -> None:
        recorded = self._answer(what)
        if recorded is not None and not self._has_differed and recorded != [checksum()]:
            if self._line == 2:
                self.close()
                raise ConfigError(
                    f"{self.path} was recorded from other {what} than this run starts with. "
                    "Use the same model, and first restore any checkpoint that that run did."
                )
            self._has_differed = True
            logger.warning(
                "The %s differ from the recorded run's, at line %d of %s. The order is kept, so "
                "the code or the config has changed, or something draws numbers without a seed.",
                *(what, self._line, self.path),
            )

    def close(self, failure: str | None = None) -> None:
        if failure and not self._file.closed:
            logger.warning("%s, so the run no longer follows %s.", failure, self.path)
        self._file.close()
