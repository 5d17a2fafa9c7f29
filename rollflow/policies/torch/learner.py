"""The PyTorch learner: `gradients`, `reduce` and `apply`, eager or compiled from the same code."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.core.errors import describe
from rollflow.core.nests import Nest, leaves, with_leaves
from rollflow.core.notices import logger, say_once
from rollflow.core.settings import Config
from rollflow.policies.backend import Arrays, NonFiniteGradient, Objective
from rollflow.policies.compile_schedule import CompileSchedule
from rollflow.policies.hyper import Hyper
from rollflow.policies.sgd import TD_ERROR
from rollflow.policies.torch import tracing
from rollflow.policies.torch.buffers import DeviceBuffer, Minibatch
from rollflow.policies.torch.optimizers import FlatAdam, FlatWeights, UsersOptimizer

GRADIENT_NORM = "grad_gnorm"
# Below this, threads spend longer meeting than working.
_FEWEST_WEIGHTS_FOR_THREADS = 100_000
_MOST_COMPILATIONS = 12


class Statistics(NamedTuple):
    """One step's statistics, still on the device."""

    names: tuple[str, ...]
    values: Tensor
    td_error: Tensor | None


class _Compiled(NamedTuple):
    call: Callable[..., Sequence[Tensor]]
    names: tuple[str, ...]


