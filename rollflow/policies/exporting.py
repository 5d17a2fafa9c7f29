"""A policy as an ONNX file: raw observations and state in, greedy actions and state out."""

import copy
import importlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.batches import SampleBatch
from rollflow.core.arrays import to_numpy
from rollflow.core.errors import ConfigError
from rollflow.core.files import replacing
from rollflow.core.imports import import_extra
from rollflow.core.nests import Arrays, Nest, map_leaves
from rollflow.envs.global_state import ENV_STATE
from rollflow.envs.spaces import ACTION_MASK
from rollflow.learning.minibatches import tensor_dtype
from rollflow.learning.placement import ON_THE_CPU
from rollflow.models.calls import run_once
from rollflow.models.recurrence import run_step
from rollflow.policies.gradient_policy import GradientPolicy
from rollflow.policies.policy import Policy
from rollflow.policies.randomness import generators_kept
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

_ROWS_TRACED = 5
_ROWS_CHECKED = (1, 7, 64)


def export_onnx(policy: Policy, path: str | os.PathLike[str]) -> list[str]:
    """Writes a policy's greedy step to an ONNX file, and returns a line per input and output.

    The file is written only if it acts as the policy does on trial inputs.
    """
    import_extra("onnxscript", "onnx", "Exporting")
    runtime = import_extra("onnxruntime", "onnx", "Exporting")
    if not isinstance(policy, GradientPolicy):
        raise ConfigError(f"{type(policy).__name__} has no model, so there is nothing to export.")
    with replacing(Path(path), (".onnx",)) as draft, generators_kept([policy]):
        traced_copy = _copy_to_trace(policy)  # Tracing leaves it unfit to act.
        exporter = importlib.import_module(
            f"rollflow.backends.{traced_copy.config['framework']}.onnx"
        )
        step = _Greedy(traced_copy, exporter.constant, exporter.cast)
        examples = _as_inputs(policy, _examples(policy, _ROWS_TRACED))
        model = exporter.traced_as_onnx(traced_copy.model, step, examples)
        initial = {name: part.tolist() for name, part in _named_state(policy).items()}
        model.metadata_props.add(key="initial_state", value=json.dumps(initial))
        draft.write_bytes(model.SerializeToString())
        session = runtime.InferenceSession(draft.read_bytes(), providers=["CPUExecutionProvider"])
        for rows in _ROWS_CHECKED:
            _check(policy, session, _examples(policy, rows))
    ends = {"in ": session.get_inputs(), "out": session.get_outputs()}
    return [
        f"{way} {one.name}: {one.type[7:-1]}[{', '.join(map(str, one.shape))}]"
        for way, each in ends.items()
        for one in each
    ]


def _copy_to_trace(policy: GradientPolicy) -> GradientPolicy:
    """A copy of the policy on the CPU: in PyTorch, unless its model is a user's in Keras."""
    is_portable = policy.model_runner.is_default and not getattr(type(policy), "framework", None)
    framework = "torch" if is_portable else policy.config["framework"]
    config = {**policy.config, **ON_THE_CPU, "framework": framework, "seed": None}
    traced_copy = type(policy)(policy.observation_space, policy.action_space, config)
    traced_copy.set_weights(policy.get_weights())
    return traced_copy


def _named_state(policy: GradientPolicy) -> Arrays:
    """The initial state by input name. The last reward, if it is used, has a name of its own."""
    state = policy.get_initial_state()
    names = [f"state_in_{index}" for index in range(len(state))]
    if (
        policy.model_runner.recurrence
        and SampleBatch.PREV_REWARDS in policy.model_runner.recurrence.input_columns
    ):
        names[-1] = SampleBatch.PREV_REWARDS
    return dict(zip(names, state, strict=True))


def _state_leaves(policy: GradientPolicy) -> dict[str, Any]:
    """The leaves of an observation that only a critic reads, by name. An export has none."""
    layout = policy.observation_layout
    each = zip(layout.names, layout.paths, layout.leaves, strict=True)
    return {name: leaf for name, path, leaf in each if path[:1] == (ENV_STATE,)}


def _as_inputs(policy: GradientPolicy, examples: Arrays) -> Arrays:
    return {name: rows for name, rows in examples.items() if name not in _state_leaves(policy)}


