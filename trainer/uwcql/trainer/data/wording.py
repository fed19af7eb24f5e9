"""Keeping messages about a wide table short."""

from collections.abc import Sequence

import numpy as np

MOST_LISTED = 8


def first_few(items: Sequence[str], separator: str) -> str:
    """The items in a row, with a count in place of all but the first few."""
    rest = [f"and {len(items) - MOST_LISTED} more"] if len(items) > MOST_LISTED else []
    return separator.join([*items[:MOST_LISTED], *rest])


def counted(count: int | np.integer, noun: str) -> str:
    return f"{count:,} {noun}{'s' * int(count != 1)}"
