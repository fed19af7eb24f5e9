"""What a run checks and says of its stated limits before it starts."""

import logging

import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Limit, ModelCard
from uwcql.protos.stated_limits import AT_MOST, MAX_MOVE, action_limits, excess, limit_text, observation_limits
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.settings.config import TrainConfig

logger = logging.getLogger(__name__)


def check_limits_can_be_kept(card: ModelCard, config: TrainConfig) -> None:
    if config.max_moves and config.history == 0:
        raise UwcqlError("To limit its moves, a policy must see its last action. Leave out --history 0.")
    if (limits := observation_limits(card)) and not config.imagined_steps:
        raise UwcqlError(
            f"{limit_text(limits[0])} limits an observation, which only imagined steps can train for, and this run "
            "would make none. Use the default recipe, or drop it: a last --config file may say `limits = []`."
        )


def note_logged_breaches(card: ModelCard, dataset: Dataset) -> None:
    """Under limits that the logged controller did not keep to, even its clone earns less than the log."""
    for limit in action_limits(card):
        actions = dataset.actions[:, limit.column - card.observation_size, None]
        if is_move := limit.kind == MAX_MOVE:
            actions = np.abs(np.diff(actions, axis=0))[dataset.stretches().ages()[1:] > 0]
        is_past = excess(Limit(kind=AT_MOST if is_move else limit.kind, value=limit.value), actions) > 0
        if is_past.any():
            logger.info("The log breaks %s in %.3g%% of its steps.", limit_text(limit), 100 * is_past.mean())
