"""A batch on each tower's device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from rollflow.core.errors import suggest
from rollflow.core.nests import Nest, leaves


class DeviceBuffer(ABC):
    """The columns that a loss reads, each copied to each device once per batch.

    A column is first copied when a loss reads it, and from then on when a batch is loaded.
    Every device has every row, unless there are n `shares`: then tower i has every nth from i on.
    Columns have spare rows, so that a compiled step keeps working as the number of rows varies.
    """

    def __init__(self, devices: Sequence[Any], shares: int) -> None:
        self.names: frozenset[str] = frozenset()
        self.columns: list[dict[str, Nest]] = [{} for _ in devices]
        self.signature: Hashable = None
        """Equal for two batches if one compiled step serves both."""
        self._devices, self._shares = devices, shares
        self._added: set[str] = set()

    def load(self, names: frozenset[str], read: Callable[[str], Nest]) -> None:
        """Starts a new batch with these columns. `read` returns a column's arrays."""
        if names != self.names:
            self.signature = None
            for name in self.columns[0].keys() - names - self._added:
                for columns in self.columns:
                    del columns[name]
        self.names, self._read = names, read
        self._refresh(names)

    def add(self, names: Sequence[str]) -> None:
        """Adds columns to the loaded batch, or reads them again."""
        self._added |= set(names)
        self.names |= set(names)
        self.signature = None
        self._refresh(names)

    def column(self, name: str, tower: int) -> Nest:
        """Returns a column on a tower's device. Raises `KeyError` if the batch lacks it."""
        if name not in self.columns[tower]:
            if name not in self.names:
                hint = suggest(name, sorted(self.names))
                raise KeyError(f"The loss reads {name!r}, but the batch has no such column. {hint}")
            self._copy_in(name)
            self._sign()
            self.before_reading()
        return self.columns[tower][name]

    def before_reading(self) -> None:  # noqa: B027
        """Makes each device wait for the copies that are still under way."""

    def _refresh(self, names: Collection[str]) -> None:
        for name in self.columns[0]:
            if name in names:
                self._copy_in(name)
        if self.signature is None:
            self._sign()

    def _share_of(self, array: Any, tower: int) -> Any:
        return array[tower % self._shares :: self._shares]

    def _sign(self) -> None:
        self.tensors = [leaves(list(columns.values())) for columns in self.columns]
        """Each tower's tensors, in the order of its columns."""
        shapes = tuple((*tensor.shape, tensor.dtype) for tensor in self.tensors[0])
        self.signature = self.names, tuple(self.columns[0]), shapes

    @abstractmethod
    def _copy_in(self, name: str) -> None:
        """Copies a column to every device. Resets `signature` if that makes new tensors."""
