"""Several models, reloading, shadows and batching."""

import asyncio
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import UWCQL, metric, point_arrays, refusal, serving, uwcql, wait_for
from numpy.testing import assert_allclose

from uwcql.client import AsyncPolicyClient, PolicyClient, PolicyError
from uwcql.protos import limits
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_file import sealed
from uwcql.serving import LocalPolicy, PolicyServer
from uwcql.serving.engine import catalog
from uwcql.serving.runtime.model import Model

ROW = [1100.0, 7.0]
FREE = {"port": 0, "metrics_port": 0, "grace": 0}


def replace(path, source):
    Path(shutil.copy(source, "next")).replace(path)


def test_models_are_named_after_their_files_or_as_asked(tiny_policy, tiny_hopper):
    with serving(tiny_policy, f"robot={tiny_hopper}") as server:
        with PolicyClient(server.address) as first, PolicyClient(server.address, model="robot") as robot:
            assert (first.info().name, first.info().names, robot.card.action_size) == ("point", ["point", "robot"], 3)
            assert robot.episode().act(np.zeros(11)).action.shape == (3,)
        with PolicyClient(server.address, model="absent") as client:
            assert refusal(client.act, ROW) == ("NOT_FOUND", "There is no model 'absent'. The server has point, robot.")
        assert (
            "Hopper-v5" in uwcql("evaluate", server.address, "--model", "robot", "--episodes", 1, command=UWCQL).stdout
        )
        assert metric(server.metrics_url, "uwcql_decisions_total", model="point") == 0
        assert metric(server.metrics_url, "uwcql_errors_total", model="", code="NOT_FOUND") == 1
    with pytest.raises(UwcqlError, match="Two models are called 'point'"):
        PolicyServer([tiny_policy, tiny_policy], **FREE)


