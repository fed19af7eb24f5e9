"""Fitting a policy file's calibration to healthy episodes, for `export` and for `calibrate`."""

import logging

import numpy as np
import onnx
from numpy.typing import NDArray

from uwcql.evaluator.watching import STEPS_BEFORE_FALL
from uwcql.protos.card import METADATA_KEY, card_to_json, evidence_size
from uwcql.protos.policy_pb2 import Calibration
from uwcql.protos.tensors import Flags, Floats
from uwcql.serving.graph import PolicyGraph, open_session
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.glitches import sound_rows
from uwcql.trainer.detector.monitor import RATE, SHARES, attach_monitor, evidence_model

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


def calibrate_model(model: onnx.ModelProto, episodes: Dataset, description: str) -> None:
    """Give `model` its monitor and its card a calibration, in place of any that they have."""
    graph = PolicyGraph(model.SerializeToString(), "The policy")
    card, channels = graph.card, evidence_size(graph.card)
    allowance = GLITCH_DEVIATIONS * np.array(card.observation_deviations, np.float32)
    if (sound := sound_rows(episodes.observations, episodes.next_observations, allowance)).any():
        episodes = episodes.select(sound)
    actions = episodes.actions.clip(*np.array([card.action_low, card.action_high], np.float32))
    memory = np.hstack([episodes.observations, actions, np.zeros((len(actions), channels), np.float32)])
    surprise, novelty = graph.run(
        ["surprise", "novelty"], {"observation": episodes.next_observations, "memory": memory}
    )
    del memory
    healthy, lengths = _not_falling(episodes), episodes.episode_lengths
    if (steps := int(healthy.sum())) < ENOUGH_STEPS:
        logger.warning("Only %d healthy steps calibrate the alarm, so its false-alarm rate is a rough guess.", steps)

    # With a rate of 1, the averages are each step's own evidence.
    single_steps = np.ones(len(healthy), np.int64)
    means = _averages(surprise, novelty, single_steps, np.zeros(channels, np.float32), rate=1)[healthy].mean(
        0, np.float64
    )
    averages = _averages(surprise, novelty, lengths, means, RATE)[healthy]
    norms = np.mean(averages.clip(min=0) ** SCALE_NORM, axis=0, dtype=np.float64) ** (1 / SCALE_NORM)
    scales = np.maximum(norms, np.where(np.arange(channels) < surprise.shape[1], LEAST_SIZE_SCALE, LEAST_SCALE))
    levels = (averages / scales.astype(np.float32)).max(1)
    attach_monitor(model.graph, means, scales, np.quantile(novelty[healthy], SHARES), np.quantile(levels, SHARES))

    ages = np.arange(len(healthy)) - (lengths.cumsum() - lengths).repeat(lengths)
    card.calibration.CopyFrom(fit_tail(levels, ages[healthy]))
    card.calibration.observation_means.extend(episodes.next_observations[healthy].mean(0, np.float64).tolist())
    card.uncertainty.calibrated_on, card.uncertainty.calibration_rows = description, steps
    onnx.helper.set_model_props(model, {METADATA_KEY: card_to_json(card)})


def fit_tail(levels: Floats, ages: NDArray[np.int64]) -> Calibration:
    """A Pareto tail for the levels of healthy steps, whose places in their episodes are `ages`."""
    peaks = np.sort(np.maximum.reduceat(levels, np.flatnonzero(ages % STRETCH_STEPS == 0)))[::-1]
    highest = peaks[: max(LEAST_PEAKS, int(TAIL_SHARE * len(peaks)))].clip(min=LEAST_TAIL_START)
    spread = np.log(highest / highest[-1]).mean()
    return Calibration(
        tail_start=highest[-1], tail_rate=len(highest) / len(levels), tail_scale=max(spread, LEAST_TAIL_SCALE)
    )


def _not_falling(episodes: Dataset) -> Flags:
    """What leads to a fall is not healthy. Short episodes keep their first half, since an end may also be a goal."""
    lengths = episodes.episode_lengths
    ends = np.cumsum(lengths)
    falling = np.minimum(STEPS_BEFORE_FALL, lengths // 2) * episodes.terminals[ends - 1]
    rows: Flags = np.arange(ends[-1]) < (ends - falling).repeat(lengths)
    return rows


def _averages(surprise: Floats, novelty: Floats, lengths: NDArray[np.int64], means: Floats, rate: float) -> Floats:
    """The evidence along episodes that lie end to end, not yet scaled. It steps them together, as a server would."""
    session = open_session(evidence_model(means, np.ones_like(means), rate).SerializeToString())
    order = np.argsort(-lengths)
    starts = (lengths.cumsum() - lengths)[order]
    averages, current = (
        np.empty((len(novelty), len(means)), np.float32),
        np.zeros((len(starts), len(means)), np.float32),
    )
    for age, running in enumerate(np.searchsorted(-lengths[order], -np.arange(lengths.max())).tolist()):
        rows = starts[:running] + age
        inputs = {
            "surprise": surprise[rows],
            "remembered_novelty": novelty[rows, None],
            "previous_evidence": current[:running],
        }
        [current] = session.run(None, inputs)
        averages[rows] = current
    return averages
