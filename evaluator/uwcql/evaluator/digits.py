"""Writing numbers for people. Returns come in any unit, so their digits follow from their size and their spread."""

import math
from collections.abc import Sequence

VALUE_DIGITS, SPREAD_DIGITS = 3, 2
# Equal returns still have a spread, of rounding errors. It stays below this share of their size.
_NOISE = 1e-12
# Smaller numbers get an exponent in place of a row of zeros.
_LEAST_PLAIN = 1e-6


def number_format(value: float, spread: float = 0.0) -> str:
    """The format for `value`, and for numbers about `spread` away from it. It has at least one decimal."""
    size = max(abs(value), spread)
    if not 0 < size < math.inf:
        return "z.1f"
    decimals = _decimals(size, VALUE_DIGITS)
    if spread > _NOISE * size:
        decimals = max(decimals, _decimals(spread, SPREAD_DIGITS))
    return f"z.{decimals - _decimals(size, 1)}e" if size < _LEAST_PLAIN else f"z.{max(decimals, 1)}f"


def number(value: float, spread: float = 0.0) -> str:
    return format(value, number_format(value, spread))


def margin(interval: Sequence[float] | None) -> float:
    """Half the interval's width, or 0 if there is no interval."""
    return (interval[1] - interval[0]) / 2 if interval else 0.0


def span(mean: float, interval: Sequence[float]) -> str:
    """The interval as `LOW to HIGH`, with as many digits as its mean is written with."""
    return " to ".join(format(end, number_format(mean, margin(interval))) for end in interval)


def with_interval(mean: float, interval: Sequence[float] | None) -> str:
    return f"{number(mean, margin(interval))}, 95% interval {span(mean, interval)}" if interval else number(mean)


def percent(share: float) -> str:
    """A share as a percentage, with enough decimals that only 0 reads 0% and only 1 reads 100%."""
    from_an_end = 100 * min(share, 1 - share)
    return f"{round(100 * share, _decimals(from_an_end, SPREAD_DIGITS) if from_an_end > 0 else 0):.15g}%"


def _decimals(size: float, significant: int) -> int:
    return significant - 1 - math.floor(math.log10(size))
