"""Weights that are clipped and stepped apart from the rest, as if by an optimizer of their own."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rollflow.core.errors import ConfigError
from rollflow.learning.statistics import GRADIENT_NORM
from rollflow.learning.update_rules import FlatLayout
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class WeightGroup(NamedTuple):
    """Trained weights with their own learning rate and clipping, chosen by name `prefixes`.

    Their gradient's norm is clipped on its own, and reported as `<name>_grad_gnorm`.
    """

    name: str
    prefixes: tuple[str, ...]
    lr: str = "lr"
    """The scalar of `policy.hyper` that is their learning rate."""
    grad_clip: float | None = None
    grad_clamp: float | None = None
    """Limits each entry of the gradient to plus or minus this."""
    weight_decay: float = 0.0
    least: float | None = None
    """After each step, a weight that is below this is raised to it."""


class Groups:
    """Applies each group's settings to its slices of a flat vector. The rest form one group."""

    def __init__(
        self, layout: FlatLayout, groups: Sequence[WeightGroup], grad_clip: float | None, rate: str
    ) -> None:
        def group_of(name: str) -> WeightGroup:
            return next((g for g in groups if name.startswith(g.prefixes)), rest)

        rest = WeightGroup("", (), rate, grad_clip)
        self._runs: list[tuple[WeightGroup, slice]] = []
        start, sizes = 0, dict(zip(layout.shapes, layout.sizes, strict=True))
        for group, names in itertools.groupby(sizes, group_of):
            stop = start + sum(sizes[name] for name in names)
            self._runs.append((group, slice(start, stop)))
            start = stop
        self._groups = [g for g in (rest, *groups) if any(g is own for own, _ in self._runs)]
        self.norm_names = [f"{g.name or 'ungrouped'}_{GRADIENT_NORM}" for g in self._groups]
        if not groups:
            self.norm_names = [GRADIENT_NORM]

    def _each(self, function: Callable[[WeightGroup, slice], Tensor]) -> Tensor:
        return ops.concat([function(group, run) for group, run in self._runs])

    def norms(self, gradient: Tensor) -> Tensor:
        """Returns the gradient's norm for each of `norm_names`."""
        if len(self._groups) == 1:
            return ops.norm(gradient)[None]
        parts = ([gradient[run] for own, run in self._runs if own is g] for g in self._groups)
        return ops.concat([ops.norm(ops.concat(runs))[None] for runs in parts])

    def clipped(self, flat: Tensor, gradient: Tensor, norms: Tensor) -> Tensor:
        """Returns the gradient after each group's clipping and weight decay."""

        def part(group: WeightGroup, run: slice) -> Tensor:
            own = gradient if len(self._runs) == 1 else gradient[run]
            if group.grad_clip is not None:
                norm = norms[self._groups.index(group)]
                own = own * ops.minimum(group.grad_clip / (norm + 1e-6), 1.0)
            if group.grad_clamp is not None:
                own = ops.clip(own, -group.grad_clamp, group.grad_clamp)
            return own + group.weight_decay * flat[run] if group.weight_decay else own

        return self._each(part)

    def rates(self, hyper: Mapping[str, Tensor]) -> Tensor:
        """Returns the learning rate: a scalar, or one for each entry if the groups differ."""
        if len(keys := {group.lr for group in self._groups}) == 1:
            return hyper[keys.pop()]
        return self._each(
            lambda g, run: ops.repeat_rows(hyper[g.lr][None], run.stop - run.start)[:, 0]
        )

    def bounded(self, flat: Tensor) -> Tensor:
        """Returns the weights, raised to each group's `least`."""
        if all(group.least is None for group in self._groups):
            return flat
        return self._each(
            lambda g, run: flat[run] if g.least is None else ops.maximum(flat[run], g.least)
        )


def check_groups(
    groups: Sequence[WeightGroup],
    weights: Sequence[str],
    hyper: Mapping[str, Tensor],
    own_optimizer: bool,
) -> None:
    """Raises `ConfigError` for a group with no weights or no rate, or with a user's optimizer."""
    for group in groups:
        if own_optimizer:
            raise ConfigError(
                f"The {group.name} weights are stepped apart from the rest, which only the "
                "built-in optimizers can do. Leave make_optimizer out, and use 'opt_type'."
            )
        for prefix in group.prefixes:
            if not any(name.startswith(prefix) for name in weights):
                raise ConfigError(
                    f"The {group.name} weights are those whose names start with {prefix!r}, "
                    "but the model has none."
                )
        if group.lr not in hyper:
            raise ConfigError(f"The {group.name} weights' rate, {group.lr!r}, is not in hyper.")
