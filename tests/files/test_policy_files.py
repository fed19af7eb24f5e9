"""What a policy file must pass before it is run: its checksum, and being whole in one file."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import ROOT, metric, uwcql, wait_for
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

from uwcql.protos.errors import UwcqlError
from uwcql.protos.onnx_outline_pb2 import OnnxModel
from uwcql.protos.policy_file import has_external_data, sealed
from uwcql.serving import LocalPolicy, PolicyServer
from uwcql.serving.runtime import graph
from uwcql.serving.runtime.graph import PolicyGraph
from uwcql.trainer import calibrate, estimate

STORED = ROOT / "tests/stored/version-1"


@pytest.fixture(scope="module")
def policy(stored_run_policy):
    return stored_run_policy


def with_zeroed_weights(path):
    tensors = onnx.load(path).graph.initializer
    [weights] = [tensor.raw_data for tensor in tensors if tensor.name.endswith("actor.second.weight")]
    return path.read_bytes().replace(weights, bytes(len(weights)))


def test_the_checksum_is_the_one_that_the_card_describes(policy):
    for path in (policy, calibrate(STORED / "policy.onnx", STORED / "recording", "calibrated.onnx")):
        digits = LocalPolicy(path).card.checksum
        assert hashlib.sha256(path.read_bytes().replace(digits.encode(), b"0" * 64)).hexdigest() == digits


def test_all_that_opens_a_policy_refuses_zeroed_weights(policy):
    Path("bad.onnx").write_bytes(with_zeroed_weights(policy))
    for opening in (
        lambda: LocalPolicy("bad.onnx"),
        lambda: PolicyServer("bad.onnx", port=0, metrics_port=0),
        lambda: PolicyServer(policy, shadow="bad.onnx", port=0, metrics_port=0),
        lambda: calibrate("bad.onnx", STORED / "recording"),
        lambda: estimate("bad.onnx", str(STORED / "log.csv"), steps=2),
    ):
        with pytest.raises(UwcqlError, match=r"bad.onnx is damaged.*checksum"):
            opening()
    assert "checksum" in uwcql("inspect", "bad.onnx", status=1).stderr


def test_a_reload_refuses_zeroed_weights(policy):
    with PolicyServer(shutil.copy(policy, "arm.onnx"), port=0, metrics_port=0, grace=0) as server:
        Path("arm.onnx").write_bytes(with_zeroed_weights(policy))
        wait_for(lambda: metric(server.metrics_url, "uwcql_reloads_total", outcome="refused"), seconds=10)
        assert metric(server.metrics_url, "uwcql_reloads_total", outcome="loaded") == 0


@given(st.data(), st.integers(1, 255))
def test_a_changed_byte_is_refused(policy, data, change):
    content = bytearray(policy.read_bytes())
    # With this one name misspelt, it is a sound file of the first release.
    name = content.index(b'\n  "checksum": "') + 4
    places = st.integers(0, len(content) - 1) | st.integers(name - 600, len(content) - 1)
    content[data.draw(places.filter(lambda place: not name <= place < name + len("checksum")))] ^= change
    with pytest.raises(UwcqlError):
        PolicyGraph(bytes(content), "It")


@given(st.binary(max_size=40))
def test_any_other_bytes_are_refused(content):
    with pytest.raises(UwcqlError):
        PolicyGraph(content, "It")


def test_a_file_that_was_edited_on_purpose_can_be_sealed_again(policy):
    assert PolicyGraph(sealed(with_zeroed_weights(policy)), "It").card.checksum != LocalPolicy(policy).card.checksum


def test_weights_in_another_file_are_refused():
    onnx.save(onnx.load(STORED / "policy.onnx"), "split.onnx", save_as_external_data=True, location="weights")
    for opening in (LocalPolicy, lambda path: calibrate(path, STORED / "recording")):
        with pytest.raises(UwcqlError, match="keeps tensors in another file"):
            opening("split.onnx")


def ways_to_tensors(kind, passed=()):
    """Each chain of fields that ends at a tensor, in the schema of the installed `onnx`, with up to two graphs."""
    if kind.name == "TensorProto":
        yield ()
    elif passed.count(kind.name) < (2 if kind.name == "GraphProto" else 1):
        for field in (field for field in kind.fields if field.message_type):
            yield from ((field.name, *rest) for rest in ways_to_tensors(field.message_type, (*passed, kind.name)))


def test_external_data_is_found_wherever_a_tensor_can_be():
    ways = list(ways_to_tensors(onnx.ModelProto.DESCRIPTOR))
    assert ("functions", "node", "attribute", "g", "sparse_initializer", "indices") in ways
    for way in ways:
        part = model = onnx.ModelProto()
        for name in way:
            part = getattr(part, name)
            part = part.add() if hasattr(part, "add") else part
        part.CopyFrom(numpy_helper.from_array(np.ones(2)))
        part.data_location = onnx.TensorProto.DEFAULT
        assert not has_external_data(OnnxModel.FromString(model.SerializeToString())), way
        part.data_location = onnx.TensorProto.EXTERNAL
        assert has_external_data(OnnxModel.FromString(model.SerializeToString())), way


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("Exception during initialization: std::bad_alloc")])
def test_a_lack_of_memory_is_not_called_damage(monkeypatch, error):
    def fail(content):
        raise error

    monkeypatch.setattr(graph, "open_session", fail)
    with pytest.raises(UwcqlError, match=r"^There is not enough memory to load"):
        LocalPolicy(STORED / "policy.onnx")
