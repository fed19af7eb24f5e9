"""Runs on a real GPU. Without one, every test here is skipped."""

import signal

import pytest
import torch
from helpers import MODELLED
from torch.testing import assert_close

from uwcql.trainer import train
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.training.learner import Learner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("history", [0, 3])
def test_a_stopped_cuda_run_resumes_to_the_same_weights(point_file, monkeypatch, history):
    settings = MODELLED | {"device": "cuda", "history": history}
    unbroken, prepare = train(point_file, out="unbroken", **settings), Learner.prepare

    def stopping(learner, step):
        if step == 25:
            signal.raise_signal(signal.SIGINT)
        return prepare(learner, step)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "prepare", stopping)
        with pytest.raises(KeyboardInterrupt, match="step 25"):
            train(point_file, out="stopped", **settings)
    resumed = train(out="stopped", resume=True)
    assert_close(*(RunFolder(run).checkpoint().tensors for run in (resumed, unbroken)), rtol=0, atol=0)
