"""Things a user should hear once, not on every step."""

import logging

logger = logging.getLogger("rollflow")

_said: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        logger.warning("%s", message)


def printable(text: str) -> str:
    """Users' text must not be able to move the cursor or fake a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
