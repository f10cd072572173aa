"""A network's inputs, made only when they are needed: as float32, images take four times their size."""

from collections.abc import Callable
from typing import Any

import numpy as np

# Larger observations are deferred, and a critic reads the policy's features in their place.
LARGE_OBSERVATION = 1024


class Deferred:
    """Stands for the array `make(rows)`. Indexing picks some rows, and `np.asarray` makes them."""

    def __init__(self, make: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> None:
        self._make, self._rows = make, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Deferred":
        return Deferred(self._make, self._rows[chosen])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._make(self._rows)
