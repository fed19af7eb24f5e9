"""Figures for each column of a long table."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_FOLDED_WIDTH = 2048


def by_column(function: np.ufunc, table: NDArray[Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """`function.reduce` down each column.

    NumPy pays for every row, which makes a narrow table slow. So many rows are first laid side by side as one.
    """
    fold = _FOLDED_WIDTH // (width := table.shape[1])
    if 1 < fold <= len(table) and table.flags.c_contiguous:
        whole = len(table) - len(table) % fold
        folded = function.reduce(table[:whole].reshape(-1, fold * width), dtype=dtype)
        table = np.vstack([folded.reshape(fold, width), table[whole:]])
    reduced: NDArray[Any] = function.reduce(table, dtype=dtype)
    return reduced


def extremes(table: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each column's least and greatest value. They are NaN only if the whole column is."""
    return by_column(np.fmin, table), by_column(np.fmax, table)
