"""An episode goes on, with its alarms, through refused steps, missed deadlines, lost connections and restarts."""

import asyncio
import gc
import random
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import pytest
from helpers import free_port, metric, refusal, serving, wait_for
from links import Link, awaited_client
from numpy.testing import assert_allclose, assert_equal
from tiny_policies import write_policy

from uwcql.client import AsyncPolicyClient, PolicyClient, asynchronous, blocking_stream
from uwcql.client.protocol import CHANNEL_OPTIONS
from uwcql.protos import policy_pb2
from uwcql.serving import LocalPolicy, PolicyServer
from uwcql.serving.transports.messages import stream

FREE = {"port": 0, "metrics_port": 0, "grace": 0}
ROW = [1008.0, 7.0]  # its action is 48, and the fallback is 50
PLANT = {"level": 1100, "pressure": 7}
# For a client that is to miss a deadline: short, yet long enough for a sound step on a busy machine.
TIMEOUT = 0.3


@pytest.fixture(params=[PolicyClient, awaited_client], ids=["blocking", "asyncio"])
def connect(request):
    with ExitStack() as stack:
        yield lambda *arguments, **settings: stack.enter_context(request.param(*arguments, **settings))


@pytest.fixture
def guarded(tiny_policy):
    with PolicyServer(tiny_policy, fallback_action=50, **FREE) as server:
        yield server


@pytest.fixture
def link(guarded):
    with Link(guarded.address) as link:
        yield link


@pytest.fixture(scope="module")
def plants(tmp_path_factory):
    """Policies for one plant: with its sensors in either order, and with its valve in other units."""
    folder = tmp_path_factory.mktemp("plants")
    return {
        "first": write_policy(folder / "first.onnx", ["level", "pressure"], actions=["valve"]),
        "swapped": write_policy(folder / "swapped.onnx", ["pressure", "level"], actions=["valve"], gain=1 / 8),
        "rescaled": write_policy(folder / "rescaled.onnx", ["level", "pressure"], [(0, 1)], ["valve"]),
    }


def shaking(steps, start=0):
    """Readings that no action explains."""
    return [[1000 + 9 * (index % 2), 7] for index in range(start, start + steps)]


def raise_alarm(episode, lanes=(0,)):
    for row in shaking(99):
        step = episode.act([row] * len(lanes), lanes)
    assert step.fallback.all()
    return step.suspects[0]


@pytest.mark.parametrize(
    "mistake",
    [([np.nan, 7],), ([1, 2, 3],), ([],), ([ROW, ROW], [3, 3]), (ROW, [], [np.inf]), (np.zeros((600_000, 2)),)],
    ids=["nan", "shape", "empty", "lanes", "applied", "oversized"],
)
def test_a_refused_step_leaves_the_episode_as_a_local_one(connect, guarded, tiny_policy, mistake):
    remote, local = connect(guarded.address).episode(), LocalPolicy(tiny_policy, fallback_action=50).episode()
    for index, row in enumerate(shaking(99)):
        if index % 30 == 0:
            assert refusal(remote.act, *mistake)[0] == refusal(local.act, *mistake)[0]
        assert_equal(tuple(step := remote.act(row)), tuple(local.act(row)))
    assert step.fallback
    remote.reset()
    refusal(remote.act, *mistake)
    assert not remote.act(ROW).alarm


