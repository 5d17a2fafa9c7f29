"""All that operators ask of workers. A test can pass anything of this shape."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from rollflow.batches import Batch, SampleBatch


class LocalWorker(Protocol):
    @property
    def policy_map(self) -> Mapping[str, Any]: ...

    def is_policy_to_train(self, policy_id: str) -> bool: ...

    def before_learning(self, policy_id: str, batch: SampleBatch) -> tuple[SampleBatch, Any]: ...

    def compute_gradients(self, samples: Batch) -> tuple[Any, dict[str, Any]]: ...

    def apply_gradients(self, gradients: Any) -> None: ...

    def set_weights(self, weights: Mapping[str, Any]) -> None: ...

    def on_settle(self, function: Callable[[], None]) -> None: ...

    def set_global_vars(self, global_vars: Mapping[str, Any]) -> None: ...


class Learning(Protocol):
    weights_updated: bool


class Workers(Protocol):
    def local_worker(self) -> LocalWorker: ...

    def remote_workers(self) -> Sequence[Any]: ...

    def healthy_workers(self) -> Sequence[Any]: ...

    def await_healthy(self) -> None: ...

    def share_learner_state(self, to: Sequence[Any], source: Any = None) -> None: ...

    def sampling_workers(self) -> Sequence[Any]:
        """Objects or actors with a `sample()` method."""

    def sync_weights(
        self,
        policies: Collection[str] | None = None,
        global_vars: Mapping[str, Any] | None = None,
        to: Sequence[Any] | None = None,
    ) -> None: ...

    def request_snapshot(self) -> Future[Any]: ...

    def send_weights(
        self, snapshot: Any, to: Sequence[Any], global_vars: Mapping[str, Any] | None
    ) -> None: ...

    def sync_normalizers(self, worker: Any) -> None: ...

    def take_episodes(self, remote_workers: Sequence[Any] | None = None) -> Any: ...
