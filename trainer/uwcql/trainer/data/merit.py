"""What decides how often a step is drawn: how well its episode was played, and how early in it the step comes."""

import logging

import numpy as np

from uwcql.protos.tensors import Doubles, Floats
from uwcql.trainer.data.dataset import Dataset

logger = logging.getLogger(__name__)


# The weights must be as even as this many equal episodes, or as half of all, so that no fluke takes over.
LEAST_EPISODES = 10
# Returns are corrected for their first observations if those explain this share of the variance, in leave-one-out fits.
LEAST_EXPLAINED = 0.25
# A loss is a freak if it lies below the middle 98% of returns by this many times their range.
FREAK_RANGES = 5
FEATURES = 64
RIDGE = 0.1
MAX_FITTED_EPISODES = 5000
# However long an episode lasts, its start is forgotten after this many steps.
MAX_OPENING_STEPS = 250


def merits(dataset: Dataset) -> Doubles:
    """Each episode's return, less what its first observation predicts, in units of the range of returns. At most 0.

    A pendulum that starts upright earns the most whatever the controller does, and teaches it nothing.
    """
    lengths = dataset.episode_lengths
    if dataset.is_one_run:  # its pieces differ by their length and their weather, and not by how well they were played
        return np.zeros(len(lengths))
    judged = dataset.whole_episodes() & (lengths > 0)
    returns = _without_freak_losses(dataset.episode_returns[judged])
    earned = returns - _luck(dataset.observations[dataset.episodes.starts[judged]].astype(np.float64), returns)
    all_earned = np.full(len(lengths), earned.mean())  # a fragment counts as an average episode
    all_earned[judged] = earned
    scaled: Doubles = (all_earned - earned.max()) / (np.ptp(returns) or 1.0)
    return scaled


def episode_weights(merits: Doubles, preference: float) -> Doubles:
    """`exp(preference * merit)`, with the preference lowered until enough episodes count."""
    while True:
        weights = np.exp(preference * merits)
        if weights.sum() ** 2 >= min(LEAST_EPISODES, len(weights) / 2) * (weights @ weights):
            return weights
        preference *= 0.95


def openings(dataset: Dataset, share: float) -> Floats:
    """For each step, 1 at its episode's start, falling to 0 over this `share` of the episode."""
    if not share:
        return np.zeros_like(dataset.rewards)
    episodes = dataset.episodes
    spans = episodes.per_step((share * episodes.lengths).clip(max=MAX_OPENING_STEPS))
    in_opening: Floats = (1 - episodes.ages() / spans).clip(min=0).astype(np.float32)
    return in_opening


def _without_freak_losses(returns: Doubles) -> Doubles:
    """The returns, with each freak loss raised to the worst ordinary return.

    Otherwise one crash penalty of -99999 would make all other episodes look alike.
    """
    low, high = np.quantile(returns, 0.01, method="higher"), np.quantile(returns, 0.99, method="lower")
    if high <= low:
        return returns
    raised: Doubles = returns.clip(min=returns[returns >= low - FREAK_RANGES * (high - low)].min())
    return raised


def _luck(starts: Doubles, returns: Doubles) -> Doubles | float:
    """How far above the mean return each episode's first observation predicts, or 0 if they predict too little.

    It is a ridge regression on the first observations and on random Fourier features of them.
    """
    rng = np.random.default_rng(0)
    fitted = rng.permutation(len(returns))[:MAX_FITTED_EPISODES]
    centred = returns - returns.mean()
    deviations = starts.std(0)
    starts = (starts - starts.mean(0)) / np.where(deviations > 0, deviations, 1)
    frequencies = rng.normal(0, 1 / np.sqrt(starts.shape[1]), (starts.shape[1], FEATURES))
    phases = rng.uniform(0, 2 * np.pi, FEATURES)

    def features(rows: Doubles) -> Doubles:
        return np.hstack([np.ones((len(rows), 1)), rows, np.cos(rows @ frequencies + phases) * np.sqrt(2 / FEATURES)])

    inputs, targets = features(starts[fitted]), centred[fitted]
    solver = np.linalg.solve(inputs.T @ inputs + RIDGE * np.eye(inputs.shape[1]), inputs.T)
    weights = solver @ targets
    left_out_errors = (targets - inputs @ weights) / (1 - (inputs * solver.T).sum(1))
    if np.square(left_out_errors).sum() >= (1 - LEAST_EXPLAINED) * np.square(targets).sum():
        return 0.0
    logger.info("Returns depend on where episodes start, so each is judged against those that start like it.")
    luck: Doubles = (features(starts) @ weights).clip(centred.min(), centred.max())
    return luck
