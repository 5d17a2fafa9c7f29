"""Compiles a function of small CPU tensors to plain C, in about a second.

On small tensors PyTorch spends far longer dispatching an operator than computing it. `tracing`
records the operators, `kernels` writes a loop for each, `fusion` merges the loops, and `program`
calls the result. An operator with no loop of ours still runs in PyTorch, between the compiled
parts, so any traceable function works.
"""
