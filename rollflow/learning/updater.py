"""The base class of each backend's updater."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from rollflow.core.arrays import Array
from rollflow.core.nests import Arrays, Nest
from rollflow.core.notices import warn_once
from rollflow.core.settings import Config
from rollflow.learning.compile_schedule import CompileSchedule
from rollflow.learning.device_buffer import DeviceBuffer
from rollflow.learning.hyper import Hyper
from rollflow.learning.placement import Placement
from rollflow.learning.statistics import Updates
from rollflow.learning.trace_cache import TraceCache
from rollflow.learning.update_rules import built_in_optimizer
from rollflow.learning.weight_groups import Groups, WeightGroup
from rollflow.tensors.ops import Tensor

LossFunction = Callable[[Mapping[str, Any]], tuple[Tensor, dict[str, Any]]]
"""Takes a minibatch. Returns the loss and its statistics."""


class NonFiniteGradient(Exception):
    """An update met a NaN or infinite gradient and was undone.

    `statistics` names those that were not finite. It is None if the update was an earlier call's.
    """

    def __init__(self, statistics: Sequence[str] | None = ()) -> None:
        self.statistics = statistics


class PeerLost(RuntimeError):
    """Another process that this one averages its gradients with has failed."""


class Updater(ABC):
    """Holds batches on each tower's device, and takes gradient steps on rows of them.

    `untraceable` is the reason why `loss` must not be compiled, or None. `optimizer` is one
    of the framework's, or None for the built-in one that the config names. It steps the weights
    whose names `trains` accepts, at the `rate` of that name in `hyper`, and only reads the others.
    """

    buffer_class: ClassVar[type[DeviceBuffer]]
    users_optimizer_class: ClassVar[type]
    devices_for: Callable[[Placement], Sequence[Any]]
    uses_bfloat16 = False

    def __init__(
        self,
        model: Any,
        loss: LossFunction,
        untraceable: str | None,
        hyper: Hyper,
        config: Config,
        optimizer: Any,
        groups: Sequence[WeightGroup] = (),
        trains: Callable[[str], bool] = lambda name: True,
        rate: str = "lr",
    ) -> None:
        self.peers: Any = None
        """The updaters in other processes that every gradient is averaged with, if any."""
        self._model, self._loss, self._hyper, self._config = model, loss, hyper, config
        self._grouping = groups, config["grad_clip"], rate
        self._trains = trains
        self.placement = Placement.for_policy(config)
        self.is_sharded = config["shard_batches"]
        """Whether each tower holds only its share of a batch. Set it before the first load."""
        self._devices = self.devices_for(self.placement)
        self._buffers: dict[int, DeviceBuffer] = defaultdict(self._new_buffer)
        self._schedule = CompileSchedule(config)
        self._compiled: TraceCache[Any] = TraceCache("The learner runs", untraceable)
        self._is_built_in = optimizer is None
        self._optimizer: Any = (
            built_in_optimizer(config)
            if self._is_built_in
            else self.users_optimizer_class(optimizer, hyper, rate, config.get(rate) or 0)
        )
        self._adopt_weights()

    @property
    def compilations(self) -> int:
        """How many steps have been compiled."""
        return self._compiled.compilations

    @property
    def trained_names(self) -> list[str]:
        return list(self._weights.layout.shapes)

    @property
    def is_long_run(self) -> bool:
        """Whether it has taken enough steps to be compiling them. A checkpoint keeps this."""
        return self._schedule.has_begun

    @property
    def fuses_gpu_kernels(self) -> bool:
        """Whether the run is long enough for that. A checkpoint keeps this."""
        return self._schedule.has_earned_inductor

    @property
    def can_defer(self) -> bool:
        """Whether it has `enqueue` and `finish`, with which the host need not wait for updates."""
        return False

    @property
    def shares(self) -> int:
        """How many parts a batch is split into among the devices."""
        return self.placement.towers if self.is_sharded else 1

    @property
    def device(self) -> Any:
        """The first tower's device."""
        return self._devices[0]

    def place(self, placement: Placement) -> None:
        """Moves to other devices. Keeps the weights and the optimizer, and drops the batches."""
        self.placement, self._devices = placement, self.devices_for(placement)
        self._buffers.clear()
        self._adopt_weights()

    def load(self, names: frozenset[str], read: Callable[[str], Nest], buffer_index: int) -> None:
        """Puts a batch with these columns into a buffer. `read` returns a column's arrays."""
        if self._config["precision"] == "bfloat16" and not self.uses_bfloat16:
            warn_once("The learner uses float32: bfloat16 needs PyTorch, and GPUs that have it.")
        self._buffers[buffer_index].load(names, read)

    def add_columns(self, names: Sequence[str], buffer_index: int) -> None:
        """Adds columns to a buffer's batch, or reads them again."""
        self._buffers[buffer_index].add(names)

    def loaded(self, name: str, buffer_index: int) -> Nest:
        """Returns a column on the first device. It may have spare rows."""
        self._buffers[buffer_index].before_reading()
        return self._buffers[buffer_index].column(name, 0)

    @abstractmethod
    def train(self, minibatches: Sequence[np.ndarray], buffer_index: int) -> Updates:
        """Takes one step for each array of row indices. If any step fails, all are undone."""

    def enqueue(self, minibatches: Sequence[Array], buffer_index: int) -> list[Any]:
        """Like `train`, but returns the steps at once, each with its `td_error` on the device.

        After a non-finite gradient no update changes anything, until `finish` has reported it.
        """
        raise NotImplementedError

    def finish(self, steps: Sequence[Any]) -> Updates:
        """Waits for enqueued steps, and returns their statistics or raises `NonFiniteGradient`."""
        raise NotImplementedError

    @abstractmethod
    def host_gradients(self, rows: np.ndarray, buffer_index: int) -> tuple[Arrays, Updates]:
        """Returns the unclipped gradient of each trained weight on these rows, and statistics."""

    @abstractmethod
    def apply_host_gradients(self, gradients: Mapping[str, np.ndarray]) -> None:
        """Clips the gradients and takes one step, or raises `NonFiniteGradient`."""

    def get_state(self) -> dict[str, Any]:
        """Returns the state of the optimizer and of the compile schedule."""
        optimizer = {"kind": self._optimizer.kind, **self._optimizer.get_state()}
        gave_up = {"gave_up": reason} if (reason := self._compiled.get_state()) else {}
        return {"optimizer": optimizer, "compile": self._schedule.get_state() | gave_up}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned. Another kind of optimizer's state is left out."""
        saved, own = state["optimizer"]["kind"], self._optimizer.kind
        if saved == own:
            self._optimizer.set_state(state["optimizer"])
        else:
            warn_once(f"The saved optimizer is {saved}, so {own} starts fresh.")
        self._schedule.set_state(state["compile"])
        self._compiled.set_state(state["compile"].get("gave_up"))

    @abstractmethod
    def _adopt_weights(self) -> None:
        """Flattens the model's trained weights as they are now, and passes them to `_train_on`."""

    def _train_on(self, weights: Any) -> None:
        self._weights = weights
        self._groups = Groups(weights.layout, *self._grouping)
        self._optimizer.attach(weights)
        self._compiled.traces.clear()

    def _new_buffer(self) -> DeviceBuffer:
        return self.buffer_class(self._devices, self.shares)
