"""The evidence that a server would gather along episodes, worked out a piece at a time."""

import numpy as np

from uwcql.protos.tensors import Flags, Floats
from uwcql.serving.runtime.graph import open_session
from uwcql.trainer.detector.monitor import RATE, evidence_model, kept_shares


class Evidence:
    """Of each channel less its mean, not yet scaled. A row of `scores` is a step's surprise, and then its novelty."""

    def __init__(self, means: Floats, rate: float = RATE) -> None:
        self._session = open_session(evidence_model(means, np.ones_like(means), rate).SerializeToString())
        self._kept_shares = kept_shares(len(means), rate).astype(np.float32)
        self._last = np.zeros(len(means), np.float32)

    def alone(self, scores: Floats) -> Floats:
        """What each step adds."""
        nothing = np.zeros((len(scores), len(self._last)), np.float32)
        inputs = {"surprise": scores[:, :-1], "remembered_novelty": scores[:, -1:], "previous_evidence": nothing}
        added: Floats = self._session.run(None, inputs)[0]
        return added

    def running(self, scores: Floats, starts: Flags) -> Floats:
        """It goes on from the piece before, but for the steps that start an episode."""
        evidence = self.alone(scores)
        for row, is_start in zip(evidence, starts.tolist(), strict=True):
            if not is_start:
                row += self._kept_shares * self._last
            self._last = row
        return evidence
