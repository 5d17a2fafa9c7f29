"""Replay buffers: preallocated columns, observations that are kept once, and priorities."""
