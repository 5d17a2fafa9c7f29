"""The global random generators of this process: Python's, NumPy's and each backend's."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rollflow.core.seeding import global_random_state, set_global_random_state
from rollflow.policies.policy import Policy


def _backends(policies: Iterable[Policy]) -> dict[str, Any]:
    return {policy.config["framework"]: policy.backend for policy in policies if policy.backend}


def get_global_generators(policies: Iterable[Policy]) -> dict[str, Any]:
    """Returns the state of Python's and NumPy's generators, and of these policies' backends'."""
    of_backends = {
        name: backend.get_random_state() for name, backend in _backends(policies).items()
    }
    return {"python_and_numpy": global_random_state(), **of_backends}


def set_global_generators(policies: Iterable[Policy], state: Mapping[str, Any]) -> None:
    set_global_random_state(state["python_and_numpy"])
    for name, backend in _backends(policies).items():
        if name in state:
            backend.set_random_state(state[name])


@contextlib.contextmanager
def generators_kept(policies: Iterable[Policy]) -> Iterator[None]:
    """Puts those generators back afterwards, so that the code within does not affect a run."""
    policies = list(policies)
    state = get_global_generators(policies)
    try:
        yield
    finally:
        set_global_generators(policies, state)
