import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import onnx
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from helpers import free_port, metric, point_arrays, refusal, serving, uwcql, wait_for
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal
from tiny_policies import edited

from uwcql.client import PolicyClient, PolicyError
from uwcql.client.protocol import CHANNEL_OPTIONS
from uwcql.protos import limits, policy_pb2
from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy, PolicyServer

ROW = [1100.0, 7.0]
ROWS = point_arrays(episodes=15)["observations"]


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, options=CHANNEL_OPTIONS) as channel:
        yield channel


@pytest.mark.parametrize("observation", [ROW, [ROW], ROWS], ids=["row", "batch-of-one", "batch"])
@pytest.mark.parametrize("file", ["tiny_policy", "exported_policy"])
def test_calls_and_streams_answer_as_the_file_does(request, file, observation):
    policy, leading = request.getfixturevalue(file), np.shape(observation)[:-1]
    local, proposal = LocalPolicy(policy), np.full((*leading, 1), 20)
    with PolicyServer(policy, port=0, metrics_port=0) as server, PolicyClient(server.address) as client:
        with client.episode() as episode, local.episode() as local_episode:
            for remote_way, local_way in ((client, local), (episode, local_episode), (episode, local_episode)):
                step = remote_way.act(observation)
                assert [np.shape(field) for field in step[:-1]] == [(*leading, 1)] + [leading] * 7
                assert_equal(tuple(step), tuple(local_way.act(observation)))
        assert_equal(tuple(client.score(observation, proposal)), tuple(local.score(observation, proposal)))


def test_each_output_reaches_its_own_field(client):
    no_alarm = (False, False, ())
    assert_equal(tuple(client.act([1064, 7])), ([34], -0.5, 0.125, 0.5, 0.25, 0, *no_alarm))
    assert_equal(tuple(client.score([1064, 7], [66])), ([34], -1, 0.25, 1, 0.5, 0, *no_alarm))
    with client.episode() as episode:
        assert_equal(tuple(episode.act([1064, 7])), ([34], -0.5, 0.125, 0.5, 0.25, 0, *no_alarm))
        # 16 short of 1048, where that action should have led.
        assert_equal(tuple(episode.act([1032, 7])), ([42], -0.25, 0.0625, 0.25, 0.5, 0.5, *no_alarm))


def test_an_episode_can_be_held_without_with(client):
    episode = client.episode()
    assert episode.act(ROW).action == 25
    episode.close()
    assert refusal(episode.act, ROW)[0] == "FAILED_PRECONDITION"


def test_model_info(client):
    info = client.info()
    assert (info.name, info.card.environment.id, info.card.action_high) == ("point", "Point-v0", [100])


@pytest.mark.parametrize(
    ("observation", "cause"),
    [
        ([1, 2, 3], "shape (3,), but the model takes (2,) or (rows, 2)"),
        ([[1], [2]], "shape (2, 1)"),
        (np.zeros((0, 2)), "shape (0, 2)"),
        (np.zeros((1, 1, 2)), "3 axes"),
        (5.0, "shape (1,)"),
        ([1, np.nan], "NaN at index [1]"),
        ([ROW, [-np.inf, 1]], "infinity at index [1, 0]"),
        ([ROW, [1]], "not an array of numbers"),
        (np.full(2, 1e300), "fit float32"),
        (["a", "b"], "not an array of numbers"),
    ],
)
def test_bad_observations_are_refused_and_the_server_goes_on(client, observation, cause):
    with client.episode() as episode:
        for call in (client.act, episode.act):
            code, message = refusal(call, observation)
            assert code == "INVALID_ARGUMENT"
            assert cause in message
    assert client.act(ROW).action == 25


def test_bad_proposals_and_lanes_are_refused(client):
    assert "proposed action has NaN" in refusal(client.score, ROW, [np.nan])[1]
    assert "needs one proposed action" in refusal(client.score, [ROW, ROW], [[1]])[1]
    with client.episode() as episode:
        assert all("whole numbers" in refusal(episode.act, ROW, lanes)[1] for lanes in ([-1], 3, None))
        assert episode.act([ROW, ROW], lanes=np.array([9, 4])).action.shape == (2, 1)
        assert "a lane of its own" in refusal(episode.act, [ROW, ROW], [4, 4])[1]
        assert episode.act(ROW).action == 25


