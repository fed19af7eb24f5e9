import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, needs
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_equal

from uwcql.client import PolicyClient, Step
from uwcql.client.wire import Replies, read_step
from uwcql.protos import packed_pb2, policy_pb2


def test_the_generated_code_is_not_stale():
    sources = sorted((ROOT / "protos").rglob("*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/protos", "--python_out=.", "--pyi_out=."]
    subprocess.run([*protoc, *sources], check=True)
    generated = list(Path("uwcql/protos").iterdir())
    assert len(generated) == 2 * len(sources) == 8
    for path in generated:
        assert path.read_text() == (ROOT / "protos" / path).read_text(), "run `make protos`"


@needs("buf")
def test_buf_lint_passes():
    result = subprocess.run(["buf", "lint"], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_a_packed_request_is_the_public_one():
    episode = PolicyClient(model="arm").episode()
    episode.reset([4])
    episode.clear_alarm([5])
    request = episode._new_step(np.float32([[1, 2]]), [3], [[6]]).content + episode._opening()
    assert policy_pb2.EpisodeRequest.FromString(request) == policy_pb2.EpisodeRequest(
        observation={"shape": [1, 2], "values": [1, 2]},
        applied_action={"shape": [1, 1], "values": [6]},
        lanes=[3], ended_lanes=[4], cleared_lanes=[5], model="arm", resumption={}, expected={},
    )  # fmt: skip


@pytest.mark.parametrize("kind", ["Act", "Episode", "Score"])
def test_each_public_field_has_its_number_in_the_packed_message(kind):
    for side in ("Request", "Response"):
        public, packed = (
            {(field.name, field.number) for field in message.DESCRIPTOR.fields}
            for message in (getattr(policy_pb2, kind + side), getattr(packed_pb2, f"Packed{side}"))
        )
        assert public <= packed


@given(st.lists(st.booleans(), min_size=1, max_size=6), st.integers(0, 5), st.booleans(), st.booleans())
def test_any_part_of_a_batch_reaches_both_kinds_of_reader(alarms, start, is_batch, has_q):
    rows, start = len(alarms), start % len(alarms)
    scores = list(np.arange(5 * rows, dtype="f4").reshape(5, rows))
    scores[:2] = scores[:2] if has_q else (None, None)
    suspects = [("knee", "hip") * alarm for alarm in alarms]
    step = Step(np.arange(2 * rows, dtype="f4").reshape(rows, 2), *scores, np.array(alarms), np.array(alarms), suspects)
    reply = Replies(step, "abc").encode(start, rows - start if is_batch else 1, is_batch)
    expected = step.row(slice(start, None) if is_batch else start)
    assert_equal(tuple(read_step(packed_pb2.PackedResponse.FromString(reply).decisions)), tuple(expected))
    public = policy_pb2.EpisodeResponse.FromString(reply)
    assert (public.model_version, public.decisions.action.shape) == ("abc", list(expected.action.shape) * is_batch)
    assert public.decisions.action.values == expected.action.ravel().tolist()
    assert public.decisions.uncertainty == expected.uncertainty.ravel().tolist()
