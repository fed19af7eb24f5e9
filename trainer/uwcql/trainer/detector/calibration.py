"""Fitting a policy file's calibration to healthy episodes, for `export` and for `calibrate`."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from uwcql.evaluator.watching import STEPS_BEFORE_FALL
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_pb2 import Calibration, ModelCard
from uwcql.protos.tensors import Flags, Floats
from uwcql.serving.runtime.graph import PolicyGraph
from uwcql.trainer.data.glitches import rows_without_glitches
from uwcql.trainer.data.steps import Piece, Steps, lengths_of
from uwcql.trainer.detector.evidence import Evidence
from uwcql.trainer.detector.monitor import SHARES, attach_monitor
from uwcql.trainer.detector.scratch import RowFile, by_columns, row_file
from uwcql.trainer.exporting.writing import file_content

logger = logging.getLogger(__name__)

# A channel's scale is this norm of its healthy averages. Higher ones fit the bursts that they saw, and miss the next.
SCALE_NORM = 3
# The scales of channels that never move: for the sizes of errors, and for the others.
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


def calibrated(content: bytes, source: object, steps: Steps, description: str, scratch: Path) -> bytes:
    """The policy file `content` with a monitor and a calibration, in place of any that it has.

    The steps and their scores wait in the folder `scratch`, since the system's temporary one may be in memory.
    """
    graph = PolicyGraph(content, source)
    card = graph.card
    channels, errors = MemoryLayout(card).channels, card.observation_size + card.action_size
    rows = max(1, PIECE_VALUES // channels)
    sound = _sound_steps(steps, card, rows, scratch)
    lengths = lengths_of(np.flatnonzero(sound), steps.episode_lengths)
    healthy = _not_falling(lengths, steps.terminals[sound])
    ages = np.arange(len(healthy)) - (lengths.cumsum() - lengths).repeat(lengths)
    if (count := int(healthy.sum())) < ENOUGH_STEPS:
        logger.warning("Only %d healthy steps calibrate the alarm, so its false-alarm rate is a rough guess.", count)

    with row_file(scratch, errors + 1) as scores:
        observation_means = _score(graph, steps.pieces(sound, rows), healthy, scores)
        means, novelty = _means_and_novelty(scores, healthy, channels, rows)

        def averages() -> Iterator[Floats]:
            evidence = Evidence(means)
            return (evidence.running(piece, ages[place] == 0)[healthy[place]] for place, piece in scores.pieces(rows))

        powers = sum((piece.clip(min=0) ** SCALE_NORM).sum(0, np.float64) for piece in averages())
        least_scales = np.where(np.arange(channels) < errors, LEAST_SIZE_SCALE, LEAST_SCALE)
        scales = np.maximum((powers / count) ** (1 / SCALE_NORM), least_scales)
        levels = np.concatenate([(piece / scales.astype(np.float32)).max(1) for piece in averages()])

    model = onnx.load_from_string(content)
    attach_monitor(model.graph, means, scales, np.quantile(novelty, SHARES), np.quantile(levels, SHARES))
    card.calibration.CopyFrom(fit_tail(levels, ages[healthy]))
    card.calibration.observation_means.extend(observation_means.tolist())
    card.uncertainty.calibrated_on, card.uncertainty.calibration_rows = description, count
    return file_content(model, card)


def fit_tail(levels: Floats, ages: NDArray[np.int64]) -> Calibration:
    """A Pareto tail for the levels of healthy steps, whose places in their episodes are `ages`."""
    peaks = np.sort(np.maximum.reduceat(levels, np.flatnonzero(ages % STRETCH_STEPS == 0)))[::-1]
    highest = peaks[: max(LEAST_PEAKS, int(TAIL_SHARE * len(peaks)))].clip(min=LEAST_TAIL_START)
    spread = np.log(highest / highest[-1]).mean()
    return Calibration(
        tail_start=highest[-1], tail_rate=len(highest) / len(levels), tail_scale=max(spread, LEAST_TAIL_SCALE)
    )


def _sound_steps(steps: Steps, card: ModelCard, rows: int, scratch: Path) -> Flags:
    """Those with no glitch, or else all. A glitch shows against all of its sensor's readings, so sensors take turns."""
    sound = np.ones(count := len(steps.terminals), bool)
    sensors = max(1, PIECE_VALUES // count)
    # Each sensor's reading before a step, and beside it that after the step.
    pairs = (
        np.dstack([piece.observations, piece.next_observations]).reshape(len(piece.actions), -1)
        for piece in steps.pieces(sound.copy(), rows)
    )
    allowances = GLITCH_DEVIATIONS * np.array(card.observation_deviations, np.float32)
    for turn, block in enumerate(by_columns(pairs, count, 2 * sensors, scratch)):
        # NumPy is slow to go along rows that are this short, unless each column lies in one stretch.
        before, after = np.asfortranarray(block[:, 0::2]), np.asfortranarray(block[:, 1::2])
        sound &= rows_without_glitches(before, after, allowances[turn * sensors :][:sensors])
    return sound if sound.any() else ~sound


def _score(graph: PolicyGraph, pieces: Iterable[Piece], healthy: Flags, scores: RowFile) -> NDArray[np.float64]:
    """Add each step's surprise and novelty to `scores`. Gives the mean observation after the healthy ones."""
    card = graph.card
    bounds = np.array([card.action_low, card.action_high], np.float32)
    sums, done = np.zeros(card.observation_size), 0
    for before, actions, after in pieces:
        memory = np.hstack(
            [before, actions.clip(*bounds), np.zeros((len(actions), MemoryLayout(card).channels), np.float32)]
        )
        scores.append(np.column_stack(graph.run(["surprise", "novelty"], {"observation": after, "memory": memory})))
        sums += after[healthy[done : done + len(after)]].sum(0, np.float64)
        done += len(after)
    return sums / int(healthy.sum())


def _means_and_novelty(scores: RowFile, healthy: Flags, channels: int, rows: int) -> tuple[Floats, Floats]:
    """The healthy steps' mean in each channel, and the novelty of each."""
    evidence = Evidence(np.zeros(channels, np.float32), rate=1)  # so that it is each step's own
    sums, novelty = np.zeros(channels), np.empty(len(healthy), np.float32)
    for place, piece in scores.pieces(rows):
        sums += evidence.alone(piece)[healthy[place]].sum(0, np.float64)
        novelty[place] = piece[:, -1]
    return (sums / healthy.sum()).astype(np.float32), novelty[healthy]


def _not_falling(lengths: NDArray[np.int64], terminals: Flags) -> Flags:
    """What leads to a fall is not healthy. Short episodes keep their first half, since an end may also be a goal."""
    ends = np.cumsum(lengths)
    falling = np.minimum(STEPS_BEFORE_FALL, lengths // 2) * terminals[ends - 1]
    rows: Flags = np.arange(ends[-1]) < (ends - falling).repeat(lengths)
    return rows