def test_a_stream_that_does_not_ask_to_resume_still_ends_at_a_refusal(server):
    requests = [policy_pb2.EpisodeRequest(observation={"values": row}) for row in (ROW, [np.nan, 7])]
    with grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
        call = channel.stream_stream("/uwcql.v1.PolicyService/Episode")(each.SerializeToString() for each in requests)
        assert not policy_pb2.EpisodeResponse.FromString(next(call)).memories
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_cut_connections_change_no_answer(connect, link, tiny_policy):
    remote, local = connect(link.address).episode(), LocalPolicy(tiny_policy, fallback_action=50).episode()
    for index, row in enumerate(shaking(99)):
        if index % 7 == 3:
            link.cut()
        assert_equal(tuple(step := remote.act(row)), tuple(local.act(row)))
    assert step.fallback
    assert link.connections > 10


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_lanes_resets_clears_refusals_and_cuts_answers_as_a_local_episode(connect, link, tiny_policy, seed):
    rng, episodes = (
        random.Random(seed),
        (connect(link.address).episode(), LocalPolicy(tiny_policy, 0.01, 50).episode()),
    )
    for _ in range(150):
        lanes, event = rng.sample(range(4), rng.randint(1, 2)), rng.random()
        rows, some = [[1000 + 9 * rng.randint(0, 1), 7] for _ in lanes], rng.choice([lanes, lanes, None])
        for episode in episodes:
            if event < 0.05:
                episode.reset(some)
            elif event < 0.15:
                episode.clear_alarm(some)
            elif event < 0.25:
                refusal(episode.act, [np.nan, 7])
        if 0.25 < event < 0.4:
            link.cut()
        elif event > 0.4:
            assert_equal(*(tuple(episode.act(rows, lanes)) for episode in episodes))


def test_a_cleared_alarm_leaves_the_gauges_though_no_step_follows(connect, guarded, monkeypatch):
    for module in (asynchronous, blocking_stream):
        monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.05)
    episode = connect(guarded.address).episode()
    raise_alarm(episode, [0, 1])
    assert metric(guarded.metrics_url, "uwcql_longest_fallback_seconds") > 0
    assert metric(guarded.metrics_url, "uwcql_longest_sustained_alarm_seconds") > 0
    episode.clear_alarm([0])
    wait_for(lambda: metric(guarded.metrics_url, "uwcql_active_alarms") == 1, 5)
    raise_alarm(episode, [0, 1])
    time.sleep(0.3)  # later heartbeats must not clear it again
    assert metric(guarded.metrics_url, "uwcql_active_alarms") == 2


def test_a_server_that_cannot_take_an_alarm_over_does_not_drop_it_silently(connect, link, monkeypatch):
    episode = connect(link.address).episode()
    raise_alarm(episode)
    monkeypatch.setattr(stream, "encode_layout", lambda _: b"")
    link.cut()
    assert "too old" in refusal(episode.act, ROW)[1]
    assert "closed" in refusal(episode.act, ROW)[1]


def test_a_deadline_of_the_callers_own_leaves_a_silent_connection_and_dropped_episodes_leave_none(link):
    async def run():
        async with AsyncPolicyClient(link.address) as client:
            for call in (client.act, client.episode().act):
                await call(ROW)
                link.go_silent()
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call(ROW), 0.2)
                await asyncio.wait_for(call(ROW), 3)
            for _ in range(5):
                await client.episode().act(ROW)
                link.cut()
            gc.collect()
            await asyncio.sleep(0.2)
            assert len(client._connections.users) <= 2  # the newest, and that of the episode which `call` holds

    asyncio.run(run())


def test_closing_a_client_ends_episodes_on_its_earlier_connections(link):
    with PolicyClient(link.address, timeout=TIMEOUT) as client:
        late, other = client.episode(), client.episode()
        late.act(ROW), other.act(ROW)
        link.delay = 2 * TIMEOUT
        refusal(late.act, ROW)
        link.delay = 0
        late.act(ROW)
    assert refusal(other.act, ROW)[0] in ("CANCELLED", "FAILED_PRECONDITION")


def test_after_a_silent_connection_the_next_step_goes_on_with_its_own_lanes_alarms(connect, link):
    episode = connect(link.address, timeout=TIMEOUT).episode()
    suspects = raise_alarm(episode, [4, 5, 6, 7])
    episode.clear_alarm([5])
    episode.act(ROW, [9])
    episode.reset([6])  # this one travels with the step that is lost
    link.go_silent()
    assert refusal(episode.act, ROW, [4])[0] == "DEADLINE_EXCEEDED"
    step = episode.act([ROW] * 4, [4, 5, 6, 7])
    assert step.suspects == [suspects, (), (), suspects]
    assert step.fallback.tolist() == (step.action[:, 0] == 50).tolist() == [True, False, False, True]


