"""CQL's `logsumexp_a Q(s, a) - Q(s, a_data)`, with a backward pass through one sampled action for each row."""

import torch
from torch import Generator, Tensor

from uwcql.trainer.algorithms import losses
from uwcql.trainer.algorithms.batch import Batch
from uwcql.trainer.networks.critics import Critics


def values_and_gaps(
    critics: Critics, batch: Batch, samples: Tensor, log_densities: Tensor, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Q of the logged actions, as (critics, rows), and how far a rival's Q lies above it, as (critics, penalized rows).

    Each critic draws a row's rival from its samples, by their share of the logsumexp. So a gap is not the penalty's
    value, but on average it has the penalty's gradient.

    Args:
        samples: (penalized rows, count, action size), actions to try in the batch's first rows.
        log_densities: (penalized rows, count), of the distribution that they were drawn from.
    """
    rows, penalized = len(batch.actions), len(samples)
    states = batch.observations[:penalized]
    with torch.no_grad():
        logits = critics.of_samples(states, samples) - log_densities
        drawn = losses.softmax_draw(logits, torch.empty_like(logits).uniform_(generator=generator))
        rivals = samples[torch.arange(penalized, device=samples.device), drawn]  # (critics, penalized, action)

    observations = torch.cat([batch.observations, states]).expand(critics.members, -1, -1)
    actions = torch.cat([batch.actions.expand(critics.members, -1, -1), rivals], dim=1)
    values, rival_values = critics(observations, actions).split([rows, penalized], dim=1)
    return values, rival_values - values[:, :penalized]
