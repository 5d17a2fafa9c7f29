"""Ending an iteration early, at a point where the trainer can still be saved."""

import threading

requested = threading.Event()
"""While it is set, a sampler raises `CutShort` before its next step."""


class CutShort(KeyboardInterrupt):
    """The iteration has been ended between two updates."""
