"""Which run a bare `export`, `report` or `train --resume` takes."""

import shutil
from pathlib import Path

import psutil
import pytest
from helpers import QUICK, ROOT, point_arrays, write_hdf5

from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy
from uwcql.support.defaults import SWEEP_MARKER
from uwcql.trainer import export, train
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.training.loop import TrainingLoop

STORED = ROOT / "tests/stored/version-1"


def trained(out, **settings):
    return train(write_hdf5("point.h5", point_arrays(episodes=10)), out=out, **QUICK | {"steps": 2} | settings)


def newest():
    return str(RunFolder.newest().path)


@pytest.mark.parametrize("out", ["runs/tank/seed1", "elsewhere/tank"])
def test_export_takes_the_run_just_trained(out):
    trained("runs/older")
    trained(out, seed=1)
    assert LocalPolicy(export()).card.training.seed == 1
    assert train(resume=True) == Path(out)
    later = trained(None)
    assert newest() == str(later)


def test_a_run_that_was_stopped_is_the_newest(monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    trained("runs/older")
    monkeypatch.setattr(TrainingLoop, "run", stop)
    with pytest.raises(KeyboardInterrupt):
        trained("elsewhere")
    assert newest() == "elsewhere"


def test_resuming_makes_a_finished_run_the_newest():
    trained("runs/first")
    trained("runs/second")
    train(out="runs/first", resume=True)
    assert newest() == "runs/first"


def test_nested_runs_of_the_first_release_are_found():
    for folder in ("runs/older", "runs/tank/seed1"):
        shutil.copytree(STORED / "finished", folder, copy_function=shutil.copy)
    assert newest() == "runs/tank/seed1"


def test_copying_an_older_run_does_not_make_it_the_newest():
    trained("runs/older")
    trained("runs/newer")
    shutil.copytree("runs/older", "runs/backup", copy_function=shutil.copy)
    shutil.copytree(STORED / "finished", "runs/stored", copy_function=shutil.copy)
    assert newest() == "runs/newer"


def test_a_run_that_was_trained_from_another_folder_is_found(monkeypatch, tmp_path):
    trained("elsewhere")
    Path("other").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("other")
        trained(tmp_path / "runs/tank/seed1")
    assert newest() == "runs/tank/seed1"


@pytest.mark.parametrize("sweep", ["sweeps/plan", "runs/plan", "runs"])
def test_a_sweeps_runs_are_never_the_newest(sweep):
    trained("runs/tank/mine")
    Path(sweep).mkdir(parents=True, exist_ok=True)
    Path(sweep, SWEEP_MARKER).touch()
    trained(f"{sweep}/runs/point/uwcql/seed-0")
    assert newest() == "runs/tank/mine"


def test_a_run_that_is_gone_is_not_silently_replaced_by_an_older_one(caplog):
    trained("runs/older")
    shutil.rmtree(trained("runs/deleted"))
    assert newest() == "runs/older"
    assert "runs/deleted, is no longer there" in caplog.text
    shutil.rmtree(trained("unmounted"))
    with pytest.raises(UwcqlError, match=r"unmounted, is no longer there.*such as runs/older"):
        export()


def test_training_goes_on_where_the_note_cannot_be_written(caplog):
    Path("runs").touch()
    assert RunFolder(trained("elsewhere")).exists()
    assert "name elsewhere to export or resume it" in caplog.text


def test_a_resumed_checkpoint_is_not_mapped_when_it_is_replaced(monkeypatch, tmp_path):
    """Windows refuses to replace a file that is mapped or open."""
    save, held = RunFolder.save, []

    def look_and_save(run, checkpoint):
        process = psutil.Process()
        held.append([each.path for each in process.memory_maps() + process.open_files() if "safetensors" in each.path])
        save(run, checkpoint)

    monkeypatch.setattr(RunFolder, "save", look_and_save)
    train(STORED / "log.csv", out=shutil.copytree(STORED / "stopped", "stopped"), resume=True)
    assert held
    assert not [path for paths in held for path in paths if path.startswith(str(tmp_path))]
