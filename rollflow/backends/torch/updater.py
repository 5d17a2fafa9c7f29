"""The PyTorch learner: `gradients`, `reduce` and `apply`, eager or compiled from the same code."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.backends.backend import FEWEST_WEIGHTS_FOR_THREADS
from rollflow.backends.torch import devices
from rollflow.backends.torch.buffers import DeviceBuffer
from rollflow.backends.torch.change_detection import Structure
from rollflow.backends.torch.compiler import Compiler, Job
from rollflow.backends.torch.models import DefaultModel
from rollflow.backends.torch.optimizers import BuiltInOptimizer, UsersOptimizer
from rollflow.backends.torch.peers import Peers
from rollflow.backends.torch.state import eval_mode
from rollflow.backends.torch.towers import (
    FlatWeights,
    Replica,
    Tower,
    join,
    to_host,
    untrained_tensors,
)
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Arrays, Nest
from rollflow.core.settings import Config
from rollflow.learning.compile_schedule import CompileSchedule
from rollflow.learning.hyper import Hyper
from rollflow.learning.minibatches import Minibatch
from rollflow.learning.placement import Placement, shard_sizes
from rollflow.learning.statistics import Packed, Updates, pack
from rollflow.learning.update_rules import update_rule
from rollflow.learning.updater import NonFiniteGradient, Objective, restore_optimizer
from rollflow.learning.weight_groups import Groups, WeightGroup


class _Step(NamedTuple):
    """What one update leaves on the devices."""

    norm: Tensor
    statistics: list[Packed]
    rows: list[int]


class TorchUpdater:
    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        untraceable: str | None,
        hyper: Hyper,
        config: Config,
        optimizer: Any,
        groups: Sequence[WeightGroup] = (),
    ) -> None:
        self._model = model
        self._objective = objective
        self._hyper = hyper
        self._grouping = groups, config["grad_clip"]
        self._devices = devices.for_towers(Placement.for_policy(config))
        self._weights = FlatWeights(model)
        self._optimizer: BuiltInOptimizer | UsersOptimizer = (
            BuiltInOptimizer(self._weights, update_rule(config))
            if optimizer is None
            else UsersOptimizer(self._weights, hyper, optimizer, config["lr"])
        )
        self._threads = config["num_threads"]
        if self._threads == "auto":
            self._threads = 1 if len(self._weights.flat) < FEWEST_WEIGHTS_FOR_THREADS else None
        self._buffers: dict[int, DeviceBuffer] = {}
        self._schedule = CompileSchedule(config)
        self._compiler = Compiler(model, objective, hyper, untraceable)
        self._build_towers()
        self.peers: Peers | None = None
        """Learners in other processes that every gradient is averaged with."""

    @property
    def compilations(self) -> int:
        return self._compiler.compilations

    @property
    def device(self) -> torch.device:
        return self._devices[0]

    def place(self, placement: Placement) -> None:
        self._devices = devices.for_towers(placement)
        self._model.to(self.device)
        self._hyper.move(functools.partial(scalar_on, self.device))
        self._buffers.clear()
        self._adopt_weights()

    def _adopt_weights(self) -> None:
        self._weights = FlatWeights(self._model)
        self._optimizer = self._optimizer.over(self._weights)
        self._build_towers()

    def _build_towers(self) -> None:
        shared = self._model, self._weights, self._hyper
        replicas = (Replica(*shared, *place) for place in enumerate(self._devices) if place[0])
        self._towers = [Tower(*shared), *replicas]
        self._note_structure()
        self._groups = Groups(self._weights.layout, *self._grouping)
        self._halted = torch.zeros((), dtype=torch.bool, device=self.device)
        self._updated = [self._weights.flat, self._halted, *self._optimizer.tensors]
        self._compiler.start_over(self._weights)

    def _note_structure(self) -> None:
        self._structure = Structure(self._model)
        self._towers[0].untrained = untrained_tensors(self._model)
        self._undone = [self._weights.flat, *self._model.buffers()]

    def gradients(self, weights: Sequence[Tensor], minibatch: Minibatch) -> tuple[Tensor, Packed]:
        """The flat gradient of the loss on one tower."""
        return self._backward(weights, *self._forward(minibatch))

    def _forward(self, minibatch: Minibatch) -> tuple[Tensor, Packed]:
        with torch.enable_grad():
            loss, statistics = self._objective(minibatch)
        stack = functools.partial(_stack_means, loss.device)
        return loss, pack(statistics, minibatch.count, len(self._towers) == 1, stack)

    @staticmethod
    def _backward(
        weights: Sequence[Tensor], loss: Tensor, statistics: Packed, foreign: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Packed]:
        parts = torch.autograd.grad(loss, [*weights, *foreign], allow_unused=True)
        if any(part is not None for part in parts[len(weights) :]):
            raise ConfigError(
                "The loss reaches a weight through a reference kept outside the model, so only "
                "the first tower would train it. Reach it through the model."
            )
        pairs = zip(weights, parts, strict=False)
        return join([torch.zeros_like(w) if g is None else g for w, g in pairs]), statistics

    @staticmethod
    def reduce(gradients: Sequence[Tensor], rows: Sequence[int]) -> Tensor:
        """The gradient of the mean loss over all towers' rows, on the first one's device."""
        if len(gradients) == 1:
            return gradients[0]
        total = gradients[0] * (rows[0] / sum(rows))
        for gradient, count in zip(gradients[1:], rows[1:], strict=True):
            total.add_(gradient.to(total.device, non_blocking=True), alpha=count / sum(rows))
        return total

    def apply(self, updated: Sequence[Tensor], gradient: Tensor) -> Tensor:
        """Clips and steps, and returns the norms. After a non-finite one it changes nothing."""
        flat, halted, *moments = updated
        norms = self._groups.norms(gradient)
        go = norms.isfinite().all() & ~halted
        gradient = self._groups.clipped(flat, gradient, norms)
        self._optimizer.step(flat, moments, gradient, go, self._groups, self._hyper)
        halted.copy_(~go)
        return norms

    def load(self, names: frozenset[str], read: Callable[[str], Nest], buffer_index: int) -> None:
        if buffer_index not in self._buffers:
            self._buffers[buffer_index] = DeviceBuffer(self._devices)
        self._buffers[buffer_index].load(names, read)

    def add_columns(self, names: Sequence[str], buffer_index: int) -> None:
        self._buffers[buffer_index].add(names)

    def loaded(self, name: str, buffer_index: int) -> Nest:
        self._buffers[buffer_index].before_reading()
        return self._buffers[buffer_index].column(name, 0)

    def train(self, minibatches: Sequence[np.ndarray], buffer_index: int) -> Updates:
        buffer, full_size = self._buffers[buffer_index], len(minibatches[0])
        with self._training() as threads, self._all_or_nothing():
            buffer.before_reading()
            steps = [
                self._step(buffer, shards, self._is_due(rows, full_size), threads)
                for rows, shards in zip(minibatches, self._shards(minibatches), strict=True)
            ]
            updates = _on_host(steps, self._groups)
            if self._halted:
                raise NonFiniteGradient(updates.non_finite())
        return updates

    def follow_peers(self, steps: int) -> None:
        """Takes the steps that the peers take, with no rows of its own."""
        assert self.peers is not None
        with self._training(), self._all_or_nothing():
            for _ in range(steps):
                self.apply(self._updated, self.peers.mean(torch.zeros_like(self._weights.flat), 0))
            if self._halted:
                raise NonFiniteGradient

    def _is_due(self, rows: np.ndarray, full_size: int) -> bool:
        return self._schedule.is_due(len(rows), len(rows) < full_size)

    def _shards(self, minibatches: Sequence[np.ndarray]) -> list[list[Tensor]]:
        """Each minibatch's rows for each tower. They cross to each device in one copy."""
        if len(self._towers) == 1 and not devices.is_accelerator(self.device):
            return [[torch.from_numpy(rows)] for rows in minibatches]
        sizes = [shard_sizes(len(rows), len(self._towers)) for rows in minibatches]
        rows, every_size = torch.from_numpy(np.concatenate(minibatches)), [*itertools.chain(*sizes)]
        parts = [devices.upload(rows, device).split(every_size) for device in self._devices]
        place = itertools.count()
        return [[parts[tower][next(place)] for tower in range(len(step))] for step in sizes]

    def _step(
        self, buffer: DeviceBuffer, shards: list[Tensor], compiled: bool, threads: Any
    ) -> _Step:
        rows = [shard.shape[0] for shard in shards]
        if len(self._towers) == 1 and self._optimizer.traceable and self.peers is None:
            job = Job(self._fused_step, self._towers[0], self._updated, buffer, shards[0])
            if compiled and (step := self._compiler.step_for(job)):
                norm, only = step.run(job)
            else:
                norm, only = job.part(job.updated, [*job.tower.weights.values()], job.minibatch())
            return _Step(norm, [only], rows)
        gradient, statistics = self._reduced_gradient(buffer, shards, compiled, threads)
        if self.peers is not None:
            gradient = self.peers.mean(gradient, sum(rows))
        norm = self.apply(self._updated, gradient)
        for replica in self._towers[1:]:
            replica.flat.copy_(self._weights.flat, non_blocking=True)
        return _Step(norm, statistics, rows)

    def _fused_step(
        self, updated: Sequence[Tensor], weights: Sequence[Tensor], minibatch: Minibatch
    ) -> tuple[Tensor, Packed]:
        gradient, statistics = self.gradients(weights, minibatch)
        return self.apply(updated, self.reduce([gradient], [minibatch.count])), statistics

    def _gradients_alone(
        self, updated: Sequence[Tensor], weights: Sequence[Tensor], minibatch: Minibatch
    ) -> tuple[Tensor, Packed]:
        return self.gradients(weights, minibatch)

    def _reduced_gradient(
        self, buffer: DeviceBuffer, shards: list[Tensor], compiled: bool, threads: Any
    ) -> tuple[Tensor, list[Packed]]:
        """The towers overlap, but users' Python runs on one at a time, and on this thread.

        So a loss can leave a value on the policy for `stats`, and a seed still gives one result.
        """
        jobs = [
            Job(self._gradients_alone, tower, [tower.flat], buffer, rows)
            for tower, rows in zip(self._towers, shards, strict=False)
        ]
        steps = [self._compiler.step_for(job) if compiled else None for job in jobs]
        results: list[Callable[[], tuple[Tensor, Packed]]] = []
        for job, step in zip(jobs, steps, strict=True):
            rest = functools.partial(step.run, job) if step else self._forward_now(job)
            in_order = step and step.function.draws and not devices.is_accelerator(self.device)
            results.append(rest if in_order or threads is None else threads.submit(rest).result)
        gradients, statistics = zip(*(result() for result in results), strict=True)
        return self.reduce(gradients, [shard.shape[0] for shard in shards]), list(statistics)

    def _forward_now(self, job: Job) -> Callable[[], tuple[Tensor, Packed]]:
        """Gives the backward pass, to be run on any thread."""
        loss, statistics = job.tower.run(lambda: self._forward(job.minibatch()))
        foreign = list(self._weights.parameters.values()) if job.tower.index else []
        weights = list(job.tower.weights.values())
        return functools.partial(self._backward, weights, loss, statistics, foreign)

    def host_gradients(self, rows: np.ndarray, buffer_index: int) -> tuple[Arrays, Updates]:
        with self._training() as threads:
            buffer, [shards] = self._buffers[buffer_index], self._shards([rows])
            buffer.before_reading()
            compiled = self._is_due(rows, len(rows))
            gradient, statistics = self._reduced_gradient(buffer, shards, compiled, threads)
        step = _Step(self._groups.norms(gradient), statistics, [len(s) for s in shards])
        return self._weights.layout.split(to_host(gradient)), _on_host([step], self._groups)

    def apply_host_gradients(self, gradients: Mapping[str, np.ndarray]) -> None:
        with self._training(), self._all_or_nothing():
            flat = torch.from_numpy(self._weights.layout.join(gradients, "gradients"))
            self.apply(self._updated, devices.upload(flat, self.device))
            if self._halted:
                raise NonFiniteGradient

    def get_state(self) -> dict[str, Any]:
        return {
            "optimizer": {"kind": self._optimizer.kind, **self._optimizer.get_state()},
            "compile": self._schedule.get_state(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        restore_optimizer(self._optimizer, state["optimizer"])
        self._schedule.set_state(state["compile"])

    @contextlib.contextmanager
    def _training(self) -> Iterator[ThreadPoolExecutor | None]:
        """Gives a thread for each tower, if there are several."""
        num_threads = torch.get_num_threads()
        torch.set_num_threads(self._threads or num_threads)
        pool = ThreadPoolExecutor(len(self._towers), "tower") if len(self._towers) > 1 else None
        try:
            with torch.no_grad(), pool or contextlib.nullcontext():
                if self._structure.has_changed():
                    if self._weights.still_backs(self._model):
                        self._note_structure()
                    else:
                        self._adopt_weights()
                self._compiler.follow_model()
                self._halted.fill_(False)
                for tower in self._towers:
                    tower.follow(self._towers[0])
                self._eval_mode()
                yield pool
        finally:
            if self._model.training:  # A loss may have asked for it.
                self._model.eval()
            torch.set_num_threads(num_threads)

    def _eval_mode(self) -> None:
        if type(self._model) is not DefaultModel:
            eval_mode(self._model)

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        tensors = self._undone
        before = [tensor.clone() for tensor in tensors]
        optimizer_before = self._optimizer.snapshot()
        try:
            yield
        except BaseException:
            for tensor, saved in zip(tensors, before, strict=True):
                tensor.copy_(saved)
            self._optimizer.restore(optimizer_before)
            raise


def scalar_on(device: torch.device, value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=device)


def _stack_means(device: torch.device, values: list[Any]) -> Tensor:
    def mean(value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full((), float(np.mean(value)), device=device)
        value = value.to(device, torch.float32)
        return value.mean() if value.dim() else value

    return torch.stack([mean(value) for value in values]).detach()


def _on_host(steps: Sequence[_Step], groups: Groups) -> Updates:
    def shape(step: _Step) -> Any:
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
