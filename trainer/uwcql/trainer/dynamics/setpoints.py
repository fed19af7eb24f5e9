"""Finding the observations that are set from outside the plant, such as setpoints. No model can predict those."""

import torch
from torch import Tensor

from uwcql.trainer.dynamics.descent import whitening_for

MAX_ROWS, RIDGE = 200_000, 1e-6
# Such a column changes in few steps, by jumps of this share of its deviation, which the others do not foretell.
MOST_CHANGING, LEAST_JUMP, MOST_FORETOLD = 0.1, 0.3, 0.02


def set_from_outside(observations: Tensor, actions: Tensor, next_observations: Tensor) -> Tensor:
    """A flag for each column of the observations, from steps that have no glitch. A constant one is flagged too."""
    taken = slice(None, None, 1 + len(actions) // MAX_ROWS)
    observations, actions, changes = observations[taken], actions[taken], next_observations[taken] - observations[taken]
    counts, rows = changes.count_nonzero(0), len(actions)
    jumps = (changes.square().sum(0) / counts.clamp(min=1)).sqrt()
    stepwise = (counts <= MOST_CHANGING * rows) & (jumps >= LEAST_JUMP * observations.std(0, correction=0))
    stepwise |= counts == 0
    if stepwise.all():  # something must follow the actions
        return ~stepwise
    # A contact or a full-tank switch jumps too, but the other columns show when.
    others = torch.cat([observations[:, ~stepwise], actions], dim=1)
    others = others - others.mean(0)
    white, sizes = others @ whitening_for(others, RIDGE), torch.cat([changes, changes.abs()], dim=1)
    foretold = (white.T @ (sizes - sizes.mean(0)) / rows).square().sum(0) / sizes.var(0, correction=0)
    by_chance = 3 * white.shape[1] / rows
    flags: Tensor = stepwise & (foretold.nan_to_num().view(2, -1).amax(0) <= MOST_FORETOLD + by_chance)
    return flags