def test_a_call_leaves_a_silent_connection(connect, link):
    client = connect(link.address, timeout=TIMEOUT)
    action = client.act(ROW).action
    link.go_silent()
    assert refusal(client.act, ROW)[0] == "DEADLINE_EXCEEDED"
    assert client.act(ROW).action == action


def test_a_handshake_that_is_slower_than_the_timeout_is_not_started_again_and_again(connect, link):
    link.delay = 0.5
    client = connect(link.address, timeout=0.05)
    assert {refusal(client.act, ROW)[0] for _ in range(5)} == {"DEADLINE_EXCEEDED"}
    assert link.connections == 1


def test_a_missed_step_keeps_the_evidence_adds_none_and_its_reply_is_dropped(connect, link):
    episode = connect(link.address, timeout=TIMEOUT).episode()
    before = episode.act([1058 + episode.act([1100, 7]).action[0], 7])  # 8 more than that action explains
    assert before.alarm_level == 8 / 8 / 4
    link.delay = 1.4 * TIMEOUT
    assert refusal(episode.act, [1150, 7])[0] == "DEADLINE_EXCEEDED"
    link.delay = 0
    time.sleep(0.8 * TIMEOUT)
    step = episode.act([850, 7])
    assert (step.action, step.alarm_level) == (87.5, before.alarm_level)


@pytest.mark.parametrize("own_work", [0, 2.5 * TIMEOUT], ids=["at-once", "after-other-work"])
def test_send_starts_the_clock(link, own_work):
    with PolicyClient(link.address, timeout=TIMEOUT) as client, client.episode() as episode:
        episode.send(ROW)
        time.sleep(own_work)
        episode.receive()  # it came in time, however late it is fetched
        link.delay = 2 * TIMEOUT
        episode.send(ROW)
        time.sleep(own_work)
        assert refusal(episode.receive)[0] == "DEADLINE_EXCEEDED"


def test_each_send_keeps_its_own_receive_through_failures(link):
    rows = [[900, 7], [950, 7], [1050, 7]]
    actions = [75, 62.5, 37.5]
    with PolicyClient(link.address, timeout=TIMEOUT) as client, client.episode() as episode:
        for lane, row in enumerate([rows[0], [np.nan, 7], rows[1]]):
            episode.send(row, [lane])
        link.cut()
        assert_allclose(episode.receive().action, actions[0], 1e-5)
        assert refusal(episode.receive)[0] == "INVALID_ARGUMENT"
        assert_allclose(episode.receive().action, actions[1], 1e-5)

        link.go_silent()
        for lane in (3, 4, 5):
            episode.send(rows[0], [lane])
        assert refusal(episode.receive)[0] == "DEADLINE_EXCEEDED"
        episode.send(rows[2], [6])
        assert [refusal(episode.receive)[0] for _ in range(2)] == ["DEADLINE_EXCEEDED"] * 2
        assert_allclose(episode.receive().action, actions[2], 1e-5)

        link.go_silent()
        episode.send(rows[0], [7]), episode.send(rows[0], [8])
        refusal(episode.receive)
        assert_allclose(episode.act(rows[1], [9]).action, actions[1], 1e-5)