@pytest.mark.parametrize("timeout", [None, "5", 0, np.inf, np.nan])
def test_a_client_always_has_a_deadline(timeout):
    assert "timeout" in refusal(PolicyClient, "127.0.0.1:1", timeout)[1]


def test_limits(client, monkeypatch):
    assert client.act(np.zeros((limits.MAX_ROWS, 2))).action.shape == (limits.MAX_ROWS, 1)
    assert refusal(client.act, np.zeros((limits.MAX_ROWS + 1, 2)))[0] == "RESOURCE_EXHAUSTED"
    assert "larger than max" in refusal(client.act, np.zeros(limits.MAX_MESSAGE_BYTES // 4))[1]
    monkeypatch.setattr(limits, "MAX_OPEN_EPISODES", 50)
    with ExitStack() as stack:
        for _ in range(50):
            stack.enter_context(client.episode()).act(ROW)
        assert refusal(stack.enter_context(client.episode()).act, ROW)[0] == "RESOURCE_EXHAUSTED"
        client.check_health()  # idle streams starve nothing
        client.act(ROW)

    def has_room():
        with client.episode() as episode:
            try:
                return episode.act(ROW)
            except PolicyError:
                return None

    wait_for(has_room)


tensors = st.builds(
    policy_pb2.Tensor, shape=st.lists(st.integers(0, 3), max_size=3), values=st.lists(st.floats(width=32), max_size=4)
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary(max_size=30) | tensors.map(lambda t: policy_pb2.ActRequest(observation=t).SerializeToString()))
def test_any_message_is_answered_within_bounds_or_refused(channel, message):
    call = channel.unary_unary("/uwcql.v1.PolicyService/Act").future(message, timeout=10)
    if call.code() != grpc.StatusCode.INVALID_ARGUMENT:
        actions = policy_pb2.ActResponse.FromString(call.result()).decisions.action.values
        assert 0 <= min(actions) <= max(actions) <= 100


def test_a_broken_models_action_is_withheld(tiny_policy):
    def take_the_root_of_the_action_less_25(graph):  # which is NaN for low actions
        [producer] = [node for node in graph.node if "action" in node.output]
        producer.output[0] = "sound"
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32(25), "shift"))
        make = onnx.helper.make_node
        graph.node.extend([make("Sub", ["sound", "shift"], ["less"]), make("Sqrt", ["less"], ["action"])])

    edited(tiny_policy, "broken.onnx", take_the_root_of_the_action_less_25)
    with PolicyServer("broken.onnx", port=0, metrics_port=0) as server, PolicyClient(server.address) as client:
        assert refusal(client.act, [1150, 7])[0] == "INTERNAL"
        assert client.act([844, 7]).action == 8
        assert metric(server.metrics_url, "uwcql_errors_total", model="broken", code="INTERNAL") == 1


def test_concurrent_clients_get_their_own_answers(client):
    def run(rows):
        with client.episode() as episode:
            return [episode.act(row).action for row in rows]

    with ThreadPoolExecutor(6) as pool:
        served = np.concatenate(list(pool.map(run, np.split(ROWS, 6))))
    assert_array_equal(served, np.clip(50 - (ROWS[:, :1] - 1000) / 4, 0, 100))


def test_health_and_a_call_made_through_reflection(channel):
    for service in ("", "uwcql.v1.PolicyService"):
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "uwcql.v1.PolicyService" in database.get_services()
    method = descriptor_pool.DescriptorPool(database).FindServiceByName("uwcql.v1.PolicyService").methods_by_name["Act"]
    request = json_format.Parse(
        '{"observation": {"values": [1100, 7]}}', message_factory.GetMessageClass(method.input_type)()
    )
    reply = channel.unary_unary("/uwcql.v1.PolicyService/Act")(request.SerializeToString())
    assert message_factory.GetMessageClass(method.output_type).FromString(reply).decisions.action.values == [25]


def test_metrics_count_decisions(server, client):
    steps = [client.act(ROWS), client.act([ROW])]
    with client.episode() as episode:
        steps.append(episode.act([[9000, 7]] * 3))
    client.score(ROW, [1000])
    refusal(client.act, [np.nan, 7])

    def scraped(name, **labels):
        return metric(server.metrics_url, f"uwcql_{name}", model="point", **labels)

    assert scraped("decisions_total") == scraped("request_duration_seconds_count") == 304
    for name, edge in [("uncertainty", 0.99), ("novelty", 1.0), ("q_variance", 0.5)]:
        values = np.concatenate([getattr(step, name) for step in steps], dtype=float)
        assert scraped(f"{name}_count") == 304
        assert scraped(f"{name}_sum") == pytest.approx(values.sum())
        assert scraped(f"{name}_bucket", le=str(edge)) == (values <= edge).sum()
    assert scraped("errors_total", code="INVALID_ARGUMENT") == 1
    assert scraped("model_info", env_id="Point-v0", dataset="point") == 1


