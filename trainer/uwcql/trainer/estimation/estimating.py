"""`estimate`: a policy's discounted value from logged data alone, beside that of the logged behaviour."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uwcql.evaluator.statistics import critical_t
from uwcql.protos.errors import UwcqlError
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.tensors import Floats
from uwcql.serving import LocalPolicy
from uwcql.support import defaults
from uwcql.trainer.data.columns import Columns
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.episodes import Episodes
from uwcql.trainer.data.loading import Source, load_for_policy
from uwcql.trainer.data.windows import Windows
from uwcql.trainer.estimation.behaviour import logged_value
from uwcql.trainer.estimation.fitted_q import MEMBERS, FittedQ, Transitions
from uwcql.trainer.estimation.support import supported_share
from uwcql.trainer.hardware.cpu import cpu_precision, keep_freed_memory, using_threads
from uwcql.trainer.networks.scales import Scales

MAX_ROWS, MAX_STARTS, SUPPORT_ROWS = 300_000, 5000, 100_000
LEAST_ROWS = 100
# With a long history, fewer rows are taken, so that their pasts have no more values than this.
MAX_GATHERED_VALUES = 2 * 10**7
EVEN_SHARE = 0.25
# Below this support, the estimates in docs/benchmarks/estimates.md were mostly far too high.
LEAST_SUPPORT = 0.85
# With fewer episodes than this, stretches of them count as episodes too.
LEAST_STARTS = 10
# A horizon ends where rewards count for less than this.
NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Estimate:
    """The value of a policy, and that of the logged behaviour.

    Values are discounted sums over `horizon` steps from the data's starts. Intervals are 95% ones.
    """

    value: float
    value_interval: tuple[float, float]
    behaviour_value: float
    behaviour_interval: tuple[float, float]
    support: float
    is_supported: bool
    discount: float
    horizon: int


def estimate(
    policy: str | Path,
    dataset: Source,
    discount: float = defaults.ESTIMATE_DISCOUNT,
    steps: int = defaults.ESTIMATE_STEPS,
    seed: int = defaults.SEED,
    columns: Columns | None = None,
    reward: str | None = None,
) -> Estimate:
    if not (0 < discount < 1 and steps >= 1 and 0 <= seed < 2**32):
        raise UwcqlError("The discount must lie between 0 and 1, the steps be 1 or more, and the seed 0 or more.")
    judged = LocalPolicy(policy)
    data, card = load_for_policy(dataset, judged.card, columns, reward), judged.card
    if not data.has_rewards:
        raise UwcqlError(
            f"{data.name} has no reward to estimate. Give --reward a formula, or say --column reward=NAME."
        )
    if len(data.rewards) < LEAST_ROWS:
        raise UwcqlError(
            f"{data.name} has {len(data.rewards)} transitions, and an estimate needs {LEAST_ROWS} or more."
        )
    horizon = _horizon(data, discount)
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    stretches = _starts(data, horizon)
    starts, lengths = (part[:MAX_STARTS] for part in rng.permutation(stretches, axis=1))
    behaviour = logged_value(data, starts, lengths, discount, rng)
    scales = Scales(card.observation_size, card.action_low[:], card.action_high[:], card.history)
    scales.fit(data, scale_rewards=True)

    windows = Windows(data, card.history)
    most_rows = min(MAX_ROWS, MAX_GATHERED_VALUES // max(1, MemoryLayout(card).past_size))

    def seen(rows: NDArray[np.int64], after: bool = False) -> tuple[Floats, Floats]:
        """These steps' observations and their pasts, or those `after` the steps."""
        if after:
            return data.next_observations[rows], windows.after(rows)
        return data.observations[rows], windows.before(rows)

    def states(observations: Floats, pasts: Floats) -> Tensor:
        exact = scales.states(torch.from_numpy(observations), torch.from_numpy(pasts))
        return exact if card.history else exact.to(getattr(torch, cpu_precision()))

    def logged_actions(rows: NDArray[np.int64]) -> Tensor:
        return scales.normalize_actions(torch.from_numpy(data.actions[rows])).clamp(-1, 1)

    def own_actions(observations: Floats, pasts: Floats) -> Tensor:
        return scales.normalize_actions(torch.from_numpy(judged.model.actions_after(observations, pasts)))

    rows = _draw_rows(data, stretches[0], discount, most_rows, rng)
    following = seen(rows, after=True)
    transitions = Transitions(
        observations=states(*seen(rows)),
        actions=logged_actions(rows),
        rewards=torch.from_numpy(data.rewards[rows]) / scales.reward_scale,
        next_observations=states(*following),
        next_actions=own_actions(*following),
        goes_on=torch.from_numpy(~data.terminals[rows]).float(),
        episodes=torch.from_numpy(stretches[0].searchsorted(rows, "right")),
    )
    del following
    keep_freed_memory()
    with using_threads(1):
        fitted = FittedQ(transitions, discount, horizon, steps, generator)
        first = seen(starts)
        values = (fitted.values(states(*first), own_actions(*first)) * scales.reward_scale).numpy()
        some = rng.permutation(len(data.rewards))[: min(SUPPORT_ROWS, most_rows)]
        chosen = own_actions(*seen(some[: len(some) // 10]))
        support = supported_share(states(*seen(some)), logged_actions(some), chosen, steps // 6, generator)

    value = float(values.mean())
    if not math.isfinite(value):
        raise UwcqlError("The estimate diverged. Try a lower --discount.")
    # Each member is one bootstrap draw, so their deviation is itself the standard error.
    error = math.hypot(values.mean(1).std(ddof=1), values.mean(0).std() / len(starts) ** 0.5)
    margin = critical_t(MEMBERS - 1) * error
    return Estimate(
        value,
        (value - margin, value + margin),
        *behaviour,
        support,
        support >= LEAST_SUPPORT,
        discount,
        horizon,
    )


def _draw_rows(
    data: Dataset, starts: NDArray[np.int64], discount: float, most: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """The rows to fit on, drawn mostly from early in the episodes.

    The value rests on those steps, and the data passes through them only once.
    """
    rows = np.arange(len(data.rewards))
    early = discount ** Episodes(np.diff(starts, append=len(rows))).ages()
    chances = (1 - EVEN_SHARE) * early / early.sum() + EVEN_SHARE / len(rows)
    return rng.choice(rows, min(most, 3 * len(rows)), p=chances)


def _horizon(data: Dataset, discount: float) -> int:
    """How many steps a value sums: as many as several episodes have, or until the discount makes them negligible."""
    longest = np.sort(data.episode_lengths)[::-1]
    reach = longest[min(LEAST_STARTS, len(longest)) // 2]
    return max(1, min(int(reach), math.ceil(math.log(NEGLIGIBLE, discount))))


def _starts(data: Dataset, horizon: int) -> NDArray[np.int64]:
    """The first row and the length, up to the horizon, of each stretch whose value counts, as (2, stretches).

    The stretches are the episodes, or pieces of them if there are too few, or if they are only parts of one run.
    """
    episodes = data.episodes
    starts, ends = episodes.starts[episodes.lengths > 0], episodes.ends[episodes.lengths > 0]
    if len(starts) < LEAST_STARTS or data.is_one_run:
        starts = np.concatenate([np.arange(start, end, horizon) for start, end in zip(starts, ends, strict=True)])
        ends = ends[ends.searchsorted(starts, "right")]
    return np.stack([starts, np.minimum(ends - starts, horizon)])
