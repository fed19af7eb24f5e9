"""Shutdowns, restarts, dead clients and malformed requests."""

import asyncio
import gc
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from helpers import free_port, metric, refusal, running, serving, wait_for
from links import is_healthy

from uwcql.client import AsyncPolicyClient, PolicyClient, PolicyError
from uwcql.client.protocol import CHANNEL_OPTIONS
from uwcql.protos import open_inference_pb2, policy_pb2
from uwcql.serving import PolicyServer
from uwcql.serving.transports.grpc import listener

ROW = [1100.0, 7.0]


@pytest.mark.usefixtures("_short_retries")
def test_sigterm_lets_open_episodes_finish_and_refuses_new_ones(tiny_policy):
    with serving(tiny_policy) as server, PolicyClient(server.address) as client:
        with client.episode() as episode:
            episode.act(ROW)
            server.terminate()
            wait_for(lambda: not is_healthy(server.address))
            assert "shutting down" in refusal(client.check_health)[1]
            assert refusal(client.episode().act, ROW) == (
                "UNAVAILABLE",
                "The server is shutting down, and takes no new episodes.",
            )
            assert episode.act(ROW).action == 25
            assert server.poll() is None
        assert server.wait(timeout=10) == 0


@pytest.mark.parametrize(("grace", "signals"), [(0.5, 1), (1000, 2)])
@pytest.mark.usefixtures("_short_retries")
def test_the_grace_period_or_a_second_signal_ends_the_wait(tiny_policy, grace, signals):
    with serving(tiny_policy, "--grace", grace, "--record", "seen") as server, PolicyClient(server.address) as client:
        episode = client.episode()
        episode.act(ROW), episode.act(ROW)
        for _ in range(signals):
            server.terminate()
            wait_for(lambda: not is_healthy(server.address))
        assert server.wait(timeout=10) == 0
        assert refusal(episode.act, ROW)[0] == "UNAVAILABLE"
    assert len(list(Path("seen").iterdir())) == 1


@pytest.mark.usefixtures("_short_retries")
def test_the_client_reconnects_to_a_restarted_server(tiny_policy):
    port = free_port()
    with PolicyClient(f"127.0.0.1:{port}") as client:
        assert "No server answers" in refusal(client.act, ROW)[1]
        for _ in range(2):
            with PolicyServer(tiny_policy, port=port, metrics_port=0, grace=0):
                assert client.episode().act(ROW).action == client.act(ROW).action == 25


@pytest.mark.usefixtures("_short_retries")
def test_the_asyncio_client_has_the_same_answers_and_failures(tiny_policy):
    async def failure(awaitable):
        with pytest.raises(PolicyError) as caught:
            await awaitable
        return caught.value.code

    async def run(server, expected):
        deadline = time.monotonic() + 30
        async with AsyncPolicyClient(server.address, timeout=0.5) as client:
            await client.check_health()
            assert (await client.info()).name == "point"
            assert (await client.act(ROW)).action == (await client.score(ROW, [3])).action == expected
            async with client.episode() as episode:
                assert (await episode.act(ROW)).action == expected
                step, code = await asyncio.gather(episode.act(ROW), failure(episode.act(ROW)))
                assert (step.action, code) == (expected, "FAILED_PRECONDITION")
                assert await failure(episode.act([np.nan, 7])) == "INVALID_ARGUMENT"
                assert (await episode.act(ROW)).action == expected
            assert await failure(episode.act(ROW)) == "FAILED_PRECONDITION"
            await client.episode().act(ROW)  # and dropped
            while metric(server.metrics_url, "uwcql_open_episodes"):
                await asyncio.wait_for(asyncio.sleep(0.02), deadline - time.monotonic())
            frozen, killed = client.episode(), client.episode()
            await asyncio.gather(frozen.act(ROW), killed.act(ROW))
            server.send_signal(signal.SIGSTOP)
            await asyncio.sleep(0.2)
            assert await asyncio.gather(failure(frozen.act(ROW)), failure(client.act(ROW))) == ["DEADLINE_EXCEEDED"] * 2
            server.kill()
            server.wait()
            assert await failure(killed.act(ROW)) == await failure(client.episode().act(ROW)) == "UNAVAILABLE"
        assert await failure(client.act(ROW)) == "FAILED_PRECONDITION"

    with serving(tiny_policy) as server, PolicyClient(server.address) as client:
        assert client.act(ROW).action == 25
        asyncio.run(run(server, 25))