def test_a_file_name_stays_text_in_labels(tiny_policy, tmp_path):
    name = 'a"} 1\nb\\'
    (tmp_path / f"{name}.onnx").symlink_to(tiny_policy)
    with PolicyServer(f"{name}.onnx", port=0, metrics_port=0) as server:
        assert metric(server.metrics_url, "uwcql_decisions_total", model=name) == 0


def test_a_busy_port_is_an_error(server, tiny_policy):
    port = int(server.address.split(":")[1])
    for host in ("127.0.0.1", "localhost"):
        with pytest.raises(UwcqlError, match=f"127.0.0.1:{port}: the port is in use"):
            PolicyServer(tiny_policy, host=host, port=port, metrics_port=0)
    spare = free_port()
    with pytest.raises(UwcqlError, match="--metrics-port"):
        PolicyServer(tiny_policy, port=spare, metrics_port=port)
    socket.create_server(("127.0.0.1", spare)).close()  # the failed server let go of its gRPC port


def test_a_proxy_setting_does_not_capture_calls(server):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        env = {"http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": ""}
        assert uwcql("health", server.address, env=env).stdout == "SERVING\n"


@pytest.mark.usefixtures("_short_retries")
def test_deadlines_are_per_step_and_a_frozen_or_dead_server_is_an_error(tiny_policy):
    with serving(tiny_policy) as process, PolicyClient(process.address, timeout=0.5) as client:
        with client.episode() as episode:
            episode.act(ROW)
            time.sleep(0.75)
            episode.act(ROW)
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            assert refusal(episode.act, ROW)[0] == refusal(client.act, ROW)[0] == "DEADLINE_EXCEEDED"
        process.send_signal(signal.SIGCONT)
        with client.episode() as episode:
            episode.act(ROW)
            process.kill()
            process.wait()
            assert refusal(episode.act, ROW)[0] == refusal(client.act, ROW)[0] == "UNAVAILABLE"
    assert "closed" in refusal(client.act, ROW)[1]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_the_server_listens_on_loopback_and_stops_cleanly(tiny_policy, stop):
    with serving(tiny_policy, stderr=subprocess.PIPE) as process, PolicyClient(process.address) as client:
        assert process.address.startswith("127.0.0.1:")
        assert process.metrics_url.startswith("http://127.0.0.1:")
        for rows in (ROW, ROWS):
            with client.episode() as episode:
                episode.act(rows)
        process.send_signal(stop)
        log = [json.loads(line) for line in process.communicate(timeout=30)[1].splitlines()]
        assert ([entry["event"] for entry in log], process.returncode) == (["serving", "draining", "stopping"], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="process metrics need Linux")
def test_the_server_is_idle_when_idle(tiny_policy):
    with serving(tiny_policy) as process, PolicyClient(process.address) as client, client.episode() as episode:
        episode.act(ROWS)
        before = metric(process.metrics_url, "process_cpu_seconds_total")
        time.sleep(1)
        assert metric(process.metrics_url, "process_cpu_seconds_total") - before < 0.1


def test_floats_written_one_by_one_are_read_too(channel, client):
    tensor = b"".join(b"\x15" + np.float32(value).tobytes() for value in ROW)
    reply = channel.unary_unary("/uwcql.v1.PolicyService/Act")(bytes([0x0A, len(tensor)]) + tensor)
    assert policy_pb2.ActResponse.FromString(reply).decisions.action.values == client.act(ROW).action.tolist() == [25]


def test_labelled_observations_go_by_name(client):
    class Frame:
        columns = ("obs_1", "obs_0")

        def __getitem__(self, name):
            return np.array({"obs_0": [1100, 900], "obs_1": [7, 7]}[name])

    assert client.act({"obs_1": 7, "obs_0": 1100}).action == client.act(ROW).action == 25
    assert_array_equal(client.act(Frame()).action, [[25], [75]])
    assert "no entry 'obs_0'" in refusal(client.act, {"level": 1100, "obs_1": 7})[1]
