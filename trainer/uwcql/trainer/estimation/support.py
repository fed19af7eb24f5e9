"""Support: the share of a policy's actions that are like those in the data."""

import torch
from torch import Tensor

from uwcql.trainer.networks.actors import BehaviourModel
from uwcql.trainer.optimizers.adam import Adam

WIDTH, BATCH_SIZE, LEARNING_RATE = 128, 256, 3e-3
# The most passes over the rows, or the model would learn them by heart. A tenth are kept out of the fit, to judge on.
MAX_PASSES = 30
# An action is supported if it is likelier than this share of the logged ones.
LEAST_LIKELY = 0.05


def supported_share(
    observations: Tensor, logged: Tensor, chosen: Tensor, steps: int, generator: torch.Generator
) -> float:
    """The share of the policy's actions that a density model of the logged ones finds likely.

    `logged` are the data's actions at shuffled `observations`, and `chosen` the policy's at the first tenth of them.
    """
    judged = max(1, len(logged) // 10)
    model = BehaviourModel(observations.shape[1], logged.shape[1], WIDTH, generator)
    optimizer, steps = Adam(model, LEARNING_RATE), min(steps, MAX_PASSES * len(logged) // BATCH_SIZE)
    for step in range(steps):
        rows = torch.randint(judged, len(logged), (BATCH_SIZE,), generator=generator)
        optimizer.learning_rate.fill_(LEARNING_RATE * (1 - step / steps))
        optimizer.minimize(-model(observations[rows], logged[rows]).mean())
    with torch.no_grad():
        usual, own = (model(observations[:judged], actions[:judged]) for actions in (logged, chosen))
    return float((own >= usual.quantile(LEAST_LIKELY)).float().mean())
