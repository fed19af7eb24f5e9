"""The choice of a device and the sharing of GPUs, against stand-ins. Nothing here runs CUDA."""

import os
import subprocess
import threading
import warnings
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import tomli_w
import torch
from helpers import QUICK, wait_for

from uwcql.protos.errors import UwcqlError
from uwcql.trainer import sweep, train
from uwcql.trainer.hardware import gpus
from uwcql.trainer.hardware.cuda_graphs import WARM_UP_CALLS, GraphedUpdate
from uwcql.trainer.settings.automatic import resolve_hardware
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.sweeps import executors, placement

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def install_gpus(monkeypatch):
    """One GPU for each flag, which says whether torch has code for it."""

    def install(*works):
        def ones(*size, device=None, **options):
            if device and torch.device(device).type == "cuda" and not works[torch.device(device).index or 0]:
                raise torch.AcceleratorError(f"{NO_KERNEL}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")
            return real_ones(*size, **options)

        real_ones = torch.ones
        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(works))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(works))

    return install


@pytest.mark.parametrize(("works", "device"), [((), "cpu"), ((True,), "cuda")])
def test_auto_says_nothing_where_all_is_well(install_gpus, caplog, works, device):
    install_gpus(*works)
    assert (resolve_hardware(TrainConfig()).device, caplog.text) == (device, "")
    assert resolve_hardware(TrainConfig(device="cpu")).device == "cpu"


def test_a_gpu_that_torch_cannot_run_is_left_or_refused(install_gpus, caplog):
    install_gpus(False)
    assert resolve_hardware(TrainConfig()) == resolve_hardware(TrainConfig(device="cpu"))
    assert NO_KERNEL in caplog.text
    with pytest.raises(UwcqlError, match=f"{NO_KERNEL}.*--device cpu"):
        resolve_hardware(TrainConfig(device="cuda"))


def test_an_old_driver_is_named(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old", stacklevel=1))
    assert resolve_hardware(TrainConfig()).device == "cpu"
    assert "The driver is too old" in caplog.text
    with pytest.raises(UwcqlError, match="The driver is too old"):
        resolve_hardware(TrainConfig(device="cuda"))


def test_a_gpus_run_does_not_resume_where_torch_cannot_run_it(install_gpus, point_file):
    settings = train(point_file, out="run", device="cpu", **QUICK) / "config.toml"
    settings.write_text(settings.read_text().replace('device = "cpu"', 'device = "cuda"'))
    install_gpus(False)
    with pytest.raises(UwcqlError, match=f"{NO_KERNEL}.*start a new run"):
        train(out="run", resume=True)


def test_an_update_is_captured_once_after_warming_up_and_then_replayed(monkeypatch):
    cuda = MagicMock()
    monkeypatch.setattr(torch, "cuda", cuda)
    update = GraphedUpdate(str)
    for _ in range(WARM_UP_CALLS + 2):
        update("kind")
    assert (cuda.graph.call_count, cuda.CUDAGraph().replay.call_count) == (1, 2)


@pytest.fixture
def first_wave(monkeypatch):
    """Runs a sweep on 6 cores, with processes that only wait, and returns the GPU of each that started at once."""

    def run(expected, workers=None, **plan):
        seen, release = [], threading.Event()

        def start(command, env=None, **options):
            def communicate(job):
                seen.append((env or os.environ).get("CUDA_VISIBLE_DEVICES", "all"))
                release.wait()
                return "", ""

            return MagicMock(communicate=communicate, returncode=1)

        monkeypatch.setattr(subprocess, "Popen", start)
        Path("plan.toml").write_text(tomli_w.dumps({"datasets": "some/id-v0", "seeds": list(range(8))} | plan))
        thread = threading.Thread(target=sweep, args=["plan.toml"], kwargs={"workers": workers})
        thread.start()
        try:
            wait_for(lambda: len(seen) >= expected, seconds=10)
            thread.join(0.2)  # time for one too many to start
            return sorted(seen)
        finally:
            release.set()
            thread.join()

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(executors, "cores", lambda: 6)
    monkeypatch.setattr(placement, "_survey", gpus.survey)  # in this process, which has the stand-ins
    monkeypatch.setattr("uwcql.trainer.sweeps.running.write_curves", MagicMock())
    return run


@pytest.mark.parametrize(
    ("works", "workers", "plan", "seen"),
    [
        ((True,), None, {}, ["0"]),
        ((True, False, True), None, {}, ["0", "2"]),
        ((True, True), None, {"settings": {"device": "cuda"}}, ["0", "1"]),
        ((True, True), 4, {}, ["0", "0", "1", "1"]),
        ((True, True), 1, {}, ["0"]),
        ((True, True), None, {"settings": {"device": "cpu"}}, ["all"] * 6),
        ((True, True), None, {"variants": {"a": {"device": "cpu"}, "b": {}}}, ["0", "1"] + ["all"] * 4),
        ((False,), None, {}, [""] * 6),
        ((), 3, {}, [""] * 3),
    ],
)
def test_a_sweep_gives_each_gpu_one_run(install_gpus, first_wave, caplog, works, workers, plan, seen):
    install_gpus(*works)
    assert first_wave(len(seen), workers, **plan) == seen
    assert (NO_KERNEL in caplog.text) == (False in works)


@pytest.mark.parametrize("names", [["5", "3", "7"], ["GPU-aa", "GPU-bb", "GPU-cc"]])
def test_a_sweep_keeps_to_the_visible_gpus(install_gpus, first_wave, monkeypatch, names):
    install_gpus(True, False, True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(names))
    assert first_wave(2) == names[::2]


def test_a_run_that_started_on_the_cpu_holds_no_gpu(install_gpus, first_wave):
    install_gpus(True)
    started = Path("sweeps/plan/runs/some/id-v0/uwcql/seed-0")
    started.mkdir(parents=True)
    (started / "config.toml").write_text('device = "cpu"')
    Path("sweeps/plan/.uwcql-sweep").touch()
    assert first_wave(2) == ["0", "all"]


def test_the_real_survey_finds_nothing_where_gpus_are_hidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert placement._survey() == []
