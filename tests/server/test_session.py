"""The engine, driven with arrays through a session, with no transport."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_equal

from uwcql.client import PolicyClient, PolicyError
from uwcql.protos import limits
from uwcql.serving import PolicyServer
from uwcql.serving.engine.catalog import Catalog
from uwcql.serving.engine.core import Engine
from uwcql.serving.engine.session import Session
from uwcql.serving.options import ServerOptions
from uwcql.serving.runtime.lanes import SavedLane

ROW = np.float32([1100, 7])


def engine_of(policy, **options):
    return Engine(Catalog(policy, ServerOptions(**options)))


@pytest.fixture
def engine(tiny_policy):
    with engine_of(tiny_policy) as engine:
        yield engine


@pytest.mark.parametrize("file", ["tiny_policy", "exported_policy"])
def test_a_session_gives_the_answers_that_a_client_gets(request, file):
    async def compare(session, client, remote):
        def same(answer, step):
            assert_equal(tuple(answer.step), tuple(step))

        for rows in (ROW, ROW[None], np.tile(ROW, (100, 1))):
            same(await session.act(rows), client.act(rows))
            same(await session.score(rows, rows[..., 1:]), client.score(rows, rows[..., 1:]))
        episode, applied = session.open_episode(), np.float32([[40], [60]])
        for index in range(60):
            rows = np.float32([[1000 + 90 * (index % 2), 7], [1000, 7]])
            same(answer := await episode.step(rows, [4, 2], applied), remote.act(rows, [4, 2], applied))
        assert answer.step.fallback.all()
        episode.clear_alarms([4]), remote.clear_alarm([4])
        episode.end_lanes([2]), remote.reset([2])
        same(answer := await episode.step(rows, [4, 2]), remote.act(rows, [4, 2]))
        assert not answer.step.alarm.any()

    policy = request.getfixturevalue(file)
    with (
        PolicyServer(policy, port=0, metrics_port=0, fallback_action=50) as server,
        PolicyClient(server.address) as client,
        client.episode() as remote,
        engine_of(policy, fallback_action=50) as engine,
        Session(engine) as session,
    ):
        asyncio.run(compare(session, client, remote))


def test_calls_that_come_together_share_a_batch_and_get_their_own_rows(engine):
    async def run():
        requests = ([1100, 7], [[900, 7], [1040, 7]], [1000, 7])
        return await asyncio.gather(*(Session(engine).act(np.float32(rows)) for rows in requests))

    answers = asyncio.run(run())
    assert len({answer.batch for answer in answers}) == 1
    assert [answer.step.action.tolist() for answer in answers] == [[25], [[75], [40]], [50]]


def test_named_columns_may_come_in_any_order(engine):
    with Session(engine) as session:
        assert asyncio.run(session.act(ROW[::-1], ["obs_1", "obs_0"])).step.action == 25
        assert asyncio.run(session.open_episode().step(ROW[::-1], names=["obs_1", "obs_0"])).step.action == 25


@pytest.mark.parametrize(
    ("same_version", "missed_step", "evidence"), [(True, False, 7 / 8 * 2 + 1), (True, True, 2), (False, False, 0)]
)
def test_another_session_goes_on_from_a_saved_lane(engine, same_version, missed_step, evidence):
    async def run():
        with Session(engine) as session:
            episode = session.open_episode()
            await episode.step(np.float32([984, 7]))  # its action, 54, should lead to 988
            [memory] = (await episode.step(np.float32([1004, 7]))).memories()  # and 49 to 1003
        with Session(engine) as session:
            episode = session.open_episode(session.model.version if same_version else "gone")
            episode.resume([SavedLane(3, memory, ["obs_1"], missed_step)])
            return (await episode.step(np.float32([1011, 7]), [3])).step

    step = asyncio.run(run())
    assert (step.alarm_level, step.suspects) == (evidence / 4, ("obs_1",))


def test_limits_and_draining_hold_without_a_transport(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_EPISODES", 1)
    monkeypatch.setattr(limits, "MAX_SERVER_LANES", 1)
    for _ in range(2):  # a closed session gives its place and its lane back
        with Session(engine) as first, Session(engine) as second:
            episode = first.open_episode()
            asyncio.run(episode.step(ROW))
            with pytest.raises(PolicyError, match="limit of 1 lanes"):
                asyncio.run(episode.step(ROW, [1]))
            with pytest.raises(PolicyError, match="limit of 1 open episodes"):
                second.open_episode()
    engine.admission.is_draining = True
    with Session(engine) as session:
        assert asyncio.run(session.act(ROW)).step.action == 25
        with pytest.raises(PolicyError, match="shutting down"):
            session.open_episode()


def test_a_failure_counts_against_its_model_and_keeps_its_cause_from_the_client(engine):
    with Session(engine) as session:
        session.report_failure(PolicyError("No model yet."))
        session.select("")
        assert "secret" not in str(session.report_failure(RuntimeError("a secret")))
    assert engine.errors == {("", "INVALID_ARGUMENT"): 1, ("point", "INTERNAL"): 1}
