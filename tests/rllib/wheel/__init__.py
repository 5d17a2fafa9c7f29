"""Checks that run the programs in the wheel of Ray 1.13, which they download."""
