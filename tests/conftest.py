import os
import signal

import pytest
from helpers import QUICK, point_arrays, write_hdf5
from hypothesis import settings

from uwcql.client import PolicyClient
from uwcql.serving import PolicyServer
from uwcql.trainer import collect, export, train

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure():
    """A shell starts background jobs with SIGINT ignored. Our child processes would inherit that, but not a handler."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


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
def point_file(tmp_path_factory):
    return write_hdf5(tmp_path_factory.mktemp("data") / "point.hdf5", point_arrays())


@pytest.fixture(scope="session")
def point_run(point_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("point-run")
    return train(
        point_file,
        out=out,
        env="Point-v0",
        **QUICK | {"steps": 1500, "discount": 0.9, "dynamics_steps": 200, "calibration_steps": 20_000},
    )


@pytest.fixture(scope="session")
def point_policy(point_run, tmp_path_factory):
    return export(point_run, tmp_path_factory.mktemp("policy") / "point.onnx")


@pytest.fixture(scope="session")
def other_point_policy(point_file, tmp_path_factory):
    """It fits the same clients, and acts differently."""
    folder = tmp_path_factory.mktemp("other")
    return export(train(point_file, out=folder / "run", env="Point-v0", **QUICK), folder / "other.onnx")


@pytest.fixture(scope="session")
def hopper_policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hopper")
    dataset = collect("random", folder / "data", env="Hopper-v5", episodes=40)
    return export(train(dataset, out=folder / "run", **QUICK), folder / "hopper.onnx")


@pytest.fixture
def server(point_policy):
    with PolicyServer(point_policy, port=0, metrics_port=0, grace=0) as server:
        yield server


@pytest.fixture
def client(server):
    with PolicyClient(server.address) as client:
        yield client
