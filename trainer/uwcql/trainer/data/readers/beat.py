"""The beat of a clock: its period, and which strides from one row to the next are not one period long."""

import math
from dataclasses import dataclass

import numpy as np

from uwcql.protos.tensors import Doubles, Flags

# A stride is one period if it is within this share of one. The rest is for rounding.
JITTER = 0.501
# One that is further off may still be jitter, if it is below this many periods and the rows around it keep the beat.
MOST_PERIODS_LATE, NEIGHBOURS = 2.5, 8
# A coarse clock skips or repeats a tick at even intervals. This share of them must be even, and cover this much.
EVEN_SHARE, COVERED_SHARE = 0.85, 0.65
# Fewer intervals may be even by chance, so they count only if they are short, and as even as can be.
FEW_INTERVALS = 4
_SAMPLE = 100_000


@dataclass(frozen=True)
class Beat:
    """`gaps` flags the strides that are too long, and `crowded` those that are too short.

    A coarse clock ticks too seldom to show each row's own time.
    """

    period: float
    gaps: Flags
    crowded: Flags
    is_coarse: bool = False


def usual_stride(strides: Doubles) -> float:
    """The median of the positive strides, or 0 if there is none."""
    positive = strides[strides > 0]
    if len(positive) > _SAMPLE:
        positive = np.random.default_rng(0).choice(positive, _SAMPLE)
    return float(np.quantile(positive, 0.5, method="lower")) if len(positive) else 0.0


def find_beat(strides: Doubles, resolution: int = 0, may_be_coarse: bool = True) -> Beat:
    """`strides` has NaN where an episode ends. `resolution` is that of the `Clock`."""
    if not (usual := usual_stride(strides)):
        return Beat(0.0, np.zeros(len(strides), bool), strides == 0)
    if may_be_coarse and _may_be_a_tick(usual, resolution) and (coarse := _coarse_beat(strides, usual, resolution)):
        return coarse
    period = _mean(strides, np.abs(strides - usual) < JITTER * usual)
    excess = strides / period - 1
    gaps, crowded = excess > JITTER, excess < -JITTER
    if (doubtful := np.flatnonzero((gaps & (excess < MOST_PERIODS_LATE - 1)) | (crowded & (strides > 0)))).size:
        is_made_up = _is_made_up(excess, doubtful)
        gaps[doubtful[is_made_up]] = crowded[doubtful[is_made_up]] = False
        period = _mean(strides, (strides > 0) & ~gaps & ~crowded)
    return Beat(period, gaps, crowded)


def _is_made_up(excess: Doubles, odd: np.ndarray) -> Flags:
    """Whether the strides around each `odd` one make up for its `excess`, which is in periods.

    A missing row delays all that follow. A late stamp delays only itself, so the stride next to it is short.
    """
    distances = np.arange(1 - NEIGHBOURS, NEIGHBOURS)
    nearby = np.pad(excess.astype(np.float32), NEIGHBOURS)[odd[:, None] + NEIGHBOURS + distances]
    nearby[~((nearby > -1) & (nearby < MOST_PERIODS_LATE - 1))] = 0  # an end, a gap or a repeat makes up for nothing
    nearby *= np.sign(excess[odd, None])
    # How much later the rows after it come, on average, than those before it.
    lasting = nearby @ (1 - np.abs(distances) / NEIGHBOURS)
    at_once = np.abs(excess[odd]) + nearby[:, np.abs(distances) == 1].min(axis=1)
    return np.asarray((lasting < JITTER) & ((at_once < JITTER) | _scatters(excess)))


def _scatters(excess: Doubles) -> bool:
    """Whether the stamps scatter about a steady beat, and do not drift. Then long and short strides alternate."""
    small = np.where(np.abs(excess[:_SAMPLE]) < JITTER, excess[:_SAMPLE], 0)
    return bool(small[1:] @ small[:-1] < -0.25 * (small @ small))


