"""The user's reward formula, on imagined steps."""

import numpy as np
import torch
from torch import Tensor

from uwcql.protos.card import action_names
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.trainer.data.formula import Formula
from uwcql.trainer.data.log import position_of
from uwcql.trainer.dynamics.logged import Logged

COMPARED_ROWS, AGREEING_SHARE, TOLERANCE = 2000, 0.99, 0.01
# A slope is taken over a column's usual change in a step, or over this share of its deviation if that is more.
LEAST_SPAN = 0.01


class FormulaReward:
    """Its slopes are finite differences, so that a comparison, which has none, still shows which way is better."""

    def __init__(self, formula: Formula, places: list[int], spans: Tensor) -> None:
        self._formula, self._places, self._spans = formula, places, spans

    def __call__(self, observations: Tensor, actions: Tensor, next_observations: Tensor) -> Tensor:
        """Each step's reward, as (rows,). It is NaN where the formula has none."""
        columns = torch.cat([observations, next_observations, actions], dim=1)[:, self._places]
        rewards = self._values(fixed := columns.detach())
        if not columns.requires_grad:
            return rewards
        shifts = self._spans.diag().unsqueeze(1)
        slopes = (self._values(fixed + shifts) - self._values(fixed - shifts)).T / (2 * self._spans)
        return rewards + ((columns - fixed) * slopes.nan_to_num(0, 0, 0)).sum(1)

    def _values(self, columns: Tensor) -> Tensor:
        rows = columns.flatten(0, -2).numpy()
        values = self._formula(dict(zip(self._formula.names, rows.T, strict=True)), len(rows))
        return torch.from_numpy(values).float().view(columns.shape[:-1])


def formula_reward(text: str | None, card: ModelCard, logged: Logged) -> FormulaReward | None:
    """None if the rewards must be learned: there is no formula, or it uses columns that the policy does not have."""
    if not text:
        return None
    formula, sensors = Formula(text), list(card.observation_names)
    names = [*sensors, *(f"next_{name}" for name in sensors), *action_names(card)]
    places = [place for name in formula.names if (place := position_of(name, names)) is not None]
    if not places or len(places) < len(formula.names):
        return None
    rows = torch.nonzero(logged.sound).squeeze(1)
    rows = rows[:: 1 + len(rows) // COMPARED_ROWS]
    step = logged.steps(rows)
    columns = torch.cat([step[0], step[2], step[1]], dim=1)
    moves = torch.cat(
        [step[2] - step[0]] * 2 + [step[1] - logged.actions[rows - (logged.ages[rows] > 0).long()]], dim=1
    )
    spans = moves.square().mean(0).sqrt().maximum(LEAST_SPAN * columns.std(0, correction=0))[places]
    reward = FormulaReward(formula, places, torch.where(spans > 0, spans, 1))
    # Other data may have been scored by a column of its own, or have the same names in another order.
    wanted = logged.rewards[rows].numpy()
    agreeing = np.isclose(reward(*step).numpy(), wanted, rtol=TOLERANCE, atol=TOLERANCE * wanted.std())
    return reward if agreeing.mean() >= AGREEING_SHARE else None
