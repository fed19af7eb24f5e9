import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import ROOT, point_arrays, uwcql, write_hdf5
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from uwcql.protos.errors import UwcqlError
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.serving import LocalPolicy
from uwcql.serving.runtime.graph import open_session
from uwcql.trainer import calibrate, export, train
from uwcql.trainer.data.readers.recordings import RecordedSteps
from uwcql.trainer.detector import calibration
from uwcql.trainer.detector.evidence import Evidence
from uwcql.trainer.detector.monitor import evidence_graph
from uwcql.trainer.detector.scratch import by_columns
from uwcql.trainer.exporting import recalibrating as calibrating
from uwcql.trainer.graphs.composing import as_model

STORED = ROOT / "tests/stored/version-1"


@pytest.fixture(autouse=True)
def _policy(_own_folder):
    shutil.copy(STORED / "policy.onnx", ".")


def record(path, steps, seed=0, drag=0, save=np.savez):
    """An episode of `Point` for the stored policy. It gives the observations."""
    rng = np.random.default_rng(seed)
    levels = rng.uniform(975, 1025, steps + 1)
    observations = np.column_stack([levels, np.full(steps + 1, 7)]).astype("f4")
    Path(path).parent.mkdir(exist_ok=True)
    actions = 50 + np.diff(levels)[:, None] - drag
    save(path, observations=observations, actions=actions, observation_names=["level", "pressure"])
    return observations


def rows_used(path):
    return LocalPolicy(path).card.uncertainty.calibration_rows


def test_recordings_with_an_alarm_are_skipped_and_counted(caplog):
    for seed in range(3):
        record(f"seen/{seed}.npz", 100, seed)
    healthy = calibrate("policy.onnx", "seen", "healthy.onnx")
    for seed in range(2):
        record(f"seen/{seed}-alarm.npz", 100, seed, drag=20)
    assert calibrate("policy.onnx", "seen").read_bytes() == healthy.read_bytes()
    assert "Skipping 2 of 5 recordings" in caplog.text


@pytest.mark.parametrize("source", ["seen", "seen/one-alarm.npz"])
def test_alarms_alone_calibrate_only_if_they_are_said_to_be_false(source):
    record("seen/one-alarm.npz", 100)
    with pytest.raises(UwcqlError, match=r"alarm was on in every episode.*--include-alarms"):
        calibrate("policy.onnx", source)
    uwcql("calibrate", "policy.onnx", source, "--include-alarms")
    assert rows_used("policy-calibrated.onnx") == 100


def test_one_recording_can_be_named():
    record("seen/one.npz", 100)
    record("seen/two.npz", 50)
    assert rows_used(calibrate("policy.onnx", "seen/two.npz")) == 50


def test_a_lack_of_memory_is_not_called_damage(monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(zipfile.ZipExtFile, "read", fail)
    with pytest.raises(MemoryError):
        calibrate("policy.onnx", STORED / "recording")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"observations": [[1, 7], [2, 7], [np.nan, 7]]}, "observations has nan at row 2, column 0"),
        ({"observations": [[1, 7], [2, 7]]}, r"shapes \(2, 2\) and \(2, 1\)"),
        ({"actions": [50, 50]}, r"shape \(2,\)"),
        ({"actions": np.array([[50], [None]])}, "pickled"),
    ],
)
def test_a_bad_recording_is_named(arrays, cause):
    Path("seen").mkdir()
    sound = {"observations": [[1, 7]] * 3, "actions": [[50]] * 2, "observation_names": ["level", "pressure"]}
    np.savez("seen/bad.npz", **sound | arrays)
    with pytest.raises(UwcqlError, match=f"bad.npz is not an episode.*{cause}"):
        calibrate("policy.onnx", "seen")


def test_a_changed_byte_in_a_long_recording_is_noticed():
    values = record("seen/one.npz", 5000)[2500].tobytes()
    Path("seen/one.npz").write_bytes(Path("seen/one.npz").read_bytes().replace(values, bytes(len(values))))
    with pytest.raises(UwcqlError, match="CRC"):
        calibrate("policy.onnx", "seen")


def test_recordings_beyond_the_cap_are_not_read(monkeypatch):
    monkeypatch.setattr(calibrating, "MAX_STEPS", 100)
    record("seen/short.npz", 80)
    record("seen/too-long.npz", 200, drag=np.nan)
    assert rows_used(calibrate("policy.onnx", "seen")) == 80


def test_an_endless_episode_gives_its_end(monkeypatch):
    monkeypatch.setattr(calibrating, "MAX_STEPS", 100)
    observations = record("seen/endless.npz", 1000)
    means = LocalPolicy(calibrate("policy.onnx", "seen")).card.calibration.observation_means
    assert_allclose(means, observations[-100:].mean(0, np.float64), rtol=1e-6)


