"""Several losses on one model, each with its own weights and optimizer."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.arrays import Array
from rollflow.core.errors import ConfigError, suggest
from rollflow.core.nests import Arrays
from rollflow.core.notices import warn_once
from rollflow.learning.learner import Learner
from rollflow.learning.placement import Placement
from rollflow.learning.statistics import (
    GRADIENT_NORM,
    LEARNER_STATS_KEY,
    learner_info,
    merged_info,
)


class Objective(NamedTuple):
    """A named loss, and the weights that it trains with an optimizer of their own.

    The loss may read any weight, but no gradient is computed for the others.
    """

    name: str
    loss: Callable[..., Any]
    """Takes `(model, dist_class, batch)`, as a policy's `loss` method does."""
    weights: Sequence[str] | None = None
    """How the names of its weights begin. None means all that no other objective names."""
    lr: str = "lr"
    """The scalar of `policy.hyper` that is its learning rate. If that is unset, `lr` is."""
    optimizer: Any = None
    """One of the framework's, or None for the built-in one, which compiles."""


def check_prefixes(prefixes: Collection[str], weights: Collection[str], owner: str) -> None:
    """Raises `ConfigError` for a prefix with which no weight's name begins."""
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in weights):
            hint = suggest(prefix, {name.rpartition(".")[0] + "." for name in weights})
            raise ConfigError(f"{owner} {prefix!r}, but no weight's name begins with that. {hint}")


def selectors(
    objectives: Sequence[Objective], weights: Collection[str]
) -> list[Callable[[str], bool]]:
    """Returns, for each objective, the test of whether it trains the weight with some name."""
    names = [objective.name for objective in objectives]
    if len(set(names)) < len(names):
        raise ConfigError(f"Each objective needs a name of its own, but they are {names}.")
    each = [(one.weights,) if isinstance(one.weights, str) else one.weights for one in objectives]
    named = tuple(prefix for prefixes in each for prefix in prefixes or ())
    check_prefixes(named, weights, "An objective has")

    def selector(own: Sequence[str] | None) -> Callable[[str], bool]:
        if own is None:
            return lambda name: not name.startswith(named)
        return lambda name: name.startswith(tuple(own))

    return list(map(selector, each))


class Learners:
    """A `Learner` for each objective, with the interface of one.

    A call goes to the objective that is being chosen, or else to each in turn.
    """

    def __init__(self, by_name: Mapping[str, Learner]) -> None:
        self.by_name = dict(by_name)
        self.updater = next(iter(by_name.values())).updater
        self._chosen = list(by_name)
        self._to_load: dict[tuple[str, int], tuple[SampleBatch, Sequence[str]]] = {}

    @property
    def compilations(self) -> int:
        return sum(learner.compilations for learner in self.by_name.values())

    @contextlib.contextmanager
    def choosing(self, objective: str) -> Iterator[None]:
        before, self._chosen = self._chosen, [objective]
        try:
            yield
        finally:
            self._chosen = before

    def place(self, placement: Placement) -> None:
        self._to_load.clear()
        for learner in self.by_name.values():
            learner.place(placement)

    def load(self, batch: SampleBatch, buffer_index: int, late_columns: Sequence[str] = ()) -> None:
        """Each objective loads the batch when it first needs it, since some never will."""
        self._to_load |= {(name, buffer_index): (batch, late_columns) for name in self.by_name}

    def _loaded(self, name: str, buffer_index: int) -> Learner:
        if waiting := self._to_load.pop((name, buffer_index), None):
            self.by_name[name].load(waiting[0], buffer_index, waiting[1])
        return self.by_name[name]

    def train(self, minibatches: Sequence[Array], buffer_index: int) -> dict[str, Any]:
        """Several objectives take turns on each minibatch."""
        if len(self._chosen) > 1 and len(minibatches) > 1:
            infos = [self.train([rows], buffer_index) for rows in minibatches]
            return learner_info(infos, minibatches)
        return merged_info(
            _named(name, self._loaded(name, buffer_index).train(minibatches, buffer_index))
            for name in self._chosen
        )

    def gradients(self, buffer_index: int) -> tuple[Arrays, dict[str, Any]]:
        self._check_are_apart()
        each = {n: self._loaded(n, buffer_index).gradients(buffer_index) for n in self._chosen}
        gradients = {key: part for own, _ in each.values() for key, part in own.items()}
        return gradients, merged_info(_named(name, info) for name, (_, info) in each.items())

    def apply(self, gradients: Mapping[str, np.ndarray]) -> None:
        self._check_are_apart()
        for name in self._chosen:
            names = self.by_name[name].updater.trained_names if self._chosen[1:] else gradients
            self.by_name[name].apply({key: gradients[key] for key in names if key in gradients})

    def _check_are_apart(self) -> None:
        names = [key for one in self._chosen for key in self.by_name[one].updater.trained_names]
        if len(set(names)) < len(names):
            raise ConfigError(
                "Two objectives train the same weight, so it has two gradients. Pass `objective`."
            )

    def join_peers(self, connect: Callable[[Any], Any]) -> None:
        raise ConfigError("Gradients are averaged among workers only for a policy with one loss.")

    def leave_peers(self) -> None:
        """It never has any."""

    def get_state(self) -> dict[str, Any]:
        return {"objectives": {name: one.get_state() for name, one in self.by_name.items()}}

    def set_state(self, state: Mapping[str, Any]) -> None:
        for name, learner in self.by_name.items():
            if name in state.get("objectives", ()):
                learner.set_state(state["objectives"][name])
            else:
                warn_once(f"No optimizer was saved for the objective {name!r}, so it starts fresh.")


def _named(objective: str, info: dict[str, Any]) -> dict[str, Any]:
    """Returns `info` with the objective's name on the statistics that every objective has."""
    names = {"total_loss": "loss", GRADIENT_NORM: GRADIENT_NORM}
    names[f"ungrouped_{GRADIENT_NORM}"] = f"ungrouped_{GRADIENT_NORM}"
    pairs = info[LEARNER_STATS_KEY].items()
    own = {f"{objective}_{names[key]}" if key in names else key: value for key, value in pairs}
    return info | {LEARNER_STATS_KEY: own}