class TorchLearner:
    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        untraceable: str | None,
        hyper: Hyper,
        config: Config,
        optimizer: Any,
    ) -> None:
        self._model = model
        self._objective = objective
        self._untraceable = untraceable
        self._hyper = hyper
        self._grad_clip = config["grad_clip"]
        self._weights = FlatWeights(model)
        self._optimizer: FlatAdam | UsersOptimizer = (
            FlatAdam(self._weights, hyper, config["adam_epsilon"])
            if optimizer is None
            else UsersOptimizer(self._weights, hyper, optimizer, config["lr"])
        )
        self._model_buffers = dict(model.named_buffers())
        self._halted = torch.zeros((), dtype=torch.bool)
        self._updated = [self._weights.flat, self._halted, *self._optimizer.tensors]
        self._threads = config["num_threads"]
        if self._threads == "auto":
            self._threads = 1 if len(self._weights.flat) < _FEWEST_WEIGHTS_FOR_THREADS else None
        self._buffers: defaultdict[int, DeviceBuffer] = defaultdict(DeviceBuffer)
        self._schedule = CompileSchedule(config["compile"])
        self._compiled: dict[Hashable, _Compiled] = {}
        self._traced_state: dict[str, Any] = {}
        self.compilations = 0

    def gradients(
        self, weights: Sequence[Tensor], minibatch: Minibatch
    ) -> tuple[Tensor, Statistics]:
        """The flat gradient of the loss on one tower."""
        with torch.enable_grad():
            loss, statistics = self._objective(minibatch)
            parts = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
        return self._weights.join(parts), _packed(statistics, minibatch.count)

    @staticmethod
    def reduce(gradients: Sequence[Tensor], rows: Sequence[int]) -> Tensor:
        """The gradient of the mean loss over all towers' rows."""
        if len(gradients) == 1:
            return gradients[0]
        shares = (gradient * (n / sum(rows)) for gradient, n in zip(gradients, rows, strict=True))
        return torch.stack(list(shares)).sum(0)

    def apply(self, updated: Sequence[Tensor], gradient: Tensor) -> Tensor:
        """Clips and steps, and returns the norm. After a non-finite one it changes nothing."""
        flat, halted, *moments = updated
        norm = torch.linalg.vector_norm(gradient)
        go = norm.isfinite() & ~halted
        if self._grad_clip is not None:
            gradient = gradient * (self._grad_clip / (norm + 1e-6)).clamp(max=1.0)
        self._optimizer.step(flat, moments, gradient, go)
        halted.copy_(~go)
        return norm

    def load(self, names: frozenset[str], read: Callable[[str], Nest], buffer_index: int) -> None:
        self._buffers[buffer_index].load(names, read)

    def train(self, minibatches: Sequence[np.ndarray], buffer_index: int) -> list[dict[str, Any]]:
        """One update per minibatch. If any fails, all are undone."""
        buffer, full_size = self._buffers[buffer_index], len(minibatches[0])
        with self._training(), self._all_or_nothing():
            steps = [self._step(buffer, rows, len(rows) < full_size) for rows in minibatches]
            updates = _on_host([statistics for _, statistics in steps])
            for update, norm in zip(
                updates, torch.stack([n for n, _ in steps]).tolist(), strict=True
            ):
                update[GRADIENT_NORM] = norm
            if self._halted:
                raise NonFiniteGradient(
                    next(u for u in updates if not math.isfinite(u[GRADIENT_NORM]))
                )
        return updates

    def _step(self, buffer: DeviceBuffer, rows: np.ndarray, odd: bool) -> tuple[Tensor, Statistics]:
        if self._optimizer.traceable:
            return self._run(self._fused_step, buffer, rows, odd)
        gradient, statistics = self._run(self._gradients_alone, buffer, rows, odd)
        return self.apply(self._updated, gradient), statistics

    def _fused_step(
        self, updated: Sequence[Tensor], weights: Sequence[Tensor], minibatch: Minibatch
    ) -> tuple[Tensor, Statistics]:
        gradient, statistics = self.gradients(weights, minibatch)
        return self.apply(updated, self.reduce([gradient], [minibatch.count])), statistics

    def _gradients_alone(
        self, updated: Sequence[Tensor], weights: Sequence[Tensor], minibatch: Minibatch
    ) -> tuple[Tensor, Statistics]:
        return self.gradients(weights, minibatch)

    def host_gradients(self, rows: np.ndarray, buffer_index: int) -> tuple[Arrays, dict[str, Any]]:
        with self._training():
            buffer = self._buffers[buffer_index]
            gradient, statistics = self._run(self._gradients_alone, buffer, rows, False)
        norm = {GRADIENT_NORM: float(torch.linalg.vector_norm(gradient))}
        return self._weights.to_host(gradient), _on_host([statistics])[0] | norm

    def apply_host_gradients(self, gradients: Mapping[str, np.ndarray]) -> None:
        with self._training():
            self.apply(self._updated, self._weights.from_host(gradients, "gradients"))
            if self._halted:
                raise NonFiniteGradient({})

    def get_state(self) -> dict[str, Any]:
        return {
            "optimizer": {"kind": self._optimizer.kind, **self._optimizer.get_state()},
            "compile": self._schedule.get_state(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        saved, own = state["optimizer"]["kind"], self._optimizer.kind
        if saved == own:
            self._optimizer.set_state(state["optimizer"])
        else:
            say_once(f"The saved optimizer is {saved}, so {own} starts fresh.")
        self._schedule.set_state(state["compile"])

    def _follow_model(self) -> None:
        """Users change a model between updates, and a compiled step would not notice."""
        self._model_buffers = dict(self._model.named_buffers())
        if not self._weights.still_backs(self._model):
            self._weights = FlatWeights(self._model)
            self._optimizer = self._optimizer.over(self._weights)
            self._updated = [self._weights.flat, self._halted, *self._optimizer.tensors]
            self._compiled.clear()
        if self._compiled:
            now = tracing.python_state(self._model)
            if changed := [name for name in now if now[name] != self._traced_state.get(name)]:
                self._untraceable = f"the model's {changed[0]} changes; keep it in a buffer"
                self._compiled.clear()

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads or threads)
        self._halted.fill_(False)
        self._follow_model()
        self._model.train()
        try:
            with torch.no_grad():
                yield
        finally:
            self._model.eval()
            torch.set_num_threads(threads)

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        tensors = [self._weights.flat, *self._model_buffers.values()]
        before, optimizer_before = (
            [tensor.clone() for tensor in tensors],
            self._optimizer.snapshot(),
        )
        try:
            yield
        except BaseException:
            for tensor, saved in zip(tensors, before, strict=True):
                tensor.copy_(saved)
            self._optimizer.restore(optimizer_before)
            raise

    def _run(
        self, part: Callable[..., Any], buffer: DeviceBuffer, rows: np.ndarray, odd: bool
    ) -> tuple[Tensor, Statistics]:
        indices = torch.from_numpy(rows)
        compiled = self._schedule.is_due(len(rows), odd) and self._compiled_for(
            part, buffer, indices
        )
        if not compiled:
            minibatch = Minibatch(buffer.names, buffer.column, indices)
            return part(self._updated, list(self._weights.parameters.values()), minibatch)
        result, values, *td_error = compiled.call(*self._inputs(buffer, indices))
        return result, Statistics(compiled.names, values, td_error[0] if td_error else None)

    def _inputs(self, buffer: DeviceBuffer, indices: Tensor) -> list[Tensor]:
        return [indices, *self._updated, *self._model_buffers.values(), *buffer.tensors]

    def _compiled_for(
        self, part: Callable[..., Any], buffer: DeviceBuffer, indices: Tensor
    ) -> _Compiled | None:
        def key() -> Hashable:
            return part, len(indices), buffer.signature

        if (found := self._compiled.get(key())) is not None:
            return found
        if self._untraceable is None:
            self._traced_state = tracing.python_state(self._model)
            self._load_what_the_loss_reads(buffer, indices)
            if key() in self._compiled:
                return self._compiled[key()]
            if not tracing.has_cpp_compiler():
                self._untraceable = "no C++ compiler was found (install g++, or set CXX)"
            elif self.compilations >= _MOST_COMPILATIONS:
                self._untraceable = "its weights or the shapes of its batches keep changing"
        if self._untraceable is None:
            logger.info("Compiling the learner for minibatches of %d rows.", len(indices))
            try:
                self._compiled[key()] = self._compile(part, buffer, indices)
                self.compilations += 1
                return self._compiled[key()]
            except Exception as error:
                reason = str(error).strip().partition("\n")[0][:300]
                self._untraceable = f"compiling failed ({type(error).__name__}: {reason})"
        say_once(f"The learner runs eagerly, which is slower: {self._untraceable}.")
        return None

    def _load_what_the_loss_reads(self, buffer: DeviceBuffer, indices: Tensor) -> None:
        self._model.eval()
        with torch.random.fork_rng([]):
            self._objective(Minibatch(buffer.names, buffer.column, indices))
        self._model.train()

    def _compile(
        self, part: Callable[..., Any], buffer: DeviceBuffer, indices: Tensor
    ) -> _Compiled:
        names: list[str] = []

        def traced(rows: Tensor, *tensors: Tensor) -> list[Tensor]:
            inputs = iter(tensors)
            updated = list(itertools.islice(inputs, len(self._updated)))
            weights = {
                name: view.detach().requires_grad_()
                for name, view in self._weights.split(updated[0]).items()
            }
            stand_ins = weights | {name: next(inputs) for name in self._model_buffers}
            columns = {
                name: with_leaves(column, [next(inputs) for _ in leaves(column)])
                for name, column in buffer.columns.items()
            }
            minibatch = Minibatch(buffer.names, columns.__getitem__, rows)
            result, statistics = tracing.call_with(
                self._model, stand_ins, lambda: part(updated, list(weights.values()), minibatch)
            )
            names[:] = statistics.names
            td_error = [] if statistics.td_error is None else [statistics.td_error]
            return [result, statistics.values, *td_error]

        self._hyper.tracing = True
        try:
            call = tracing.compile_function(traced, self._inputs(buffer, indices))
        finally:
            self._hyper.tracing = False
        return _Compiled(call, tuple(names))


def _packed(statistics: Mapping[str, Any], rows: int) -> Statistics:
    scalars = {
        name: _as_scalar(name, value) for name, value in statistics.items() if name != TD_ERROR
    }
    td_error = statistics.get(TD_ERROR)
    if td_error is not None and td_error.shape != (rows,):
        raise ValueError(f"td_error must have the shape [rows], not {list(td_error.shape)}.")
    values = torch.stack(list(scalars.values()))
    return Statistics(tuple(scalars), values, None if td_error is None else td_error.detach())


def _as_scalar(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor | int | float | np.number | np.ndarray):
        raise TypeError(f"The statistic {name!r} must be a number, not {describe(value)}.")
    tensor = torch.as_tensor(value).detach().float()
    return tensor.mean() if tensor.dim() else tensor


def _on_host(steps: Sequence[Statistics]) -> list[dict[str, Any]]:
    values = iter(torch.cat([step.values for step in steps]).tolist())
    updates: list[dict[str, Any]] = [{name: next(values) for name in step.names} for step in steps]
    for update, step in zip(updates, steps, strict=True):
        if step.td_error is not None:
            update[TD_ERROR] = step.td_error.numpy()
    return updates