@pytest.mark.parametrize("hands_memory_back", [True, False])
@pytest.mark.usefixtures("_short_retries")
def test_an_alarm_outlives_its_server_and_its_version(
    connect, tiny_policy, gentler_policy, hands_memory_back, monkeypatch
):
    monkeypatch.setattr(stream, "MAX_MEMORY_BYTES", 10**6 * hands_memory_back)
    options = FREE | {"port": free_port(), "fallback_action": 50}
    episode = connect(f"127.0.0.1:{options['port']}").episode()
    with PolicyServer(tiny_policy, **options):
        suspects = raise_alarm(episode)
    assert refusal(episode.act, ROW)[0] == "UNAVAILABLE"
    for policy in (tiny_policy, gentler_policy):
        with PolicyServer(policy, **options) as server:
            step = episode.act(ROW)
            assert (step.action, step.fallback, step.suspects) == (50, True, suspects)
            assert episode.model_version == LocalPolicy(policy).model.version
            assert metric(server.metrics_url, "uwcql_active_fallbacks") == 1
            assert metric(server.metrics_url, "uwcql_alarms_total") == 0


def test_an_episode_comes_back_to_its_version_after_a_reload(connect, tiny_policy, gentler_policy):
    with PolicyServer(shutil.copy(tiny_policy, "arm.onnx"), **FREE) as server, Link(server.address) as link:
        client = connect(link.address)
        action = (episode := client.episode()).act(ROW).action
        link.cut()
        wait_for(lambda: metric(server.metrics_url, "uwcql_open_episodes") == 0)
        Path(shutil.copy(gentler_policy, "next")).replace("arm.onnx")
        wait_for(lambda: client.info().version != episode.model_version)
        gc.collect()
        assert episode.act(ROW).action == action == 48
        assert client.episode().act(ROW).action == 49


def test_dicts_follow_a_restart_with_columns_in_another_order_and_arrays_are_refused(connect, plants):
    options = FREE | {"port": free_port()}
    client, unaware = (connect(f"127.0.0.1:{options['port']}") for _ in range(2))
    with PolicyServer(plants["first"], **options):
        assert client.info().card.observation_names == ["level", "pressure"]
        (by_name := client.episode()).act(PLANT), (by_place := unaware.episode()).act([1100, 7])
        assert client.act(PLANT).action == client.act([1100, 7]).action == 25
    right = 37.5
    with PolicyServer(plants["swapped"], **options):
        for call in (client.act, client.episode().act, by_place.act):
            code, message = refusal(call, [1100, 7])
            assert (code, "now pressure, level" in message) == ("FAILED_PRECONDITION", True)
        assert client.act(PLANT).action == client.score(PLANT, [1]).action == by_name.act(PLANT).action == right
        assert client.info().card.observation_names == ["pressure", "level"]
        assert client.act([7, 1100]).action == client.episode().act(PLANT).action == right


@pytest.mark.parametrize("streams", [False, True])
def test_arrays_keep_the_order_of_the_first_answer_until_a_new_one_is_accepted(plants, streams):
    options = FREE | {"port": free_port()}
    with PolicyClient(f"127.0.0.1:{options['port']}") as client:
        with PolicyServer(plants["first"], **options):
            (client.episode() if streams else client).act([1100, 7])
        with PolicyServer(plants["swapped"], **options):
            for _ in range(2):
                assert refusal(client.act, [1100, 7])[0] == refusal(client.episode().act, [1100, 7])[0]
                assert client.card.observation_names == ["pressure", "level"]  # as a handler might read it
            client.info()
            assert client.act([7, 1100]).action == 37.5


def test_a_refused_order_stays_refused_on_a_new_connection(connect, plants):
    with (
        PolicyServer(plants["first"], **FREE) as first,
        PolicyServer(plants["swapped"], **FREE) as swapped,
        Link(first.address) as link,
    ):
        client = connect(link.address)
        client.info()
        link.target, episode = swapped.address, client.episode()
        for _ in range(3):
            link.cut()
            assert refusal(episode.act, [1100, 7])[0] == "FAILED_PRECONDITION"


