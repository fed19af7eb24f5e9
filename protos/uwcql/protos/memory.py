"""What an episode remembers from one step to the next. Nothing else knows where the parts of a memory lie.

A memory is one row of float32: the last observation, the action that followed it, and the evidence of a fault so far.
A policy file takes it as the input `memory`, and gives the one for the following step as the output `next_memory`.

Evidence is kept of each prediction error, of which there is one for each observation and action dimension. It has three
channels for each (the error's size, how far it is too high, and how far too low), and a last one for novelty.

A policy with a history sees an observation with its past: the observation and action of each earlier step, newest
first, and then two counts, of how many of those observations and actions are known. What lies beyond a count means
nothing. Its memory ends with the past of the last observation, in which the counts include the last step.
"""

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.policy_pb2 import ModelCard
from uwcql.protos.tensors import Floats

COUNTS = 2
_CHANNELS_AN_ERROR = 3
_FLOAT_BYTES = 4
_ZERO, _ONE = np.float32(0).tobytes(), np.float32(1).tobytes()


def past_size(history: int, step_size: int) -> int:
    return history * step_size + COUNTS if history else 0


class MemoryLayout:
    """Where the parts of a policy's memory lie.

    `observation`, `action`, `evidence` and `past` are slices of a memory's last axis.
    A server keeps each memory as bytes, which are the quickest to gather into a batch, and edits them only here.
    """

    def __init__(self, card: ModelCard) -> None:
        self.history, self.errors = card.history, card.observation_size + card.action_size
        self.channels = _CHANNELS_AN_ERROR * self.errors + 1
        self.past_size = past_size(self.history, self.errors)
        self.size = self.errors + self.channels + self.past_size
        self.observation, self.action = slice(0, card.observation_size), slice(card.observation_size, self.errors)
        self.evidence = slice(self.errors, self.errors + self.channels)
        self.past = slice(self.evidence.stop, self.size)
        self.size_bytes, self.step_bytes = _FLOAT_BYTES * self.size, _FLOAT_BYTES * self.errors
        self._observation_bytes, self._past_start = _FLOAT_BYTES * card.observation_size, _FLOAT_BYTES * self.past.start

    def join(
        self, observations: Floats, actions: Floats, evidence: Floats | None = None, pasts: Floats | None = None
    ) -> Floats:
        """Memories of shape (rows, size), from their parts. Rows that `evidence` lacks, at the end, get zeros.

        `pasts` are those of `observations`.
        """
        memory = np.zeros((len(observations), self.size), np.float32)
        memory[:, self.observation], memory[:, self.action] = observations, actions
        if evidence is not None:
            memory[: len(evidence), self.evidence] = evidence
        if pasts is not None and self.history:
            memory[:, self.past] = pasts + self.one_step()
        return memory

    def one_step(self) -> Floats:
        """What a step adds to a past: 1 to each count."""
        return (np.arange(self.past_size) >= self.past_size - COUNTS).astype(np.float32)

    def next_past_places(self, has_evidence: bool = True) -> NDArray[np.int64]:
        """Where in a memory the past of the next observation lies. The oldest step is not part of it."""
        places = np.r_[: self.errors, self.past if has_evidence else slice(self.errors, self.errors + self.past_size)]
        kept: NDArray[np.int64] = np.r_[places[: self.past_size - COUNTS], places[-COUNTS:]]
        return kept if self.history else kept[:0]

    def widths(self, observation: str, action: str, evidence: str, past: str) -> dict[str, int]:
        """The width of each part that there is, in their order, under the name that is given for it."""
        parts = {observation: self.observation, action: self.action, evidence: self.evidence, past: self.past}
        return {name: part.stop - part.start for name, part in parts.items() if part.stop > part.start}

    def by_channel(self, size: float, too_high: float, too_low: float, novelty: float) -> NDArray[np.float64]:
        """A value for each channel of the evidence, from one for each kind of channel."""
        return np.repeat(np.array([size, too_high, too_low, novelty], float), [self.errors] * _CHANNELS_AN_ERROR + [1])

    def evidence_by_sensor(self, memory: Floats) -> Floats:
        """The strongest evidence against each observation dimension, in one episode's memory."""
        strongest: Floats = memory[self.evidence][:-1].reshape(_CHANNELS_AN_ERROR, -1).max(axis=0)
        return strongest[self.observation]

    def carry_evidence(self, memories: Floats, next_memories: Floats, rows: list[int]) -> Floats:
        """Give these rows of `next_memories` the evidence that they had before the step. Returns each one's level."""
        kept = next_memories[rows, self.evidence] = memories[rows, self.evidence]
        levels: Floats = kept.max(axis=1)
        return levels

    def blank(self) -> bytes:
        """The memory of an episode that has taken no step."""
        return bytes(self.size_bytes)

    def action_of(self, memory: bytes) -> Floats:
        return np.frombuffer(memory, np.float32)[self.action]

    def with_action(self, memory: bytes, action: Floats) -> bytes:
        """The same memory, with `action` in place of the one that it holds. In a blank one, it is the first known."""
        memory = memory[: self._observation_bytes] + action.tobytes() + memory[self.step_bytes :]
        return memory[:-_FLOAT_BYTES] + _ONE if self.history and memory.endswith(_ZERO) else memory

    def without_evidence(self, memory: bytes) -> bytes:
        return memory[: self.step_bytes] + bytes(self._past_start - self.step_bytes) + memory[self._past_start :]

    def after_gap(self, memory: bytes) -> bytes:
        """What still holds after a step that went unanswered: the evidence, and the action in force."""
        kept = memory[self._observation_bytes : self._past_start]
        past = bytes(self.size_bytes - self._past_start - _FLOAT_BYTES) + _ONE if self.history else b""
        return bytes(self._observation_bytes) + kept + past

    def step_of(self, memory: bytes) -> bytes:
        """A memory's observation and action, in the form that `split_steps` reads."""
        return memory[: self.step_bytes]

    def split_steps(self, steps: bytes) -> tuple[Floats, Floats]:
        """The observations and the actions of steps that were written end to end, with a row for each step."""
        rows = np.frombuffer(steps, np.float32).reshape(-1, self.errors)
        return rows[:, self.observation], rows[:, self.action]
