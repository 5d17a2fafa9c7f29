"""Rollflow's logger, and warnings that are given only once."""

import logging

logger = logging.getLogger("rollflow")

_said: set[str] = set()


def warn_once(message: str) -> None:
    """Logs a warning, unless this process has logged the same one before."""
    if message not in _said:
        _said.add(message)
        logger.warning("%s", message)


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text cannot move the cursor or fake a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