@pytest.mark.skipif(sys.platform != "linux", reason="process metrics need Linux")
def test_1000_abandoned_streams_leak_nothing(tiny_policy):
    def abandon(client, streams):
        for _ in range(streams // 100):
            episodes = [client.episode() for _ in range(100)]
            assert all(len(episode.act([ROW] * 30).action) == 30 for episode in episodes)
            del episodes
            gc.collect()
            wait_for(lambda: metric(server.metrics_url, "uwcql_open_episodes") == 0)
        return [metric(server.metrics_url, f"process_{name}") for name in ("resident_memory_bytes", "open_fds")]

    with serving(tiny_policy) as server, PolicyClient(server.address) as client:
        threads = threading.active_count()
        memory, files = abandon(client, 300)
        memory_after, files_after = abandon(client, 1000)
        assert memory_after - memory < 3 * 2**20
        assert files_after <= files + 1  # the scrape's own socket may not have closed yet
        wait_for(lambda: threading.active_count() <= threads + 1)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_dead_or_frozen_clients_streams_are_freed(tiny_policy, fate, monkeypatch):
    monkeypatch.setattr(listener, "KEEPALIVE_MS", 500)
    program = (
        "import sys, time; from uwcql.client import PolicyClient; client = PolicyClient(sys.argv[1]);"
        "episodes = [client.episode() for _ in range(20)]; [each.act([1000, 7]) for each in episodes];"
        "print(flush=True); time.sleep(100)"
    )
    with (
        PolicyServer(tiny_policy, port=0, metrics_port=0, grace=0) as server,
        running(sys.executable, "-c", program, server.address, stdout=subprocess.PIPE) as process,
    ):
        process.stdout.readline()
        time.sleep(1.5)  # an idle client that answers pings keeps them
        assert metric(server.metrics_url, "uwcql_open_episodes") == 20
        process.send_signal(fate)
        wait_for(lambda: metric(server.metrics_url, "uwcql_open_episodes") == 0, 20)


def malformed_requests(count):
    """Sound messages of each method, with odd values put in and then bytes flipped, cut or repeated."""
    rng = random.Random(0)

    def some(values, most=3):
        return rng.choices(values, k=rng.randint(0, most))

    def tensor(size):
        odd = {"shape": some([0, 1, 2, 2**32 - 1]), "values": some([0, 7, 3e38, -3e38, 1e-45, np.nan, np.inf], 4)}
        return odd if rng.random() < 0.5 else {"values": rng.choices([0, 1000, 3e38, -3e38], k=size)}

    def inference_input(name):
        shape, datatype = some([-1, 0, 1, 2, 2**62]), rng.choice(["FP32", "FP64", "BYTES", ""])
        return {
            "name": name,
            "datatype": datatype,
            "shape": shape,
            "contents": {"fp64_contents": some([1, 1e300, np.nan])},
        }

    for _ in range(count):
        model, lanes = rng.choice(["", "", "", "point", "é\n" * 5000]), [some([0, 1, 2**32 - 1], 2) for _ in range(3)]
        step = {"lanes": lanes[0], "ended_lanes": lanes[1], "cleared_lanes": lanes[2], "applied_action": tensor(1)}
        inference = {
            "inputs": [
                inference_input(name) for name in ["observation", *some(["observation", "proposed_action", ""], 1)]
            ],
            "outputs": [{"name": name} for name in some(["action", "novelty", "row"], 1)],
            "raw_input_contents": [rng.randbytes(size) for size in some([0, 3, 8, 16], 2)],
        }
        method, message = rng.choice(
            [
                ("uwcql.v1.PolicyService/Act", policy_pb2.ActRequest(observation=tensor(2), model=model)),
                (
                    "uwcql.v1.PolicyService/Score",
                    policy_pb2.ScoreRequest(observation=tensor(2), proposed_action=tensor(1)),
                ),
                (
                    "uwcql.v1.PolicyService/Episode",
                    policy_pb2.EpisodeRequest(observation=tensor(2), model=model, **step),
                ),
                ("uwcql.v1.PolicyService/GetModelInfo", policy_pb2.GetModelInfoRequest(model=model)),
                ("inference.GRPCInferenceService/ModelInfer", open_inference_pb2.InferenceRequest(**inference)),
                ("inference.GRPCInferenceService/ModelMetadata", open_inference_pb2.InferenceModelName(name=model)),
            ]
        )
        content = bytearray(message.SerializeToString())
        for _ in range(rng.randint(0, 2)):
            at = rng.randint(0, len(content))
            content[at : at + rng.randint(0, 4)] = rng.choice([b"", rng.randbytes(2), content[:at]])
        yield f"/{method}", bytes(content)


def test_10000_malformed_requests_cause_no_crash_and_no_internal_error(tiny_policy):
    sound = policy_pb2.EpisodeRequest(observation={"values": ROW}).SerializeToString()

    def outcome(request):
        method, content = request
        try:
            if method.endswith("Episode"):
                list(channel.stream_stream(method)(iter([sound, content, content]), timeout=10))
            else:
                channel.unary_unary(method)(content, timeout=10)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    with (
        serving(tiny_policy, stderr=subprocess.PIPE) as server,
        grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as channel,
        ThreadPoolExecutor(8) as pool,
    ):
        codes = Counter(pool.map(outcome, malformed_requests(10_000)))
        assert is_healthy(server.address)
        server.terminate()
        assert len(server.communicate(timeout=30)[1].splitlines()) == 3
    assert codes.keys() == {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}
    assert codes["INVALID_ARGUMENT"] > 5000