class _Greedy:
    """One step of a policy, from tensors by name to tensors by name."""

    def __init__(
        self,
        policy: GradientPolicy,
        as_tensor: Callable[[np.ndarray], Tensor],
        cast: Callable[[Tensor, Any], Tensor],
    ) -> None:
        self._policy, self._as_tensor, self._cast = policy, as_tensor, cast

    def __call__(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        as_tensor, cast = self._as_tensor, self._cast
        policy, memory = self._policy, self._policy.model_runner.recurrence
        observations, layout = policy.observation_layout, policy.action_layout
        for name, leaf in _state_leaves(policy).items():
            first = cast(next(iter(given.values())), np.float32)
            zeros = 0 * first[(slice(None), *[0] * (len(first.shape) - 1))]
            blank = as_tensor(np.zeros((1, *leaf.shape), np.float32) + getattr(leaf, "start", 0))
            given = {**given, name: zeros[(..., *[None] * len(leaf.shape))] + blank}
        # As when the policy acts, integers are widened, and the filter computes in doubles.
        wide = [
            np.float64 if name in policy.normalizers.moments else tensor_dtype(dtype)
            for name, (_, dtype) in zip(observations.names, observations.kinds, strict=True)
        ]
        obs = observations.unflatten([*map(cast, map(given.get, observations.names), wide)])
        obs = policy.normalizers.normalize(
            obs, map_leaves(lambda x: as_tensor(np.asarray(to_numpy(x))), policy.normalizers.affine)
        )
        if memory is None:
            inputs, values, *after = run_once(policy.model, obs)
        else:
            state = [given[name] for name in _named_state(policy)]
            inputs, values, *after = run_step(policy.model, memory.split(obs, state))
        outputs = policy.greedy_outputs(obs, inputs, values)
        if policy.sees_state:
            outputs.pop("values", None)
        actions = layout.flatten(outputs.pop(SampleBatch.ACTIONS))
        if memory and SampleBatch.PREV_ACTIONS in memory.input_columns:
            after += actions  # As they were before clipping, which is what the policy remembers.
        for index, leaf in enumerate(layout.leaves):
            if isinstance(leaf, spaces.Box):
                # In doubles, and then in the space's own dtype, so that no bound is rounded.
                offset, scale = policy.action_scaling.maps[index] or (0.0, 1.0)
                offset, scale, low, high = (
                    as_tensor(np.array(x, np.float64)) for x in (offset, scale, leaf.low, leaf.high)
                )
                rescaled = offset + scale * cast(actions[index], np.float64)
                clipped = ops.minimum(ops.maximum(rescaled, low), high)
                actions[index] = clipped
            actions[index] = cast(actions[index], leaf.dtype)
        states = {f"state_out_{index}": part for index, part in enumerate(after)}
        return dict(zip(layout.names, actions, strict=True)) | outputs | states


def _examples(policy: GradientPolicy, rows: int) -> Arrays:
    """Random inputs of the scale that the policy is used to, with a state from one step."""
    layout, rng, examples = policy.observation_layout, np.random.default_rng(rows), {}
    for name, path, leaf in zip(layout.names, layout.paths, layout.leaves, strict=True):
        leaf = copy.deepcopy(leaf)
        leaf.seed(rows)
        value = np.array([leaf.sample() for _ in range(rows)])
        if path[:1] == (ACTION_MASK,):
            value = np.ones_like(value)
        elif moments := policy.normalizers.moments.get(name):
            value = rng.normal(moments.mean, np.sqrt(moments.var), value.shape).astype(leaf.dtype)
        elif value.dtype.kind == "f":
            value = rng.normal(size=value.shape).clip(leaf.low, leaf.high).astype(leaf.dtype)
        examples[name] = value
    _, state, _ = policy.compute_raw_actions(_obs_in(policy, examples), None, False)
    state = policy.state_with_rewards(state, rng.normal(size=rows))
    named = zip(_named_state(policy), state, strict=True)
    return examples | {name: part.astype(tensor_dtype(part.dtype)) for name, part in named}


def _obs_in(policy: Policy, given: Arrays) -> Nest:
    return policy.observation_layout.unflatten([given[n] for n in policy.observation_layout.names])


def _check(policy: GradientPolicy, session: Any, given: Arrays) -> None:
    """Raises unless the exported model gives what the policy gives for these inputs."""
    state, layout = [given[name] for name in _named_state(policy)], policy.action_layout
    obs, names = _obs_in(policy, given), [one.name for one in session.get_outputs()]
    raw, after, extras = policy.compute_raw_actions(obs, state or None, False)
    actions = layout.clipped(policy.action_scaling.rescaled(layout.cast(layout.flatten(raw))))
    wanted = dict(zip(layout.names, actions, strict=True))
    wanted |= {f"state_out_{index}": part for index, part in enumerate(after)}
    if (inputs := extras.get(SampleBatch.ACTION_DIST_INPUTS)) is not None:
        wanted[SampleBatch.ACTION_DIST_INPUTS] = inputs[:, : policy.num_outputs]
    if "values" in names:
        wanted["values"] = policy.compute_values(obs, state or None)
    if hasattr(policy, "compute_q_values"):
        wanted["q_values"] = policy.compute_q_values(obs, *[state] if state else [])
    if policy.sees_state:  # The critic's memory depends on the state.
        wanted = {name: x for name, x in wanted.items() if not name.startswith("state_out_")}
    names = [name for name in names if name in wanted]
    maps = zip(layout.names, policy.action_scaling.maps, strict=True)
    scales = {name: affine[1] for name, affine in maps if affine}
    for name, found in zip(names, session.run(names, _as_inputs(policy, given)), strict=True):
        tolerance = 1e-3 * scales.get(name, 1)
        same = found.shape == wanted[name].shape and np.isclose(
            found, wanted[name], 1e-3, tolerance
        )
        # In a large batch, rounding may settle a near tie between two actions the other way.
        if np.mean(same) < (0.98 if found.dtype.kind != "f" else 1):
            raise ConfigError(
                f"The exported {name!r} differs from {type(policy).__name__}'s, so nothing was "
                "written. If it overrides compute_actions, override greedy_outputs to match. "
                "A model must keep what changes in buffers, and not branch in Python on its inputs."
            )
