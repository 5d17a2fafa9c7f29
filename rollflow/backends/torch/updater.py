"""The PyTorch updater: `gradients`, `reduce` and `apply`, eager or compiled from the same code."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rollflow.backends.backend import FEWEST_WEIGHTS_FOR_THREADS
from rollflow.backends.torch import compat, devices
from rollflow.backends.torch.buffers import TorchBuffer
from rollflow.backends.torch.change_detection import ModelSnapshot
from rollflow.backends.torch.compiled import suits_c
from rollflow.backends.torch.compiler import CompiledStep, GraphStep, Job, NativeStep
from rollflow.backends.torch.models import DefaultModel
from rollflow.backends.torch.optimizers import UsersOptimizer
from rollflow.backends.torch.state import eval_mode, rnns_differentiable, watch_values
from rollflow.backends.torch.step_statistics import Step, on_host, stack_means
from rollflow.backends.torch.towers import FlatWeights, Tower, join
from rollflow.batches.columns import concat_columns
from rollflow.core.arrays import Array, to_device
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Arrays
from rollflow.learning.compile_schedule import EAGER_STEPS, MOST_COMPILATIONS
from rollflow.learning.device_buffer import DeviceBuffer
from rollflow.learning.minibatches import Minibatch
from rollflow.learning.placement import Placement, shard_sizes
from rollflow.learning.statistics import Packed, Updates, pack
from rollflow.learning.updater import NonFiniteGradient, Updater

_LEAST_WORK_FOR_THREADS = 2**24  # Rows times weights.


class TorchUpdater(Updater):
    """Updates the model in place. The host waits for the devices only at the end of a call."""

    buffer_class = TorchBuffer
    users_optimizer_class = UsersOptimizer
    devices_for = staticmethod(devices.for_towers)
    _has_enqueued = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._threads = self._config["num_threads"]
        self._available_threads = torch.get_num_threads()
        if self._threads == "auto":
            self._threads = 1 if len(self._weights.flat) < FEWEST_WEIGHTS_FOR_THREADS else None

    def place(self, placement: Placement) -> None:
        device = devices.for_towers(placement)[0]
        if devices.is_accelerator(device) and not torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(torch.initial_seed())
        self._model.to(device)
        self._hyper.move(functools.partial(scalar_on, device))
        super().place(placement)

    def _adopt_weights(self) -> None:
        self._train_on(FlatWeights(self._model, self._trains))
        places = enumerate(self._devices)
        self._towers = [Tower(self._weights, self._hyper, *place) for place in places]
        self._halted = torch.zeros((), dtype=torch.bool, device=self.device)
        self._on_gpus = devices.is_accelerator(self.device)
        if self._config["precision"] == "bfloat16":
            has_it = self._on_gpus and torch.cuda.is_bf16_supported(including_emulation=False)
            self.uses_bfloat16 = has_it or self.placement.fake
        self._is_in_c = suits_c(self._model) and len(self._devices) == 1 and not self.uses_bfloat16
        self._with_inductor = not self._on_gpus
        kind = "native" if self._is_in_c else "cuda_graph" if self._on_gpus else "torch"
        self._schedule.patience = EAGER_STEPS[kind]
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        self._snapshot = ModelSnapshot(self._model, self._trains)
        self._model_buffers = dict(self._model.named_buffers())
        trained = self._weights.parameters
        frozen = {n: p.detach() for n, p in self._model.named_parameters() if n not in trained}
        untrained, earlier = self._model_buffers | frozen, self._towers[0].untrained
        if _layouts(untrained) != _layouts(earlier):
            self._compiled.traces.clear()
        self._towers[0].untrained = untrained

    def gradients(
        self, updated: Sequence[Tensor], weights: Sequence[Tensor], minibatch: Minibatch
    ) -> tuple[Tensor, Packed]:
        """Returns the flat gradient of the loss on one tower, and the statistics."""
        return self._backward(weights, *self._forward(minibatch))

    def _forward(self, minibatch: Minibatch) -> tuple[Tensor, Packed]:
        with torch.enable_grad(), contextlib.ExitStack() as modes:
            if self._on_gpus:
                modes.enter_context(rnns_differentiable(self._model))
            if self.uses_bfloat16:  # Its cache would keep weights from before the last step.
                kind = self.device.type
                modes.enter_context(torch.autocast(kind, torch.bfloat16, cache_enabled=False))
            loss, statistics = self._loss(minibatch)
        stack = functools.partial(stack_means, loss.device)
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
        if all(part is None for part in parts):
            raise ConfigError("The loss does not depend on any of the weights that it trains.")
        pairs = zip(weights, parts, strict=False)
        return join([torch.zeros_like(w) if g is None else g for w, g in pairs]), statistics

    @staticmethod
    def reduce(gradients: Sequence[Tensor], rows: Sequence[int]) -> Tensor:
        """Returns the gradient of the mean loss over all towers' rows, on the first device."""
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
        if self._is_built_in:
            stepped = self._optimizer.step(flat, moments, gradient, self._groups.rates(self._hyper))
            stepped[0] = self._groups.bounded(stepped[0])
            for old, new in zip((flat, *moments), stepped, strict=True):
                old.copy_(torch.where(go, new, old))
        else:  # Reading `go` would make the host wait, so it steps anyway and is undone later.
            self._optimizer.step(torch.where(go, gradient, 0))
        halted.copy_(~go)
        return norms

    def train(self, minibatches: Sequence[Array], buffer_index: int) -> Updates:
        buffer, full_size = self._buffers[buffer_index], len(minibatches[0])
        self._check_enqueued()
        self._follow_model()
        with self._all_or_nothing(len(minibatches)):
            is_ready = self._is_fused() and self._schedule.is_compiled(full_size)
            updates = self._train_in_c(buffer, minibatches) if is_ready else None
            updates = updates or on_host(self._take_steps(buffer, minibatches), self._groups)
            if self._halted:
                raise NonFiniteGradient(updates.non_finite())
        return updates

    @property
    def can_defer(self) -> bool:
        return bool(self.placement.gpus) and self._is_built_in and self.peers is None

    def enqueue(self, minibatches: Sequence[Array], buffer_index: int) -> list[Step]:
        buffer = cast(TorchBuffer, self._buffers[buffer_index])
        buffer.copies_in_order = self._has_enqueued = True
        self._follow_model()
        with self._all_or_nothing(len(minibatches)) as before:
            steps = self._take_steps(buffer, minibatches)
            for tensor, saved in before:
                tensor.copy_(torch.where(self._halted, saved, tensor))
        return steps

    def finish(self, steps: Sequence[Step]) -> Updates:
        updates = on_host([step.without_td_error() for step in steps], self._groups)
        self._check_enqueued(updates.non_finite() or None)
        return updates

    def _check_enqueued(self, statistics: Sequence[str] | None = None) -> None:
        """Raises if one of the steps that have been enqueued since the last check has failed."""
        is_unchecked, self._has_enqueued = self._has_enqueued, False
        if is_unchecked and self._halted:
            self._halted.fill_(False)
            raise NonFiniteGradient(statistics)

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self._halted.fill_(False)

    def _is_fused(self) -> bool:
        """Whether a step can be one function, from the minibatch to the new weights."""
        return len(self._towers) == 1 and self._is_built_in and self.peers is None

    def _fused_job(self, buffer: DeviceBuffer, rows: Any) -> Job:
        if (threads := self._config["num_threads"]) == "auto":
            is_large = len(rows) * self._weights.flat.numel() >= _LEAST_WORK_FOR_THREADS
            threads = self._available_threads if is_large else 1
        return Job(self._fused_step, self._towers[0], self._updated, buffer, rows, threads)

    def _train_in_c(
        self, buffer: DeviceBuffer, minibatches: Sequence[np.ndarray]
    ) -> Updates | None:
        """Takes all the steps without PyTorch, or returns None if there is no program for that."""
        job = self._fused_job(buffer, minibatches[0])
        step, size = self._compiled.traces.get(job.key()), len(minibatches[0])
        if type(step) is not NativeStep or step.calls_torch or {*map(len, minibatches)} != {size}:
            return None
        norms, statistics = step.run_each(job, minibatches)
        updates = Updates(self._groups.norm_names)
        updates.add([statistics], [size], norms)
        return updates

    def _take_steps(self, buffer: DeviceBuffer, minibatches: Sequence[Array]) -> list[Step]:
        full_size = len(minibatches[0])
        with self._training() as threads:
            buffer.before_reading()
            steps = [
                self._step(buffer, shards, self._schedule.is_due(len(rows), full_size), threads)
                for rows, shards in zip(minibatches, self._shards(minibatches), strict=True)
            ]
        if self.peers is not None:
            self.peers.wait_for_means()
        return steps

    def follow_peers(self, steps: int) -> None:
        """Takes the steps that the peers take, with no rows of its own."""
        self._follow_model()
        with self._training(), self._all_or_nothing(steps):
            for _ in range(steps):
                self.apply(self._updated, self.peers.mean(torch.zeros_like(self._weights.flat), 0))
            self.peers.wait_for_means()
            if self._halted:
                raise NonFiniteGradient

    def _shards(self, minibatches: Sequence[Array]) -> list[list[Tensor]]:
        """Returns each tower's rows of each minibatch. They cross to a device in one copy."""
        if len(self._towers) == 1 and not self._on_gpus:
            return [[torch.from_numpy(rows)] for rows in minibatches]
        sizes = [shard_sizes(len(rows), len(self._towers)) for rows in minibatches]
        rows, every_size = concat_columns(minibatches), [*itertools.chain(*sizes)]
        parts = [to_device(rows, device).split(every_size) for device in self._devices]
        place = itertools.count()
        return [[parts[tower][next(place)] for tower in range(len(step))] for step in sizes]

    def _step(
        self, buffer: DeviceBuffer, shards: list[Tensor], compiled: bool, threads: Any
    ) -> Step:
        """Takes one step: fused if it can be, else gradients, their mean, and `apply`."""
        rows = [shard.shape[0] for shard in shards]
        if self._is_fused():
            job = self._fused_job(buffer, shards[0])
            if compiled and (step := self._compiled_step(job)):
                norm, only = step.run(job)
            else:
                given = job.updated, list(job.tower.weights.values()), job.minibatch()
                norm, only = job.tower.run(functools.partial(self._fused_step, *given))
                self._compile_ahead(job)
            return Step(norm, [only], rows)
        gradient, statistics = self._reduced_gradient(buffer, shards, compiled, threads)
        if self.peers is not None:
            gradient = self.peers.mean(gradient, sum(rows))
        norm = self.apply(self._updated, gradient)
        for replica in self._towers[1:]:
            replica.flat.copy_(self._weights.flat, non_blocking=True)
        return Step(norm, statistics, rows)

    def _fused_step(
        self, updated: Sequence[Tensor], weights: Sequence[Tensor], minibatch: Minibatch
    ) -> tuple[Tensor, Packed]:
        gradient, statistics = self.gradients(updated, weights, minibatch)
        return self.apply(updated, gradient), statistics

    def _compile_ahead(self, job: Job) -> None:
        """Starts the C compiler some steps before its result is due, so that training goes on."""
        is_possible = self._is_in_c and self._compiled.untraceable is None
        if is_possible and self._schedule.is_time_to_start(len(job.rows)):
            with contextlib.suppress(Exception):  # It is reported when the step is due.
                NativeStep(job, waits=False)

    def _compiled_step(self, job: Job) -> CompiledStep | None:
        """Returns the job's compiled step, compiling it if need be, or None to run eagerly."""
        found = self._compiled.traces.get(job.key())
        if found or not compat.has_hook_tables():  # A trace would miss hooks that are added later.
            return found
        run_loss = functools.partial(job.tower.run, lambda: self._forward(job.minibatch()))
        watch = functools.partial(watch_values, self._model, job.tower.device, run_loss)
        limit = MOST_COMPILATIONS * len(self._towers)
        return self._compiled.add(job.key, watch, functools.partial(self._compile, job), limit)

    def _compile(self, job: Job) -> CompiledStep:
        return NativeStep(job) if self._is_in_c else GraphStep(job, self._with_inductor)

    def _reduced_gradient(
        self, buffer: DeviceBuffer, shards: list[Tensor], compiled: bool, threads: Any
    ) -> tuple[Tensor, list[Packed]]:
        """Returns the gradient over all towers, and each tower's statistics.

        The towers overlap, but users' Python runs on one at a time, and on this thread. So a loss
        can leave a value on the policy for `stats`, and a seed still gives one result.
        """
        jobs = [
            Job(self.gradients, tower, [tower.flat], buffer, rows)
            for tower, rows in zip(self._towers, shards, strict=False)
        ]
        steps = [self._compiled_step(job) if compiled else None for job in jobs]
        results: list[Callable[[], tuple[Tensor, Packed]]] = []
        for job, step in zip(jobs, steps, strict=True):
            rest = functools.partial(step.run, job) if step else self._forward_now(job)
            # Towers on the CPU share one generator, so they have to draw in order.
            in_order = step and step.draws_random_numbers and self.device.type == "cpu"
            results.append(rest if in_order or threads is None else threads.submit(rest).result)
        gradients, statistics = zip(*(result() for result in results), strict=True)
        return self.reduce(gradients, [shard.shape[0] for shard in shards]), list(statistics)

    def _forward_now(self, job: Job) -> Callable[[], tuple[Tensor, Packed]]:
        """Runs the forward pass, and returns the backward pass, for any thread to run."""
        loss, statistics = job.tower.run(lambda: self._forward(job.minibatch()))
        foreign = list(self._weights.parameters.values()) if job.tower.index else []
        weights = list(job.tower.weights.values())
        return functools.partial(self._backward, weights, loss, statistics, foreign)

    def host_gradients(self, rows: np.ndarray, buffer_index: int) -> tuple[Arrays, Updates]:
        self._follow_model()
        with self._training() as threads:
            buffer, [shards] = self._buffers[buffer_index], self._shards([rows])
            buffer.before_reading()
            compiled = self._schedule.is_due(len(rows), len(rows))
            gradient, statistics = self._reduced_gradient(buffer, shards, compiled, threads)
        step = Step(self._groups.norms(gradient), statistics, [len(s) for s in shards])
        by_name = self._weights.layout.split(self._weights.download(gradient))
        return by_name, on_host([step], self._groups)

    def apply_host_gradients(self, gradients: Mapping[str, np.ndarray]) -> None:
        self._check_enqueued()
        self._follow_model()
        with self._training(), self._all_or_nothing(1):
            flat = self._weights.layout.join(gradients, "gradients")
            self.apply(self._updated, to_device(flat, self.device))
            if self._halted:
                raise NonFiniteGradient

    @contextlib.contextmanager
    def _training(self) -> Iterator[ThreadPoolExecutor | None]:
        """Prepares a call's steps. Yields a pool with a thread per tower, if there are several."""
        num_threads = torch.get_num_threads()
        torch.set_num_threads(self._threads or num_threads)
        pool = ThreadPoolExecutor(len(self._towers), "tower") if len(self._towers) > 1 else None
        try:
            with torch.no_grad(), pool or contextlib.nullcontext():
                yield pool
        finally:
            if self._model.training:  # A loss may have asked for it.
                self._model.eval()
            torch.set_num_threads(num_threads)

    def _follow_model(self) -> None:
        """Begins each call. It catches up with whatever a user has changed on the model."""
        if self._snapshot.has_changed():
            self._weights.take_back()
            if ModelSnapshot(self._model, self._trains).trained == self._snapshot.trained:
                self._take_snapshot()
            else:
                self._adopt_weights()
        if self._on_gpus and self._with_inductor != self.fuses_gpu_kernels:
            self._with_inductor = self.fuses_gpu_kernels
            self._compiled.traces.clear()
        self._compiled.drop_if_stale()
        if any(map(CompiledStep.is_stale, self._compiled.traces.values())):
            self._compiled.give_up("a tensor's `data` is assigned to; change it with `copy_`")
        for replica in self._towers[1:]:
            replica.copy_from(self._towers[0])
        if type(self._model) is not DefaultModel:
            eval_mode(self._model)
        self._updated = [self._weights.flat, self._halted, *self._optimizer.tensors]

    @contextlib.contextmanager
    def _all_or_nothing(self, steps: int) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Restores the weights, the model's buffers and the optimizer if the block raises.

        Yields each tensor that it would restore, with its copy.
        """
        tensors = [buffer.detach() for buffer in self._model_buffers.values()]
        # One built-in step needs no copy, since it writes nothing unless its gradient is finite.
        if steps > 1 or not self._is_built_in:
            tensors += [self._weights.flat, *self._optimizer.tensors]
        before = [(tensor, tensor.clone()) for tensor in tensors]
        try:
            with self._optimizer.transaction():
                yield before
        except BaseException:
            self._halted.fill_(False)
            for tensor, saved in before:
                tensor.copy_(saved)
            raise


def _layouts(tensors: Mapping[str, Tensor]) -> list[Any]:
    return [(name, t.shape, t.stride(), t.dtype) for name, t in tensors.items()]


def scalar_on(device: torch.device, value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=device)