def test_memory_does_not_grow_with_the_steps():
    sensors, rng = 100, np.random.default_rng(0)
    arrays = point_arrays(episodes=20) | {
        name: rng.normal(size=(400, sensors)) for name in ("observations", "next_observations")
    }
    policy = export(train(arrays, steps=2, dynamics_steps=2, critic_width=16, actor_width=16, threads=1), "wide.onnx")
    names, peaks = LocalPolicy(policy).card.observation_names[:], []
    for files, steps in ((1, 4000), (1, 24_000), (240, 100)):
        (folder := Path(f"{files}-{steps}")).mkdir()
        for index in range(files):
            observations, actions = rng.normal(size=(steps + 1, sensors)).astype("f4"), np.full((steps, 1), 50, "f4")
            np.savez(folder / str(index), observations=observations, actions=actions, observation_names=names)
        tracemalloc.start()
        calibrate(policy, folder)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert max(peaks) - peaks[0] < 20_000 * sensors * 4 / 2  # half of what the further observations alone would take


@pytest.mark.parametrize("values", [10, 70, 640, calibration.PIECE_VALUES])
def test_pieces_of_any_size_give_what_the_first_release_gave_in_one(monkeypatch, values):
    monkeypatch.setattr(calibration, "PIECE_VALUES", values)
    arrays = point_arrays(episodes=20)
    arrays["terminals"][19::40] = True
    arrays["observations"][31, 0] = arrays["next_observations"][[30, 59], 0] = -123_456.5
    arrays["actions"] *= 0.9
    path = calibrate("policy.onnx", write_hdf5("falls.h5", arrays))
    tail = LocalPolicy(path).card.calibration
    assert_allclose([tail.tail_rate, tail.tail_scale, *tail.observation_means], [8 / 307, 0.62632, 1054.025, 7], 1e-3)
    [offsets] = [tensor for tensor in onnx.load(path).graph.initializer if tensor.name == "monitor/offsets"]
    assert_allclose(onnx.numpy_helper.to_array(offsets)[[0, 3, 5, 9]], [-9.9654, -0.99742, 0.99746, -2.48], 1e-3)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 9), st.integers(1, 9))
def test_columns_come_back_as_the_rows_went_in(tmp_path_factory, rows, columns, height, width):
    table = np.arange(rows * columns, dtype="f4").reshape(rows, columns)
    pieces = (table[start : start + height] for start in range(0, rows, height))
    assert_array_equal(np.hstack([*by_columns(pieces, rows, width, tmp_path_factory.getbasetemp())]), table)


def test_what_leads_to_a_fall_is_left_out_of_the_means():
    arrays = point_arrays(episodes=4)
    arrays["terminals"][19] = True
    card = LocalPolicy(calibrate("policy.onnx", write_hdf5("fall.h5", arrays))).card
    healthy = np.delete(arrays["next_observations"], range(10, 20), axis=0)
    assert_allclose(card.calibration.observation_means, healthy.mean(0), rtol=1e-5)


@given(st.lists(st.booleans(), max_size=40), st.integers(1, 9), st.integers(0, 99))
def test_evidence_in_pieces_is_what_the_graph_gathers_step_by_step(starts, rows, seed):
    rng, starts = np.random.default_rng(seed), np.array([True, *starts])
    scores, means = rng.normal(0, 5, (len(starts), 3)).astype("f4"), rng.random(7, "f4")
    layout = MemoryLayout(ModelCard(observation_size=1, action_size=1))
    session, stepped = open_session(as_model(evidence_graph(layout, means, np.ones(7))).SerializeToString()), []
    for row, is_start in zip(scores[:, None], starts, strict=True):
        previous = np.zeros((1, 7), "f4") if is_start else stepped[-1]
        inputs = {"surprise": row[:, :2], "remembered_novelty": row[:, 2:], "previous_evidence": previous}
        stepped += session.run(None, inputs)
    evidence = Evidence(layout, means)
    pieces = [evidence.running(scores[at : at + rows], starts[at : at + rows]) for at in range(0, len(starts), rows)]
    assert_allclose(np.concatenate(pieces), np.concatenate(stepped), atol=1e-6)


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 12)), min_size=1, max_size=4), st.integers(1, 9))
def test_pieces_of_recordings_hold_the_wanted_steps(tmp_path_factory, sizes, rows):
    def by_column(path, **arrays):
        np.savez(path, **{name: np.asfortranarray(array) for name, array in arrays.items()})

    folder, ends, savers = tmp_path_factory.mktemp("seen"), [], (np.savez, np.savez_compressed, by_column)
    lengths, files = np.min(sizes, axis=1), [f"{index}.npz" for index in range(len(sizes))]
    for index, (steps, _) in enumerate(sizes):
        observations = record(folder / files[index], steps, index, save=savers[index % 3])[:, ::-1]
        ends.append(np.hstack([observations[:-1], observations[1:]])[steps - lengths[index] :])
    card = ModelCard(observation_names=["pressure", "level"], action_size=1)
    wanted = np.random.default_rng(rows).random(lengths.sum()) < 0.7
    pieces = list(RecordedSteps("seen", folder, files, lengths, card).pieces(wanted, rows))
    assert all(0 < len(piece.actions) <= rows for piece in pieces)
    read = np.vstack([np.zeros((0, 5)), *map(np.hstack, pieces)])
    assert_array_equal(read[:, [0, 1, 3, 4]], np.concatenate(ends)[wanted])
    assert_allclose(read[:, 2], 50 + read[:, 4] - read[:, 1], atol=1e-3)
