import os

# Idle threads of torch and of numpy's BLAS would spin on the core that another test needs. Both read this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import gc
import shutil
import signal

import pytest
from filelock import FileLock
from helpers import LEARNING, QUICK, ROOT, point_arrays, write_hdf5
from hypothesis import settings

from uwcql import trainer  # its functions import torch only when a fixture asks for one
from uwcql.client import PolicyClient
from uwcql.serving import PolicyServer

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure():
    """A shell starts background jobs with SIGINT ignored. Our child processes would inherit that, but not a handler."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.set_threshold(50_000)  # by default, much of the time to import torch and to export goes to finding no garbage


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _offline(tmp_path_factory):
    """Keep the tests away from the user's datasets and from the network. Child processes inherit this."""
    os.environ["MINARI_DATASETS_PATH"] = str(tmp_path_factory.mktemp("minari"))
    os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("hub"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.chdir(tmp_path_factory.mktemp("working"))  # training notes its run in the working folder


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, pytestconfig):
    """`made_once(name, make)` is the path that `make(folder)` gives. xdist's workers share it, so never change it."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if hasattr(pytestconfig, "workerinput") else base) / "shared"
    shared.mkdir(exist_ok=True)

    def made(name, make):
        folder, note = shared / name, shared / f"{name}.path"
        with FileLock(shared / f"{name}.lock"):
            if not note.exists():
                shutil.rmtree(folder, ignore_errors=True)  # what a failed try left
                folder.mkdir()
                note.write_text(str(make(folder).relative_to(folder)))
            return folder / note.read_text()

    return made


@pytest.fixture(scope="session")
def point_file(made_once):
    return made_once("data", lambda folder: write_hdf5(folder / "point.hdf5", point_arrays()))


@pytest.fixture(scope="session")
def point_run(made_once, point_file):
    settings = LEARNING | {"steps": 1500, "imagined_share": 0.1, "dynamics_steps": 200, "calibration_steps": 20_000}
    return made_once("point-run", lambda folder: trainer.train(point_file, out=folder, env="Point-v0", **settings))


@pytest.fixture(scope="session")
def point_policy(made_once, point_run):
    return made_once("policy", lambda folder: trainer.export(point_run, folder / "point.onnx"))


@pytest.fixture(scope="session")
def other_point_policy(made_once, point_file):
    """It fits the same clients, and acts differently."""

    def make(folder):
        run = trainer.train(point_file, out=folder / "run", env="Point-v0", **QUICK)
        return trainer.export(run, folder / "other.onnx")

    return made_once("other", make)


@pytest.fixture(scope="session")
def unplaced_point_policy(made_once, point_file):
    """It names no environment."""

    def make(folder):
        return trainer.export(trainer.train(point_file, out=folder / "run", **QUICK), folder / "unplaced.onnx")

    return made_once("unplaced", make)


@pytest.fixture(scope="session")
def hopper_policy(made_once):
    def make(folder):
        dataset = trainer.collect("random", folder / "data", env="Hopper-v5", episodes=40)
        return trainer.export(trainer.train(dataset, out=folder / "run", **QUICK), folder / "hopper.onnx")

    return made_once("hopper", make)


@pytest.fixture(scope="session")
def stored_run_policy(made_once):
    """Today's export of the finished run that the first release stored."""
    run = ROOT / "tests/stored/version-1/finished"
    return made_once(
        "stored", lambda folder: trainer.export(shutil.copytree(run, folder / "run"), folder / "policy.onnx")
    )


@pytest.fixture
def brake(tmp_path, monkeypatch):
    """A file that slows `SlowPoint` down, in every process, until it is deleted."""
    path = tmp_path / "brake"
    path.touch()
    monkeypatch.setenv("SLOW_POINT_BRAKE", str(path))
    return path


@pytest.fixture
def server(point_policy):
    with PolicyServer(point_policy, port=0, metrics_port=0, grace=0) as server:
        yield server


@pytest.fixture
def client(server):
    with PolicyClient(server.address) as client:
        yield client
