"""The linear part of the dynamics model: what it looks at, and a least-squares fit of each observation's change."""

from typing import NamedTuple

import torch
from torch import Tensor

from uwcql.trainer.dynamics.descent import WHITENING_RIDGE, whitening_for
from uwcql.trainer.dynamics.draws import Draws
from uwcql.trainer.dynamics.logged import Logged
from uwcql.trainer.dynamics.setpoints import set_from_outside

WINDOWS = (0, 2, 4, 8, 16, 32, 64)
FITTED_ROWS, JUDGED_ROWS, MAX_FEATURES, ROWS_A_FEATURE = 50_000, 20_000, 400, 30
# The shortest window is taken whose errors are within this factor of the best.
NEAR_BEST = 1.01
RIDGE = 1e-6
# What the fit leaves unexplained counts as at least this share of a change, so that rounding is not magnified.
LEAST_RESIDUAL = 1e-3
# A column that is set from outside is an input only if it divides some error by this. A setpoint acts only through the
# controller, and under one that never explores, a fit that saw it could give it the credit for what the actions did.
GAIN_OF_AN_INPUT = 1.2


class Linear(NamedTuple):
    """It takes `variables`: an observation, an action, `window` past steps, and a flag for each that is known.

    Attributes:
        replayed: a flag for each observation that is set from outside. Rollouts take those from the log.
        to_changes: a matrix, from the centred variables to the change of observation, less `usual_change`.
        units: the size of the errors that this leaves.
        to_inputs: a matrix, from the centred variables to what the networks see.
        to_leverage: a matrix, from the same to a vector whose length is the fit's own uncertainty there, in `units`.
    """

    window: Tensor
    replayed: Tensor
    mean: Tensor
    usual_change: Tensor
    to_changes: Tensor
    units: Tensor
    to_inputs: Tensor
    to_leverage: Tensor

    def centred(self, observations: Tensor, actions: Tensor, pasts: Tensor, ages: Tensor) -> Tensor:
        """The centred variables. `pasts` may be longer than the window, and `ages` is (rows, 1)."""
        return _variables(observations, actions, pasts, ages, int(self.window)) - self.mean

    def of_logged(self, logged: Logged, rows: Tensor) -> tuple[Tensor, Tensor]:
        """What the networks see of these steps, and what they should predict: this fit's errors, in `units`."""
        centred = _logged_variables(logged, rows, int(self.window)) - self.mean
        changes = logged.next_observations[rows] - logged.observations[rows]
        missed = (changes - self.usual_change - centred @ self.to_changes) / self.units
        return centred @ self.to_inputs, missed * ~self.replayed


def fit_linear(logged: Logged, looks_back: bool) -> Linear:
    """With `looks_back`, it takes the window of past steps that predicts the held-out ones best."""
    windows = [steps for steps in WINDOWS if not steps or (looks_back and _can_fit(logged, steps))]
    usable, generator = logged.has_past(windows[-1]), torch.Generator().manual_seed(0)
    fitted = Draws(logged.weights * usable)(min(FITTED_ROWS, 2 * logged.rows), generator)
    judged = (
        Draws(judging)(min(JUDGED_ROWS, logged.rows), generator)
        if (judging := logged.held_out & usable).any()
        else fitted
    )
    replayed = set_from_outside(*logged.steps(logged.sound))

    fits = [_least_squares(logged, fitted, judged, steps, replayed, ~replayed) for steps in windows]
    errors = [float(fit.units[~replayed].log().mean().exp()) for fit in fits]
    best = next(fit for fit, error in zip(fits, errors, strict=True) if error <= NEAR_BEST * min(errors))
    window, inputs = int(best.window), ~replayed
    for column in torch.nonzero(replayed).squeeze(1):
        more = inputs.index_fill(0, column, True)
        fit = _least_squares(logged, fitted, judged, window, replayed, more)
        if (best.units / fit.units)[~replayed].max() >= GAIN_OF_AN_INPUT:
            best, inputs = fit, more

    summary = _summary(logged, best, inputs)
    summarized = (_logged_variables(logged, fitted, window) - best.mean) @ summary
    return best._replace(to_inputs=summary @ whitening_for(summarized, WHITENING_RIDGE))


def _can_fit(logged: Logged, window: int) -> bool:
    features, rows = window * (logged.step_size + 1), int((logged.ages >= window).sum())
    return features <= MAX_FEATURES and rows >= max(logged.rows / 2, ROWS_A_FEATURE * features)


def _variables(observations: Tensor, actions: Tensor, pasts: Tensor, ages: Tensor, window: int) -> Tensor:
    if not window:
        return torch.cat([observations, actions], dim=1)
    steps = pasts[:, : window * (observations.shape[1] + actions.shape[1])]
    return torch.cat([observations, actions, steps, (ages > torch.arange(window)).float()], dim=1)


def _logged_variables(logged: Logged, rows: Tensor, window: int) -> Tensor:
    pasts, ages = logged.pasts(rows, window), logged.ages[rows, None]
    return _variables(logged.observations[rows], logged.actions[rows], pasts, ages, window)


def _used(logged: Logged, inputs: Tensor) -> Tensor:
    """A flag for each column of one step."""
    return torch.cat([inputs, torch.ones(logged.actions.shape[1], dtype=torch.bool)])


def _least_squares(
    logged: Logged, fitted: Tensor, judged: Tensor, window: int, replayed: Tensor, inputs: Tensor
) -> Linear:
    """A fit to the `fitted` rows that sees only the observations flagged in `inputs`. It has no `to_inputs` yet."""
    variables = _logged_variables(logged, fitted, window)
    mean = variables.double().mean(0).float()
    centred = variables - mean
    used = torch.cat([_used(logged, inputs).repeat(1 + window), torch.ones(window, dtype=torch.bool)])
    whitening = whitening_for(centred, RIDGE, least=torch.where(used, 0, torch.inf))[:, used]
    changes = logged.next_observations[fitted] - logged.observations[fitted]
    usual = changes.mean(0)
    to_changes = whitening @ ((centred @ whitening).double().T @ (changes - usual).double() / len(fitted)).float()
    to_leverage = whitening / int(logged.weights.count_nonzero()) ** 0.5
    fit = Linear(
        torch.tensor(window), replayed, mean, usual, to_changes, torch.ones_like(usual), whitening[:, :0], to_leverage
    )
    errors = fit.of_logged(logged, judged)[1].square().mean(0).sqrt()
    least = (LEAST_RESIDUAL * changes.std(0, correction=0)).maximum(logged.rounding)
    return fit._replace(units=errors.maximum(torch.where(least > 0, least, LEAST_RESIDUAL * logged.deviations)))


def _summary(logged: Logged, fit: Linear, inputs: Tensor) -> Tensor:
    """A matrix that sums the variables up for the networks, which would learn a whole window's noise by heart.

    It gives the present step, means of the past over spans that double in length, and the linear prediction.
    """
    window, size, used = int(fit.window), logged.step_size, _used(logged, inputs)
    identity = torch.eye(len(fit.mean))
    steps = identity[:, : (1 + window) * size].unflatten(1, (-1, size))[..., used]
    if not window:
        present: Tensor = steps[:, 0]
        return present
    spans = [slice(end // 2 + 1, end + 1) for end in (1, *WINDOWS[1:]) if end <= window]
    pasts = [steps[:, span].mean(1) - steps[:, 0] for span in spans]
    known = identity[:, -window:].mean(1, keepdim=True)
    return torch.cat([steps[:, 0], *pasts, known, fit.to_changes[:, ~fit.replayed]], dim=1)
