"""The checks, rescaling and clipping around every policy's `compute_actions`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from rollflow.batches import SampleBatch
from rollflow.batches.columns import non_finite_rows
from rollflow.core.errors import NonFiniteError
from rollflow.core.nests import Nest, leaves
from rollflow.envs.global_state import with_blank_state
from rollflow.envs.spaces import SpaceLayout, has_action_mask
from rollflow.models.features import check_something_is_legal

_ACTING: ContextVar[Any] = ContextVar("rollflow_acting_policy", default=None)


@contextlib.contextmanager
def raw_actions_from(policy: Any) -> Iterator[None]:
    """Turns the checks, rescaling and clipping off for this policy's `compute_actions`."""
    token = _ACTING.set(policy)
    try:
        yield
    finally:
        _ACTING.reset(token)


def for_the_environment(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a `compute_actions` so that it checks observations, and rescales and clips actions.

    Only the outermost call does so. An override that calls `super()` works on raw actions.
    """
    if getattr(method, "_rollflow_wrapper", None) is method:
        return method

    def checked(
        policy: Any, obs: Nest, state: Any = None, explore: bool | None = None, **more: Any
    ) -> tuple[Nest, list[Any], dict[str, Any]]:
        observations, layout = policy.observation_layout, policy.action_layout
        if policy.sees_state:
            rows = len(obs) if isinstance(obs, list) else len(leaves(obs)[0])
            obs = with_blank_state(obs, observations.space, rows)
        given = observations.cast(observations.flatten(obs))
        observations.check_categories(given)
        _check_finite("The observation", observations, given)
        explore = policy.config.get("explore", True) if explore is None else explore
        with raw_actions_from(policy):
            raw, state, extras = method(
                policy, observations.unflatten(given), state, explore, **more
            )
        chosen = layout.cast(layout.flatten(raw))
        _check_finite(f"{type(policy).__name__}'s action", layout, chosen)
        if has_action_mask(observations.space) and SampleBatch.ACTION_DIST_INPUTS in extras:
            check_something_is_legal(extras[SampleBatch.ACTION_DIST_INPUTS], layout)
        actions = layout.clipped(policy.action_scaling.rescaled(chosen))
        return layout.unflatten(actions), state, extras

    @functools.wraps(method)
    def compute_actions(policy: Any, *arguments: Any, **keywords: Any) -> Any:
        call = method if _ACTING.get() is policy else checked
        return call(policy, *arguments, **keywords)

    compute_actions._rollflow_wrapper = compute_actions  # type: ignore[attr-defined]
    return compute_actions


def _check_finite(what: str, layout: SpaceLayout, arrays: list[Any]) -> None:
    for name, leaf in zip(layout.names, arrays, strict=True):
        if len(rows := non_finite_rows(leaf)):
            raise NonFiniteError(f"{what} has a NaN or an infinity in {name!r}, at row {rows[0]}.")
