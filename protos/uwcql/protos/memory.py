"""What an episode remembers from one step to the next. Nothing else knows where the parts of a memory lie.

A memory is one row of float32: the last observation, the action that followed it, and the evidence of a fault so far.
A policy file takes it as the input `memory`, and gives the one for the following step as the output `next_memory`.

Evidence is kept of each prediction error, of which there is one for each observation and action dimension. It has three
channels for each (the error's size, how far it is too high, and how far too low), and a last one for novelty.
"""

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Floats

_CHANNELS_AN_ERROR = 3


class MemoryLayout:
    """`observation`, `action` and `evidence` are slices of a memory's last axis, and `step` is the first two."""

    def __init__(self, card: ModelCard) -> None:
        self.errors = card.observation_size + card.action_size
        self.channels = _CHANNELS_AN_ERROR * self.errors + 1
        self.size = self.errors + self.channels
        self.observation, self.action = slice(0, card.observation_size), slice(card.observation_size, self.errors)
        self.step, self.evidence = slice(0, self.errors), slice(self.errors, self.size)

    def join(self, observations: Floats, actions: Floats, evidence: Floats | float = 0) -> Floats:
        """Memories of shape (rows, size), from their parts."""
        memory = np.empty((len(observations), self.size), np.float32)
        memory[:, self.observation], memory[:, self.action], memory[:, self.evidence] = observations, actions, evidence
        return memory

    def widths(self, observation: str, action: str, evidence: str) -> dict[str, int]:
        """The width of each part, in their order, under the name that is given for it."""
        parts = {observation: self.observation, action: self.action, evidence: self.evidence}
        return {name: part.stop - part.start for name, part in parts.items()}

    def by_channel(self, size: float, too_high: float, too_low: float, novelty: float) -> NDArray[np.float64]:
        """A value for each channel of the evidence, from one for each kind of channel."""
        return np.repeat(np.array([size, too_high, too_low, novelty], float), [self.errors] * _CHANNELS_AN_ERROR + [1])

    def evidence_by_sensor(self, memory: Floats) -> Floats:
        """The strongest evidence against each observation dimension, in one episode's memory."""
        strongest: Floats = memory[self.evidence][:-1].reshape(_CHANNELS_AN_ERROR, -1).max(axis=0)
        return strongest[self.observation]