def _may_be_a_tick(stride: float, resolution: int) -> bool:
    """Whether a clock may be rounded to `stride`: a power of ten, a minute or a day, or Windows' 1/64 of a second."""
    is_decimal = abs(math.remainder(math.log10(stride), 1)) < 1e-3
    return is_decimal or 0.0149 < stride < 0.0161 or (resolution > 0 and stride in (60, resolution))


def _coarse_beat(strides: Doubles, tick: float, resolution: int) -> Beat | None:
    """The beat, if the strides are those of even rows whose times were rounded to `tick`."""
    ticks = np.rint(strides / tick)
    repeats, singles, skips = ticks == 0, ticks == 1, ticks == 2
    if not (repeats.any() or skips.any()):
        return None
    is_near = repeats | singles | skips
    if np.mean(np.abs(strides[is_near] / tick - ticks[is_near]) < 0.1) < EVEN_SHARE:
        return None
    if _flickers(repeats, skips):
        gaps = ticks > 2
    elif repeats.sum() >= singles.sum():
        if singles.sum() > 3 and not _is_even(singles, repeats):
            return None
        gaps = (ticks > 1) | _around_short_intervals(singles, repeats, least_share=0.8, inside=True)
    elif _is_even(repeats, singles):
        gaps = ticks > 1
    elif tick <= max(1.001, resolution) and _is_even(skips, singles):
        gaps = (ticks > 2) | _around_short_intervals(skips, singles, least_share=0.6, inside=False)
    else:
        return None
    is_counted = is_near & ~gaps
    rare = np.flatnonzero(is_counted & min(repeats | skips, singles, key=np.count_nonzero))
    if len(rare) > 1:  # a part of an interval at either end would bias the mean
        is_counted[: rare[0] + 1] = is_counted[rare[-1] + 1 :] = False
    return Beat(_mean(strides, is_counted), gaps, np.zeros_like(gaps), is_coarse=True)


def _flickers(repeats: Flags, skips: Flags) -> bool:
    """Whether the rows come about once a tick, so that jitter puts one now before a tick and now after it."""
    at, others = np.flatnonzero(repeats), np.flatnonzero(skips)
    nearby = np.searchsorted(others, at + NEIGHBOURS) - np.searchsorted(others, at - NEIGHBOURS)
    return len(at) >= 3 and bool(np.mean(nearby > 0) > 0.5) and len(others) >= len(at) / 2


def _intervals(marked: Flags, between: Flags) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last stride of each stretch from one marked stride to the next that has nothing else in it."""
    at = np.flatnonzero(~between)
    is_clean = marked[at[:-1]] & marked[at[1:]]
    return at[:-1][is_clean], at[1:][is_clean]


def _is_even(marked: Flags, between: Flags) -> bool:
    """Whether the marked strides come at even intervals throughout, as rows that go missing do not."""
    firsts, lasts = _intervals(marked, between)
    if len(lengths := lasts - firsts) < 2:
        return False
    usual = np.median(lengths)
    is_even = np.abs(lengths - usual) <= 1 + usual * min(0.4, len(lengths) / 50)
    if len(lengths) < FEW_INTERVALS and (np.ptp(lengths) > 1 or usual > 8 * len(lengths)):
        return False
    return bool(is_even.mean() >= EVEN_SHARE and marked.sum() * usual >= COVERED_SHARE * (marked | between).sum())


def _around_short_intervals(marked: Flags, between: Flags, least_share: float, inside: bool) -> Flags:
    """The strides that may hide missing rows, since the clock's mark comes too early.

    Those are the marked strides at both ends of such an interval, and those `inside` it if they are repeats.
    """
    firsts, lasts = _intervals(marked, between)
    suspects, lengths = np.zeros_like(marked), lasts - firsts
    usual = np.median(lengths) if len(lengths) else 0
    is_short = (lengths < least_share * usual) & (lengths < usual - 1)
    for first, last in zip(firsts[is_short], lasts[is_short], strict=True):
        suspects[slice(first, last + 1) if inside else [first, last]] = True
    return suspects


def _mean(strides: Doubles, chosen: Flags) -> float:
    return float(f"{strides.mean(where=chosen):.6g}")
