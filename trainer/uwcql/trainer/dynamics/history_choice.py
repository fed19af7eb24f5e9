"""`--history auto`: whether past steps help to predict a log's actions or sensors, and how many it takes.

Each column is fitted by least squares: on random features of the present step, and then also on more and more past
steps. The fits are compared on stretches of the log that they have not seen.
"""

import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Doubles, Flags
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.windows import median_moves, sound_ages
from uwcql.trainer.data.wording import counted
from uwcql.trainer.dynamics.fitting import fit_correction
from uwcql.trainer.hardware.cpu import using_threads

logger = logging.getLogger(__name__)


# The time to fit the detector grows with the cube of this.
MAX_PAST_VALUES = 4096
WINDOWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
LEAST_ROWS, MAX_ROWS = 500, 16_000
RANDOM_FEATURES, MAX_PAST_FEATURES, ROWS_A_FEATURE = 256, 600, 8
# The log is cut into this many stretches, and each fourth one judges the fits.
STRETCHES = 40
NETWORK_STEPS = 300
RIDGE = 1e-5
# A column's error is this quantile of its sizes, so that impacts and an operator's moves do not count.
TYPICAL = 0.75
# An error below this share of its column's deviation is not worth a past.
NEGLIGIBLE = 0.01
# A past helps if it divides one column's error by the first, or all columns' together by the second. Less is gained
# where nothing is hidden: up to the root of 2 by averaging out noise, and up to 3 in a column on a robot's impacts.
GAIN_OF_ONE, GAIN_OF_ALL = 4.0, 2.0
# Nearly all of that comes from the last two steps. So less counts if it takes older ones, as with a dead time.
RECENT_STEPS, GAIN_OF_OLDER = 2, 1.5
# An action that is merely held is easy to predict, but a policy would only learn to hold it. So a fit must beat that.
GAIN_OVER_HOLDING = 1.5
# One that moves seldom, but by less than this share of its deviation, is not held: it is steered in whole notches.
SMALL_MOVE = 0.25
# The shortest window is taken whose errors are within this factor of the best.
NEAR_BEST = 1.05


class HistoryChoice(NamedTuple):
    steps: int
    reason: str


def history_for(dataset: Dataset, observation_names: Sequence[str], asked: int | Literal["auto"]) -> int:
    """The number of past steps to train with. It says what `auto` chose, and refuses a number that cannot work."""
    if asked == "auto":
        steps, reason = choose_history(dataset, observation_names)
        chosen = counted(steps, "past step") if steps else "none"
        logger.info(
            "History: %s, since %s.%s", chosen, reason, " The policy will answer only in episodes." * (steps > 0)
        )
        return steps
    step_size = dataset.observations.shape[1] + dataset.actions.shape[1]
    if asked * step_size > MAX_PAST_VALUES:
        raise UwcqlError(
            f"A history of {asked} has {asked * step_size:,} values, and the limit is {MAX_PAST_VALUES:,}. "
            f"Choose {MAX_PAST_VALUES // step_size} at most, or fewer columns."
        )
    if asked and asked >= (longest := int(dataset.stretches().lengths.max())):
        raise UwcqlError(
            f"A history of {asked} needs more steps in a row, and {dataset.name} has {longest} at most. "
            "Choose a shorter one, or check that its rows are in order."
        )
    return asked


