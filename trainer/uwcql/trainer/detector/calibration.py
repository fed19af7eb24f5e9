"""Fitting a policy's calibration to healthy episodes, for `export` and for `calibrate`."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from uwcql.evaluator.watching import STEPS_BEFORE_FALL
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_pb2 import Calibration, ModelCard
from uwcql.protos.tensors import Flags, Floats
from uwcql.serving.runtime.graph import PolicyGraph
from uwcql.trainer.data.episodes import Episodes
from uwcql.trainer.data.glitches import rows_without_glitches
from uwcql.trainer.data.steps import Piece, Steps
from uwcql.trainer.detector.evidence import Evidence
from uwcql.trainer.detector.monitor import SHARES, monitor_graph
from uwcql.trainer.detector.scratch import RowFile, by_columns, row_file

logger = logging.getLogger(__name__)

# A channel's scale is this norm of its healthy averages. Higher ones fit the bursts that they saw, and miss the next.
SCALE_NORM = 3
# The least scale of a channel, for those that never move: one for the sizes of errors, and one for the others.
LEAST_SIZE_SCALE, LEAST_SCALE = 2e-3, 0.02
# The tail is fitted to the highest share of the peaks, one from each stretch of an episode.
STRETCH_STEPS, TAIL_SHARE, LEAST_PEAKS = 200, 0.2, 8
LEAST_TAIL_START, LEAST_TAIL_SCALE = 1, 0.1
# A good controller sits still, so its rare moves are glitches only if the training data finds them far out as well.
GLITCH_DEVIATIONS = 30
# With fewer steps, a rate of 1% in 1,000 steps is a guess.
ENOUGH_STEPS = 20_000
# About how many values are worked on at a time. Beyond that, a step takes only a few bytes of memory.
PIECE_VALUES = 2**19


class Calibrated(NamedTuple):
    """The graph to end a policy file with, what its card must say, and how many healthy steps they rest on."""

    monitor: onnx.GraphProto
    calibration: Calibration
    steps: int


def fit_calibration(graph: PolicyGraph, steps: Steps, scratch: Path) -> Calibrated:
    """Fit to the `novelty` and `surprise` that `graph` gives the steps. Any monitor that it has plays no part.

    The steps and their scores wait in the folder `scratch`, since the system's temporary one may be in memory.
    """
    card = graph.card
    layout = MemoryLayout(card)
    rows = max(1, PIECE_VALUES // (layout.channels + layout.past_size))
    clean = _steps_without_glitches(steps, card, rows, scratch)
    episodes = steps.episodes.select(clean)
    healthy, ages = _not_falling(episodes, steps.terminals[clean]), episodes.ages()
    if (count := int(healthy.sum())) < ENOUGH_STEPS:
        logger.warning("Only %d healthy steps calibrate the alarm, so its false-alarm rate is a rough guess.", count)

    with row_file(scratch, layout.errors + 1) as scores:
        observation_means = _score(graph, steps.pieces(clean, rows), healthy, scores)
        means, novelty = _means_and_novelty(scores, healthy, layout, rows)

        def averages() -> Iterator[Floats]:
            evidence = Evidence(layout, means)
            return (evidence.running(piece, ages[place] == 0)[healthy[place]] for place, piece in scores.pieces(rows))

        powers = sum((piece.clip(min=0) ** SCALE_NORM).sum(0, np.float64) for piece in averages())
        least_scales = layout.by_channel(LEAST_SIZE_SCALE, LEAST_SCALE, LEAST_SCALE, LEAST_SCALE)
        scales = np.maximum((powers / count) ** (1 / SCALE_NORM), least_scales)
        levels = np.concatenate([(piece / scales.astype(np.float32)).max(1) for piece in averages()])

    calibration = fit_tail(levels, ages[healthy])
    calibration.observation_means.extend(observation_means.tolist())
    monitor = monitor_graph(layout, means, scales, np.quantile(novelty, SHARES), np.quantile(levels, SHARES))
    return Calibrated(monitor, calibration, count)


def fit_tail(levels: Floats, ages: NDArray[np.int64]) -> Calibration:
    """A Pareto tail for the levels of healthy steps, whose places in their episodes are `ages`."""
    stretch = max(1, min(STRETCH_STEPS, len(levels) // (2 * LEAST_PEAKS)))  # two or three peaks would show no tail
    peaks = np.sort(np.maximum.reduceat(levels, np.flatnonzero(ages % stretch == 0)))[::-1]
    highest = peaks[: max(LEAST_PEAKS, int(TAIL_SHARE * len(peaks)))].clip(min=LEAST_TAIL_START)
    spread = np.log(highest / highest[-1]).mean()
    return Calibration(
        tail_start=highest[-1], tail_rate=len(highest) / len(levels), tail_scale=max(spread, LEAST_TAIL_SCALE)
    )


def _steps_without_glitches(steps: Steps, card: ModelCard, rows: int, scratch: Path) -> Flags:
    """A flag for each step, which is True if it has no glitch. If every step has one, all are True.

    A glitch shows only against all of its sensor's readings, so a few sensors at a time are read whole.
    """
    clean = np.ones(count := len(steps.terminals), bool)
    sensors = max(1, PIECE_VALUES // count)
    # Each sensor's reading before a step, and beside it that after the step.
    pairs = (
        np.dstack([piece.observations, piece.next_observations]).reshape(len(piece.actions), -1)
        for piece in steps.pieces(clean.copy(), rows)
    )
    allowances = GLITCH_DEVIATIONS * np.array(card.observation_deviations, np.float32)
    for turn, block in enumerate(by_columns(pairs, count, 2 * sensors, scratch)):
        # NumPy is slow to go along rows that are this short, unless each column lies in one stretch.
        before, after = np.asfortranarray(block[:, 0::2]), np.asfortranarray(block[:, 1::2])
        clean &= rows_without_glitches(before, after, allowances[turn * sensors :][:sensors])
    return clean if clean.any() else ~clean


def _score(graph: PolicyGraph, pieces: Iterable[Piece], healthy: Flags, scores: RowFile) -> NDArray[np.float64]:
    """Add each step's surprise and novelty to `scores`. Gives the mean observation after the healthy ones."""
    card = graph.card
    bounds = np.array([card.action_low, card.action_high], np.float32)
    sums, done = np.zeros(card.observation_size), 0
    for before, actions, after, pasts in pieces:
        memory = MemoryLayout(card).join(before, actions.clip(*bounds), pasts=pasts)
        scores.append(np.column_stack(graph.run(["surprise", "novelty"], {"observation": after, "memory": memory})))
        sums += after[healthy[done : done + len(after)]].sum(0, np.float64)
        done += len(after)
    return sums / int(healthy.sum())


def _means_and_novelty(scores: RowFile, healthy: Flags, layout: MemoryLayout, rows: int) -> tuple[Floats, Floats]:
    """The healthy steps' mean in each channel, and the novelty of each."""
    evidence = Evidence(layout, np.zeros(layout.channels, np.float32), rate=1)  # at this rate, nothing is averaged
    sums, novelty = np.zeros(layout.channels), np.empty(len(healthy), np.float32)
    for place, piece in scores.pieces(rows):
        sums += evidence.alone(piece)[healthy[place]].sum(0, np.float64)
        novelty[place] = piece[:, -1]
    return (sums / healthy.sum()).astype(np.float32), novelty[healthy]


def _not_falling(episodes: Episodes, terminals: Flags) -> Flags:
    """A flag for each step, which is False for the last ones before a terminal: what leads to a fall is not healthy.

    Short episodes keep their first half, since an end may also be a goal.
    """
    falling = np.minimum(STEPS_BEFORE_FALL, episodes.lengths // 2) * terminals[episodes.last_rows]
    return np.arange(len(terminals)) < episodes.per_step(episodes.ends - falling)
