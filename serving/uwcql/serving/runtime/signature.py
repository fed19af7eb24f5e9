"""The part of a model that its clients' code depends on."""

from typing import NamedTuple, Self

import numpy as np

from uwcql.client.policy import Q_OUTPUTS
from uwcql.protos.card import default_action_names
from uwcql.protos.policy_pb2 import ModelCard


class Signature(NamedTuple):
    """A model's columns, outputs and action bounds. A reload may not change them. As text, it is for error messages."""

    observations: tuple[str, ...]
    actions: tuple[str, ...]
    has_q: bool
    has_history: bool
    action_bounds: tuple[tuple[float, float], ...]

    @classmethod
    def of(cls, card: ModelCard) -> Self:
        actions = card.action_names or default_action_names(card.action_size)
        has_q = not any(name in card.absent_outputs for name in Q_OUTPUTS)
        bounds = zip(card.action_low, card.action_high, strict=False)
        return cls(tuple(card.observation_names), tuple(actions), has_q, card.history > 0, tuple(bounds))

    def __str__(self) -> str:
        observations, actions = (
            f"{len(names)} {kind} ({', '.join(names)[:300]})"
            for kind, names in (("observations", self.observations), ("actions", self.actions))
        )
        bounds = ", ".join(f"{np.float32(low)!s} to {np.float32(high)!s}" for low, high in self.action_bounds)[:300]
        history = " a history," if self.has_history else ""
        return f"{observations}, {actions} within {bounds},{history} and {'a' if self.has_q else 'no'} critic"