def test_actions_in_another_order_are_refused_until_they_are_accepted(connect):
    options = FREE | {"port": free_port()}
    client = connect(f"127.0.0.1:{options['port']}")
    policies = [
        write_policy("valve.onnx", ["level"], [(0, 100), (7, 7)], ["valve", "pressure"]),
        write_policy("pressure.onnx", ["level"], [(7, 7), (0, 100)], ["pressure", "valve"]),
    ]
    with PolicyServer(policies[0], **options):
        assert client.act(PLANT).action[1] == 7
    with PolicyServer(policies[1], **options):
        for call in (client.act, client.act, client.episode().act):
            assert "2 actions (pressure, valve)" in refusal(call, PLANT)[1]
        assert client.info().card.action_names == ["pressure", "valve"]
        assert client.act(PLANT).action[0] == client.episode().act(PLANT).action[0] == 7


@pytest.mark.usefixtures("_short_retries")
def test_the_last_card_serves_while_the_server_is_down(tiny_policy, gentler_policy):
    options = FREE | {"port": free_port()}
    with PolicyClient(f"127.0.0.1:{options['port']}", timeout=0.5) as client:
        with PolicyServer(tiny_policy, **options):
            card = client.card
        with PolicyServer(gentler_policy, **options):
            client.act(ROW)
        assert client.card == card


def test_the_card_follows_the_model_that_answers(plants):
    options = FREE | {"port": free_port()}
    with PolicyClient(f"127.0.0.1:{options['port']}") as client:
        for name, action in (("first", 25), ("swapped", 37.5), ("rescaled", 0.25)):
            with PolicyServer(plants[name], **options):
                assert client.act(PLANT).action == pytest.approx(action)
                assert client.card == LocalPolicy(plants[name]).card
    assert client.card.action_high == [1]


def test_other_action_bounds_reach_no_live_client(connect, plants, caplog):
    options = FREE | {"port": free_port()}
    with PolicyServer(shutil.copy(plants["rescaled"], "plant.onnx"), **options) as server:
        client = connect(server.address)
        episode = client.episode()
        assert episode.act(PLANT).action <= 1
        Path(shutil.copy(plants["first"], "next")).replace("plant.onnx")
        wait_for(lambda: metric(server.metrics_url, "uwcql_reloads_total", outcome="refused"))
        assert client.act(PLANT).action <= 1
    [cause] = [record.cause for record in caplog.records if record.message == "reload refused"]
    assert "within 0.0 to 100.0" in cause
    with PolicyServer("plant.onnx", **options):
        for _ in range(2):
            code, message = refusal(episode.act, PLANT)
            assert (code, "now has 2 observations" in message) == ("FAILED_PRECONDITION", True)


FORKING = """
import os, signal, sys
from uwcql.client import PolicyClient

client = PolicyClient(sys.argv[1])
episode = client.episode()
for index in range(99):
    episode.act([1000 + 9 * (index % 2), 7])
for round in range(40):
    if not (child := os.fork()):
        signal.alarm(20)
        assert episode.act([1000, 7]).fallback
        assert client.act([1000, 7]).action == client.episode().act([1000, 7]).action == 50
        episode.close(), client.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert episode.act([1000, 7]).fallback
"""


def test_a_forked_child_and_its_parent_both_go_on(tiny_policy):
    with serving(tiny_policy, "--fallback-action", 50) as server, Link(server.address) as link:
        result = subprocess.run([sys.executable, "-c", FORKING, link.address], capture_output=True, timeout=100)
        assert result.returncode == 0, result.stderr
        assert link.connections == 41  # the parent kept its own


def test_a_client_may_send_keepalives(server):
    options = (
        *CHANNEL_OPTIONS,
        ("grpc.keepalive_time_ms", 1000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    )
    request = policy_pb2.ActRequest(observation={"values": ROW}).SerializeToString()
    with Link(server.address) as link, grpc.insecure_channel(link.address, options) as channel:
        for pause in (6, 0):  # gRPC's default disconnects at the fourth, and its clients send at most one a second
            channel.unary_unary("/uwcql.v1.PolicyService/Act")(request, timeout=10)
            time.sleep(pause)
        assert link.connections == 1
