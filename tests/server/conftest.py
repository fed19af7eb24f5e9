"""The server's tests run on hand-built policy files, so they need no training and never import torch."""

import socketserver

import pytest
from helpers import ROOT
from tiny_policies import write_policy

from uwcql.client import protocol
from uwcql.serving import PolicyServer
from uwcql.serving.engine import catalog


@pytest.fixture(autouse=True)
def _short_polls(monkeypatch):
    """Or each server would take half a second to stop its metrics listener, and a fifth to see a new file."""
    monkeypatch.setattr(socketserver.BaseServer.serve_forever, "__defaults__", (0.01,))
    monkeypatch.setattr(catalog, "POLL_SECONDS", 0.05)


@pytest.fixture
def _short_retries(monkeypatch):
    """For a test that waits for a client to give up on a dead server. It tries as often as ever."""
    monkeypatch.setattr(protocol, "RETRY_PAUSES", [pause / 10 for pause in protocol.RETRY_PAUSES])


@pytest.fixture(scope="session")
def tiny_policy(tmp_path_factory):
    return write_policy(tmp_path_factory.mktemp("tiny") / "point.onnx")


@pytest.fixture(scope="session")
def gentler_policy(tmp_path_factory):
    """Another version for the same clients: its action is `50 - offset / 8`."""
    return write_policy(tmp_path_factory.mktemp("tiny") / "other.onnx", gain=1 / 8)


@pytest.fixture(scope="session")
def tiny_hopper(tmp_path_factory):
    """A policy for other clients, with Hopper's 11 observations and 3 actions."""
    sensors = [f"obs_{index}" for index in range(11)]
    return write_policy(tmp_path_factory.mktemp("tiny") / "hopper.onnx", sensors, [(-1, 1)] * 3, env="Hopper-v5")


@pytest.fixture(scope="session")
def exported_policy():
    """A file that was really trained on `Point` and exported, by a release whose graphs had no `next_memory`."""
    return ROOT / "tests/stored/version-1/policy.onnx"


@pytest.fixture
def server(tiny_policy):
    with PolicyServer(tiny_policy, port=0, metrics_port=0, grace=0) as server:
        yield server