def choose_history(dataset: Dataset, observation_names: Sequence[str]) -> HistoryChoice:
    ages = sound_ages(dataset)
    step_size = dataset.observations.shape[1] + dataset.actions.shape[1]
    windows = [steps for steps in WINDOWS if _can_judge(steps, ages, step_size)]
    if not windows:
        return HistoryChoice(0, "the data has too few steps in a row, for its width, to show whether a past helps")
    rng = np.random.default_rng(0)
    rows = np.flatnonzero(ages > windows[-1]) - 1  # the next step is sound too
    rows = np.sort(rng.choice(rows, min(len(rows), MAX_ROWS), replace=False))
    judges = np.arange(len(rows)) * STRETCHES // len(rows) % 4 == 1

    seen, applied = dataset.observations, dataset.actions
    lags = range(1, windows[-1] + 1)
    past = _standardized(np.hstack([np.c_[seen[rows - k + 1] - seen[rows - k], applied[rows - k]] for k in lags]))
    observations, actions = _standardized(seen[rows]), _standardized(applied[rows])
    changes = _standardized(dataset.next_observations[rows] - seen[rows])
    widths = [steps * step_size for steps in (0, *windows)]
    moves = np.abs(applied[rows] - applied[rows - 1])[judges] / _deviations(applied[rows])
    notches = median_moves(moves)
    when_held = np.maximum(np.quantile(moves, TYPICAL, axis=0), notches * (notches < SMALL_MOVE))

    def errors_of(present: Doubles, targets: Doubles, to_beat: Doubles | float) -> Doubles:
        """As (windows, columns). A column whose best error is not well below `to_beat` gains nothing."""

        def fitted_on(features: Doubles) -> Doubles:
            errors = _errors(features, past, targets, widths, judges)
            gains = GAIN_OVER_HOLDING * errors.min(0) < to_beat
            kept: Doubles = np.where(gains, errors, errors[0])
            return np.hypot(kept, NEGLIGIBLE)

        errors = fitted_on(features := _features(present, rng))
        # A past also stands in for any curve that the features miss, so a network gets a chance to fit those.
        return fitted_on(np.c_[features, _learned(present, targets, ~judges)]) if _is_helped(errors) else errors

    groups = [errors_of(observations, actions, when_held), errors_of(np.c_[observations, actions], changes, np.inf)]
    if not any(map(_is_helped, groups)):
        return HistoryChoice(0, "past steps add little to a prediction of the actions or the sensors")
    errors = np.hstack(groups)
    shortfalls = (errors[1:] / errors.min(0)).max(1)
    chosen = int(np.argmax(shortfalls <= NEAR_BEST * shortfalls.min()))
    gains = errors[0] / errors[1 + chosen]
    name = [*dataset.named_actions(), *observation_names][gains.argmax()]
    return HistoryChoice(windows[chosen], f"{name} is then predicted {gains.max():.1f} times as closely")


def _can_judge(window: int, ages: NDArray[np.int64], step_size: int) -> bool:
    """Whether most steps have so long a past, and there are enough of those to fit its features."""
    rows, features = int(np.count_nonzero(ages > window)), window * step_size
    return features <= MAX_PAST_FEATURES and rows >= max(len(ages) / 2, LEAST_ROWS, ROWS_A_FEATURE * features)


def _is_helped(errors: Doubles) -> bool:
    """`errors` is (windows, columns), with the window of no steps first."""
    together, best = np.linalg.norm(errors, axis=1), errors.min(0)
    recent = errors[: 1 + WINDOWS.index(RECENT_STEPS) + 1].min(0)
    return bool(
        (errors[0] / best).max() >= GAIN_OF_ONE
        or together[0] / together.min() >= GAIN_OF_ALL
        or (recent / best).max() >= GAIN_OF_OLDER
    )


def _features(present: Doubles, rng: np.random.Generator) -> Doubles:
    """A constant, the inputs, and a layer of random units."""
    count = min(RANDOM_FEATURES, len(present) // (2 * ROWS_A_FEATURE))
    weights = rng.normal(0, present.shape[1] ** -0.5, (present.shape[1], count))
    return np.column_stack([np.ones(len(present)), present, (present @ weights + rng.normal(size=count)).clip(min=0)])


def _learned(present: Doubles, targets: Doubles, fitted: Flags) -> Doubles:
    """What a small network predicts for each row, after learning from the `fitted` ones."""
    inputs, wanted = (torch.from_numpy(part).float() for part in (present, targets))
    rows = torch.from_numpy(fitted)
    with using_threads(1):
        network = fit_correction(inputs[rows], torch.eye(inputs.shape[1]), wanted[rows], NETWORK_STEPS, seed=0)
    predicted: Doubles = (wanted - network(inputs, wanted).errors).detach().double().numpy()
    return predicted


def _errors(present: Doubles, past: Doubles, targets: Doubles, widths: list[int], judges: Flags) -> Doubles:
    """The typical error on the `judges` rows, as (widths, columns), of fits that see so many columns of `past`."""
    fitted, unseen = (np.hstack([present[rows], past[rows]]) for rows in (~judges, judges))
    products = fitted.T @ fitted + RIDGE * len(fitted) * np.eye(fitted.shape[1])
    with_targets = fitted.T @ targets[~judges]
    errors = []
    for width in widths:
        used = slice(present.shape[1] + width)
        predicted = unseen[:, used] @ np.linalg.solve(products[used, used], with_targets[used])
        errors.append(np.quantile(np.abs(predicted - targets[judges]), TYPICAL, axis=0))
    return np.array(errors)


def _deviations(columns: NDArray[np.floating]) -> Doubles:
    deviations = columns.std(0, dtype=np.float64)
    divisors: Doubles = np.where(deviations > 0, deviations, 1)
    return divisors


def _standardized(columns: NDArray[np.floating]) -> Doubles:
    standardized: Doubles = (columns - columns.mean(0, np.float64)) / _deviations(columns)
    return standardized
