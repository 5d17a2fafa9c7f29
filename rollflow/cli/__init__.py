"""The `rollflow` command."""

from rollflow.cli.commands import main

__all__ = ["main"]
