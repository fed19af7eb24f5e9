"""What the recorder saves, and how it bears many short episodes, a slow disk and a full one."""

import json
import subprocess
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
from driving import drive
from helpers import serving

from uwcql.client import PolicyClient
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.serving import PolicyServer
from uwcql.serving.engine import recording

ROW = [1000.0, 7.0]


def run_short_episodes(address, count):
    with PolicyClient(address, timeout=30) as client, client.episode() as episode:
        episode.act([ROW] * count), episode.act([ROW] * count)


def slow_down(monkeypatch, wait):
    write = recording.Recorder._write
    monkeypatch.setattr(recording.Recorder, "_write", lambda *arguments: (wait(), write(*arguments))[1])


def test_a_backlog_is_saved_within_the_grace_period(tiny_policy, monkeypatch):
    monkeypatch.setattr(recording, "LAST_SECONDS", 0)
    with PolicyServer(tiny_policy, port=0, metrics_port=0, record="seen") as server:
        run_short_episodes(server.address, 2000)
    assert (len(list(Path("seen").iterdir())), server.unsaved_recordings()) == (2000, 0)


def test_a_slow_disk_does_not_outlast_the_grace_period_and_the_loss_is_told(tiny_policy, monkeypatch, caplog):
    monkeypatch.setattr(recording, "LAST_SECONDS", 0.1)
    slow_down(monkeypatch, lambda: time.sleep(0.2))
    with PolicyServer(tiny_policy, port=0, metrics_port=0, record="seen", grace=0.5) as server:
        run_short_episodes(server.address, 500)  # which would take 100 s
    saved = len(list(Path("seen").iterdir()))
    assert 0 < saved < 50
    assert [record.episodes for record in caplog.records if record.message == "recordings lost"] == [500 - saved]


def test_a_server_that_lost_recordings_says_so_and_exits_with_1(tiny_policy):
    with serving(tiny_policy, "--record", "seen", stderr=subprocess.PIPE) as server:
        Path("seen").rmdir()
        Path("seen").touch()
        run_short_episodes(server.address, 300)
        server.terminate()
        log = [json.loads(line) for line in server.communicate(timeout=30)[1].splitlines()]
    errors = [(entry["event"], entry.get("episodes")) for entry in log if entry["level"] == "error"]
    assert (server.returncode, errors) == (1, [("episode not recorded", None), ("recordings lost", 300)])


def test_short_episodes_keep_to_the_memory_limit(monkeypatch):
    disk, limit = threading.Event(), 2**20
    monkeypatch.setattr(recording, "MAX_WAITING_BYTES", limit)
    monkeypatch.setattr(recording, "LAST_SECONDS", 0)
    slow_down(monkeypatch, lambda: disk.wait(60))
    layout = MemoryLayout(ModelCard(observation_size=2, action_size=1))
    recorder, memory = recording.Recorder(Path("seen"), ["a", "b"], layout), layout.blank()
    recorder.save(layout.step_of(memory) * 2, False)
    time.sleep(0.5)  # for the writer's imports
    tracemalloc.start()
    try:
        for _ in range(30_000):
            episode = recorder.start()
            episode.add(b"", memory, False), episode.add(memory, memory, False), episode.end()
        assert limit / 2 < tracemalloc.get_traced_memory()[0] < limit
    finally:
        tracemalloc.stop()
        disk.set()
        recorder.close()
    assert len(list(Path("seen").iterdir())) + recorder.unsaved() == 30_001


def test_a_recording_holds_what_was_applied_and_a_long_one_comes_in_parts(tiny_policy, monkeypatch):
    monkeypatch.setattr(recording, "STEPS_PER_FILE", 4)
    with (
        PolicyServer(tiny_policy, port=0, metrics_port=0, record="seen") as server,
        PolicyClient(server.address) as client,
    ):
        client.act([1000, 7])
        with client.episode() as episode:
            drive(episode, 7, 1000, lever=lambda index: 50 + index, tell=True)
    parts = [dict(np.load(path)) for path in sorted(Path("seen").iterdir())]
    assert [part["actions"].ravel().tolist() for part in parts] == [[50, 51, 52, 53], [54, 55]]
    assert [part["observations"][:, 0].tolist() for part in parts] == [
        [1000, 1000, 1001, 1003, 1006],
        [1006, 1010, 1015],
    ]
