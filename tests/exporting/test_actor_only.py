import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import QUICK, ROOT, point_arrays, uwcql
from numpy.testing import assert_allclose

from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy
from uwcql.trainer import export, train
from uwcql.trainer.exporting import from_run as exporting
from uwcql.trainer.runs.folder import RunFolder

STORED = ROOT / "tests/stored/version-1"
ROWS = np.float32([[850, 7], [1100, 7], [1e30, -1e30]])


def actions(path):
    return onnxruntime.InferenceSession(path).run(["action"], {"observation": ROWS})[0]


def test_it_acts_as_the_policy_does_and_is_not_served():
    served = Path(shutil.copy(STORED / "policy.onnx", ".")).read_bytes()
    assert "uwcql serve" not in uwcql("export", STORED / "finished", "--actor-only").stdout
    assert Path("policy.onnx").read_bytes() == served
    onnx.checker.check_model(model := onnx.load("actor.onnx"), full_check=True)
    assert [tensor.name for tensor in (*model.graph.input, *model.graph.output)] == ["observation", "action"]
    assert json.loads(model.metadata_props[0].value)["observation_names"] == ["level", "pressure"]
    assert_allclose(actions("actor.onnx"), LocalPolicy("policy.onnx").act(ROWS).action, rtol=1e-5)
    assert "an actor alone" in uwcql("serve", "actor.onnx", "--port", 0, "--metrics-port", 0, status=1).stderr


def test_it_fits_no_detector_and_takes_a_gaussian_actors_mean(monkeypatch):
    monkeypatch.delattr(exporting, "dynamics_of")
    run = train(point_arrays(episodes=10), **QUICK | {"algo": "cql", "steps": 2})
    assert_allclose(actions(export(run, actor_only=True)), RunFolder(run).agent().choose(ROWS), rtol=1e-4)


def test_one_that_differs_from_torch_is_not_written(monkeypatch):
    trace = exporting.trace_parts

    def trace_then_drift(parts, card):
        graphs = trace(parts, card)
        parts["actor"].agent.actor.output.bias += 0.1
        return graphs

    monkeypatch.setattr(exporting, "trace_parts", trace_then_drift)
    with pytest.raises(UwcqlError, match="differs from torch"):
        export(STORED / "finished", actor_only=True)
    assert not list(Path().iterdir())
