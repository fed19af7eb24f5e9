"""deploy/nginx.conf in a real nginx, in front of two replicas."""

import asyncio
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from helpers import ROOT, free_port, metric, needs, running, serving, wait_for
from links import is_healthy

from uwcql.client import AsyncPolicyClient, PolicyClient
from uwcql.client.protocol import CHANNEL_OPTIONS, HEARTBEAT_SECONDS
from uwcql.protos import policy_pb2
from uwcql.serving.transports.grpc.listener import KEEPALIVE_MS

pytestmark = needs("nginx")
ROW = [1100.0, 7.0]
# How long nginx waits for a client that has promised heartbeats.
SHIPPED_SILENCE_SECONDS = 8


class Balanced:
    def __init__(self, stack, policy, silence_seconds):
        self._stack, self._policy = stack, policy
        front, *self.ports = (free_port() for _ in range(3))
        configuration = (ROOT / "deploy/nginx.conf").read_text()
        for shipped, port in zip((50051, 50061, 50062), (front, *self.ports), strict=True):
            configuration = configuration.replace(f"127.0.0.1:{shipped}", f"127.0.0.1:{port}")
        shipped, wanted = (f"client_body_timeout {each}s;" for each in (SHIPPED_SILENCE_SECONDS, silence_seconds))
        assert shipped in configuration
        Path("nginx.conf").write_text(configuration.replace(shipped, wanted))
        self.address, self.replicas = f"127.0.0.1:{front}", [self.start(port) for port in self.ports]
        options = ("-p", Path.cwd(), "-c", "nginx.conf", "-e", "stderr", "-g", "daemon off;")
        stack.callback(self._stop, stack.enter_context(running("nginx", *options)))
        wait_for(lambda: is_healthy(self.address))

    def start(self, port):
        ports = ("--port", port, "--metrics-port", 0)
        return self._stack.enter_context(serving(self._policy, "--fallback-action", 0, ports=ports))

    def open_episodes(self):
        return sum(metric(replica.metrics_url, "uwcql_open_episodes") for replica in self.replicas)

    @staticmethod
    def _stop(nginx):
        nginx.terminate()  # a kill would leave its worker running
        nginx.wait(timeout=30)


@pytest.fixture
def nginx(request, tiny_policy):
    """A test may give it a parameter, which replaces `SHIPPED_SILENCE_SECONDS`."""
    with ExitStack() as stack:
        yield Balanced(stack, tiny_policy, getattr(request, "param", SHIPPED_SILENCE_SECONDS))


def test_a_rolling_restart_fails_no_episode(nginx):
    done, finished = threading.Event(), Counter()

    def run_episodes(client, worker):
        while not done.is_set():
            with client.episode() as episode:
                # The level never moves, so the alarm soon brings the fallback, 0.
                assert all(episode.act(ROW).action[0] in (25, 0) for _ in range(100))
            finished[worker] += 1

    with PolicyClient(nginx.address) as client, ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(run_episodes, client, worker) for worker in range(4)]
        try:
            for port, replica in zip(nginx.ports, nginx.replicas, strict=True):
                wait_for(lambda replica=replica: metric(replica.metrics_url, "uwcql_open_episodes"))
                replica.terminate()
                assert replica.wait(timeout=30) == 0
                fresh = nginx.start(port)
                wait_for(lambda fresh=fresh: metric(fresh.metrics_url, "uwcql_decisions_total") > 300)
        finally:
            done.set()
        assert [worker.exception() for worker in workers] == [None] * 4
    assert len(finished) == 4


def test_an_alarm_moves_to_the_other_replica_when_its_own_is_killed(nginx):
    with PolicyClient(nginx.address) as client, client.episode() as episode:
        assert [episode.act(ROW) for _ in range(99)][-1].fallback
        other, own = sorted(nginx.replicas, key=lambda replica: metric(replica.metrics_url, "uwcql_active_alarms"))
        own.kill()
        own.wait()
        assert episode.act(ROW).fallback
        assert metric(other.metrics_url, "uwcql_active_alarms") == 1


@pytest.mark.parametrize(("clients", "episodes_each"), [(1, 1000), (400, 1)])
def test_many_episodes_and_many_clients_are_open_at_once(nginx, clients, episodes_each):
    async def run():
        opened = [AsyncPolicyClient(nginx.address, timeout=20) for _ in range(clients)]
        episodes = [client.episode() for client in opened for _ in range(episodes_each)]
        for start in range(0, len(episodes), 100):
            await asyncio.gather(*(episode.act(ROW) for episode in episodes[start : start + 100]))
        count = nginx.open_episodes()
        await asyncio.gather(*(client.close() for client in opened))
        return count

    assert asyncio.run(run()) == clients * episodes_each


IDLE = """
import asyncio, sys
from uwcql.client import AsyncPolicyClient, PolicyClient, asynchronous, blocking_stream

asynchronous.HEARTBEAT_SECONDS = blocking_stream.HEARTBEAT_SECONDS = float(sys.argv[2])

async def main():
    episodes = PolicyClient(sys.argv[1]).episode(), AsyncPolicyClient(sys.argv[1]).episode()
    episodes[0].act([1000, 7]), await episodes[1].act([1000, 7])
    print(flush=True)
    await asyncio.sleep(100)

asyncio.run(main())
"""


@pytest.mark.parametrize("nginx", [SHIPPED_SILENCE_SECONDS // 8], indirect=True)
def test_a_frozen_client_loses_its_streams_and_idle_ones_keep_theirs(nginx):
    """With the heartbeats and nginx's patience both eight times as short as those that are shipped."""
    assert HEARTBEAT_SECONDS < SHIPPED_SILENCE_SECONDS < KEEPALIVE_MS / 1000  # a replica's ping starts the wait anew
    requests, step = queue.SimpleQueue(), policy_pb2.EpisodeRequest(observation={"values": ROW}).SerializeToString()
    with (
        grpc.insecure_channel(nginx.address, CHANNEL_OPTIONS) as channel,
        running(sys.executable, "-c", IDLE, nginx.address, HEARTBEAT_SECONDS / 8, stdout=subprocess.PIPE) as process,
    ):
        without_heartbeats = channel.stream_stream("/uwcql.v1.PolicyService/Episode")(iter(requests.get, None))
        requests.put(step), next(without_heartbeats)
        process.stdout.readline()
        time.sleep(1.5)  # past the limit
        assert nginx.open_episodes() == 3
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: nginx.open_episodes() == 1, 5)
        requests.put(step), requests.put(None)
        assert len(list(without_heartbeats)) == 1