def test_a_bad_file_is_refused_and_the_old_one_goes_on(tiny_policy, gentler_policy, tiny_hopper, caplog):
    path, good = Path(shutil.copy(tiny_policy, "arm.onnx")), gentler_policy.read_bytes()
    with PolicyServer(path, **FREE) as server, PolicyClient(server.address) as client:
        assert client.act(ROW).action == 25
        swapped = sealed(good.replace(b"obs_0", b"obs_x").replace(b"obs_1", b"obs_0").replace(b"obs_x", b"obs_1"))
        for count, content in enumerate(
            [b"", good[: len(good) // 2], good[:-20], tiny_hopper.read_bytes(), swapped, None], 1
        ):
            path.unlink() if content is None else path.write_bytes(content)
            wait_for(lambda count=count: metric(server.metrics_url, "uwcql_reloads_total", outcome="refused") == count)
            assert client.act(ROW).action == 25
        path.write_bytes(good)
        wait_for(lambda: client.act(ROW).action == 37.5)
        assert metric(server.metrics_url, "uwcql_model_info", version=client.info().version) == 1
    causes = [record.cause for record in caplog.records if record.message == "reload refused"]
    assert re.search("has 11 observations .* its clients expect 2 observations", causes[3])
    assert "(obs_1, obs_0)" in causes[4]


def test_100_reloads_under_load_fail_and_mix_no_step(tiny_policy, gentler_policy, monkeypatch):
    monkeypatch.setattr(catalog, "POLL_SECONDS", 0.005)
    policies = [LocalPolicy(path) for path in (tiny_policy, gentler_policy)]
    actions = {policies[0].model.version: 25, policies[1].model.version: 37.5}
    done, path = threading.Event(), shutil.copy(tiny_policy, "arm.onnx")

    def run_episodes(client):
        seen = []
        while not done.is_set():
            with client.episode() as episode:
                steps = [episode.act(ROW).action[0] for _ in range(100)]
                assert set(steps) == {actions[episode.model_version]}
                seen.append(episode.model_version)
        return seen

    with PolicyServer(path, **FREE) as server, PolicyClient(server.address) as client, ThreadPoolExecutor(3) as pool:
        running = [pool.submit(run_episodes, client) for _ in range(3)]
        try:
            with client.episode() as longest:
                longest.act(ROW)
                for count in range(1, 101):
                    replace(path, (tiny_policy, gentler_policy)[count % 2])
                    wait_for(lambda count=count: client.info().version == policies[count % 2].model.version)
                    assert longest.act(ROW).action == 25
        finally:
            done.set()
        assert {version for each in running for version in each.result()} == set(actions)
        assert metric(server.metrics_url, "uwcql_reloads_total", outcome="loaded") == 100


def test_a_shadow_reaches_prometheus_and_not_the_client(tiny_policy, gentler_policy, tiny_hopper):
    offsets = np.arange(100)
    rows = [[1000 + offset, 7] for offset in offsets]
    with (
        PolicyServer(tiny_policy, shadow=gentler_policy, **FREE) as server,
        PolicyClient(server.address) as client,
    ):
        assert_allclose(client.act(rows).action[:, 0], 50 - offsets / 4)
        wait_for(lambda: metric(server.metrics_url, "uwcql_shadow_uncertainty_count", model="point") == 100)
        gaps = (offsets / 4 - offsets / 8) / 50
        assert metric(server.metrics_url, "uwcql_shadow_disagreement_sum") == pytest.approx(gaps.sum(), rel=1e-4)
        assert metric(server.metrics_url, "uwcql_shadow_uncertainty_sum") == offsets.sum() / 256
    with pytest.raises(UwcqlError, match=r"The shadow .* has 11 observations"):
        PolicyServer(tiny_policy, shadow=tiny_hopper, **FREE)


def test_streams_share_batches_and_one_failure_stays_its_own(server, tiny_policy, monkeypatch):
    sizes, step = [], Model.step

    def fussy_step(model, observations, lanes):
        sizes.append(len(lanes))
        if (observations == 666).any():
            raise RuntimeError("a secret")
        return step(model, observations, lanes)

    async def run(client, rows):
        async with client.episode() as episode:
            return [await episode.act(row) for row in rows]

    async def run_all(episodes):
        async with AsyncPolicyClient(server.address) as client:
            return await asyncio.gather(*(run(client, rows) for rows in episodes), return_exceptions=True)

    episodes = point_arrays(episodes=30)["observations"].reshape(30, 20, 2)
    episodes[0, 10, 0] = 666
    monkeypatch.setattr(Model, "step", fussy_step)
    failure, *results = asyncio.run(run_all(episodes))
    assert max(sizes) > 1
    assert (type(failure), failure.code, "secret" in str(failure)) == (PolicyError, "INTERNAL", False)
    local = LocalPolicy(tiny_policy)
    for rows, steps in zip(episodes[1:], results, strict=True):
        alone = local.episode()
        assert_allclose([each.alarm_level for each in steps], [alone.act(row).alarm_level for row in rows], 1e-2, 1e-3)


def test_stuck_large_requests_stall_no_one_and_are_limited(server, client, monkeypatch):
    release, entered, decide = threading.Event(), threading.Semaphore(0), Model.decide

    def slow_decide(model, observations, *proposals):
        if len(observations) > 100:
            entered.release()
            release.wait(30)
        return decide(model, observations, *proposals)

    monkeypatch.setattr(Model, "decide", slow_decide)
    monkeypatch.setattr(limits, "MAX_LARGE_REQUESTS", 2)
    with ThreadPoolExecutor(2) as pool:
        stuck = [pool.submit(client.act, [ROW] * 200) for _ in range(2)]
        assert all(entered.acquire(timeout=10) for _ in stuck)
        assert refusal(client.act, [ROW] * 200)[0] == "RESOURCE_EXHAUSTED"
        client.check_health()
        assert client.episode().act(ROW).action == client.act(ROW).action == 25
        assert metric(server.metrics_url, "uwcql_decisions_total") == 2
        release.set()
        assert [len(each.result().action) for each in stuck] == [200, 200]


def test_lanes_are_limited_across_streams(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SERVER_LANES", 5)
    with client.episode() as first, client.episode() as second:
        first.act([ROW] * 3)
        assert refusal(second.act, [ROW] * 3)[0] == "RESOURCE_EXHAUSTED"
        first.act([ROW] * 3)
