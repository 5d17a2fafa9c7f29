"""Saving a trainer, and opening what was saved. docs/checkpoints.md describes the format."""
