"""The statistics of gradient steps: on the devices, and on their way to the host."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollflow.learning.statistics import Packed, Updates
from rollflow.learning.weight_groups import Groups


class Step(NamedTuple):
    """What one update leaves on the devices. `statistics` and `rows` have an entry per tower."""

    norm: Tensor
    statistics: list[Packed]
    rows: list[int]

    @property
    def td_error(self) -> Tensor | None:
        """The errors of all towers' rows, on the first device."""
        errors = [tower.td_error for tower in self.statistics if tower.td_error is not None]
        if len(errors) < len(self.statistics):
            return None
        on_first = [part.to(self.norm.device, torch.float32) for part in errors]
        return on_first[0] if len(errors) == 1 else torch.cat(on_first)

    def without_td_error(self) -> "Step":
        return self._replace(statistics=[one._replace(td_error=None) for one in self.statistics])


def stack_means(device: torch.device, values: list[Any]) -> Tensor:
    def mean(value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full((), float(np.mean(value)), device=device)
        value = value.to(device, torch.float32)
        return value.mean() if value.dim() else value

    return torch.stack([mean(value) for value in values]).detach()


def on_host(steps: Sequence[Step], groups: Groups) -> Updates:
    """Fetches the steps' statistics, with one copy for each run of steps of the same shape."""

    def shape(step: Step) -> Any:
        return step.rows, [(tower.layout, tower.td_error is None) for tower in step.statistics]

    def fetched(tensors: Sequence[Any]) -> Any:
        if len(tensors) == 1 and tensors[0] is not None:
            return tensors[0].numpy(force=True)[None]
        return None if tensors[0] is None else torch.stack(list(tensors)).numpy(force=True)

    updates = Updates(groups.norm_names)
    for (rows, _), alike in itertools.groupby(steps, shape):
        norms, statistics, _ = zip(*alike, strict=True)
        towers = [zip(*tower, strict=True) for tower in zip(*statistics, strict=True)]
        packed = [Packed(layouts[0], fetched(v), fetched(td)) for layouts, v, td in towers]
        updates.add(packed, rows, fetched(norms))
    return updates
