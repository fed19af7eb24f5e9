"""`export` and `calibrate` destroy no file that was at `--out`."""

import hashlib
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, metric, wait_for

from uwcql.serving import LocalPolicy, PolicyServer
from uwcql.trainer import calibrate, export

STORED = ROOT / "tests/stored/version-1"


@pytest.fixture(params=["export", "calibrate"])
def write(request, tmp_path_factory):
    if request.param == "export":
        run = shutil.copytree(STORED / "finished", tmp_path_factory.mktemp("stored") / "run")  # export writes in it
        return lambda out: export(run, out)
    return lambda out: calibrate(STORED / "policy.onnx", STORED / "recording", out)


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def kept_name(stem, content):
    return f"{stem}-{hashlib.sha256(content).hexdigest()[:12]}.onnx"


def test_another_file_is_kept_under_its_version_and_an_equal_one_is_not(write, caplog):
    Path("policy.onnx").write_bytes(b"someone's model")
    new = write("policy.onnx").read_bytes()
    kept = kept_name("policy", b"someone's model")
    assert f"kept as {kept}" in caplog.text
    write("policy.onnx")
    assert contents() == {"policy.onnx": new, kept: b"someone's model"}


def test_a_kept_file_takes_the_place_of_no_other():
    Path("policy.onnx").write_bytes(b"first")
    Path(kept_name("policy", b"first")).write_bytes(b"edited since")
    calibrate(STORED / "policy.onnx", STORED / "recording", "policy.onnx")
    assert {b"first", b"edited since"} < set(contents().values())


def test_a_link_is_replaced_and_its_target_is_left(write):
    Path("archived.onnx").write_bytes(b"archived")
    Path("policy.onnx").symlink_to("archived.onnx")
    new = write("policy.onnx").read_bytes()
    assert contents() == {"policy.onnx": new, "archived.onnx": b"archived"}


def test_a_live_server_takes_the_new_file_and_the_calibrated_one_survives():
    calibrated = LocalPolicy(calibrate(STORED / "policy.onnx", STORED / "recording", "policy.onnx"))
    shutil.copytree(STORED / "finished", "runs/plant")
    with PolicyServer("policy.onnx", port=0, metrics_port=0, grace=0) as server:
        export()
        wait_for(lambda: metric(server.metrics_url, "uwcql_reloads_total", outcome="loaded") == 1)
        assert metric(server.metrics_url, "uwcql_reloads_total", outcome="refused") == 0
    assert LocalPolicy(f"policy-{calibrated.model.version}.onnx").card == calibrated.card
