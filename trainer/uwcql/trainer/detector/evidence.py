"""The evidence that a server would gather along episodes, worked out a piece at a time."""

import numpy as np

from uwcql.protos.memory import MemoryLayout
from uwcql.protos.tensors import Flags, Floats
from uwcql.serving.runtime.graph import open_session
from uwcql.trainer.detector.monitor import RATE, evidence_graph, kept_shares
from uwcql.trainer.graphs.composing import as_model


class Evidence:
    """The running average of each channel less its entry in `means`, not yet scaled.

    The methods take `scores` (rows, errors + 1), each step's surprise and then its novelty, and give (rows, channels).
    """

    def __init__(self, layout: MemoryLayout, means: Floats, rate: float = RATE) -> None:
        graph = evidence_graph(layout, means, np.ones_like(means), rate)
        self._session = open_session(as_model(graph).SerializeToString())
        self._kept_shares = kept_shares(layout, rate).astype(np.float32)
        self._last = np.zeros(len(means), np.float32)

    def alone(self, scores: Floats) -> Floats:
        """What each step would add to the evidence."""
        nothing = np.zeros((len(scores), len(self._last)), np.float32)
        inputs = {"surprise": scores[:, :-1], "remembered_novelty": scores[:, -1:], "previous_evidence": nothing}
        added: Floats = self._session.run(None, inputs)[0]
        return added

    def running(self, scores: Floats, starts: Flags) -> Floats:
        """The evidence after each step. It carries on from the last call, and from 0 at the flagged `starts`."""
        evidence = self.alone(scores)
        for row, is_start in zip(evidence, starts.tolist(), strict=True):
            if not is_start:
                row += self._kept_shares * self._last
            self._last = row
        return evidence
