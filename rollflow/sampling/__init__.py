"""Stepping environments with policies, to fill batches.

`Sampler` runs the loop. A `VectorCollector` steps environments with one agent each, and a
`MultiAgentCollector` those with many.
"""
