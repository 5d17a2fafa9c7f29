"""Stepping environments with policies, to fill batches."""
