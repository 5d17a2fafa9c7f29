"""A sum tree, which draws indices in proportion to their masses in logarithmic time."""

import numpy as np

# A level costs a few NumPy calls whatever its width, so the tree is wide and shallow.
_BRANCHES = 32


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        while not self._levels or size > 1:
            size = -(-size // _BRANCHES)
            self._levels.append(np.zeros((size, _BRANCHES)))
        self.masses = self._levels[0].reshape(-1)

    def set(self, indices: np.ndarray, masses: np.ndarray) -> None:
        """Sets these masses. Sums are recomputed from their parts, so rounding never builds up."""
        self.masses[indices] = masses
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            indices = indices // _BRANCHES
            if len(indices) > len(below):
                indices = np.arange(len(below))
            level.reshape(-1)[indices] = np.add.reduce(below.take(indices, 0), 1)

    def find(self, shares: np.ndarray) -> np.ndarray:
        """Returns the index at each share in [0, 1) of the total mass, and never one of mass 0."""
        nodes, each = np.zeros(len(shares), np.int64), np.arange(len(shares))
        left = shares * self._levels[-1].sum()
        for level in reversed(self._levels):
            children = level.take(nodes, 0)
            ends = children.cumsum(1)
            left = np.clip(left, 0, np.nextafter(ends[:, -1], 0))
            chosen = (ends > left[:, None]).argmax(1)
            left -= ends[each, chosen] - children[each, chosen]
            nodes = nodes * _BRANCHES + chosen
        return nodes
