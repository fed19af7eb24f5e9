from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.columns import checked_columns
from uwcql.trainer.data.loading import load_and_report
from uwcql.trainer.data.readers import csv_file
from uwcql.trainer.data.reading import Reading

in_a_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
START = datetime(2030, 3, 14, 22, 50)


def read(times, ids=None, more=None, as_csv=False, repairs=True, **columns):
    """A table whose one observation is each row's id, so that a step shows which two rows it joins."""
    ids = np.arange(len(times)) if ids is None else np.array(ids)
    table = {"when": times, "obs": ids, "action": ids % 7 + 0.5, "reward": ids * 0 - 1} | (more or {})
    if as_csv:
        rows = [table, *zip(*table.values(), strict=True)]
        Path("log.csv").write_text("\n".join("|".join(map(str, row)) for row in rows))
    reading = Reading(columns=checked_columns({"time": "when"} | columns), repairs=repairs)
    return load_and_report("log.csv" if as_csv else pa.table(table), reading)


def steps(dataset):
    return list(zip(dataset.observations[:, 0].tolist(), dataset.next_observations[:, 0].tolist(), strict=True))


def consecutive(ids):
    present = set(ids)
    return [(each, each + 1) for each in sorted(present) if each + 1 in present]


def stamps(ids, form="%Y-%m-%d %H:%M:%S", start=START, seconds=300):
    return [(start + timedelta(seconds=seconds * int(each))).strftime(form) for each in ids]


DATES = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%y", "%m/%d/%y", "%y/%m/%d", "%Y%m%d"]
DATES += ["%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%a, %d %b %Y", "%d%b%Y"]
TIMES = [" %H:%M", "T%H:%M:%S", " %H:%M:%S.%f", " %H:%M:%S,000", " %I:%M:%S %p", " %I:%M%p", " %H.%M.%S", "_%H-%M-%S"]
ZONES = ["", "Z", "+02:00", " -0530", " UTC", " CET", "+01:00[Europe/Berlin]"]


@settings(in_a_folder, max_examples=80)
@given(
    date=st.sampled_from(DATES),
    time=st.sampled_from(TIMES),
    zone=st.sampled_from(ZONES),
    is_padded=st.booleans(),
    missing=st.sets(st.integers(20, 38), max_size=3),
    order=st.sampled_from([list, reversed, lambda ids: np.random.default_rng(0).permutation(ids)]),
)
def test_any_way_of_writing_times_gives_the_same_steps(date, time, zone, is_padded, missing, order):
    ids = list(order([each for each in range(40) if each not in missing]))
    zone = f" {zone.strip()}" if time.endswith("%p") and zone else zone
    times = stamps(ids, date + time + zone)
    if not is_padded:
        times = [text.replace("03/", "3/").replace(".03.", ".3.").replace(" 00:", " 0:") for text in times]
    dataset, _ = read(times, ids, as_csv=True)
    assert (steps(dataset), dataset.period) == (consecutive(ids), 300)


@given(
    period=st.sampled_from([0.001, 0.02, 1, 7.5, 60]),
    origin=st.sampled_from([0, -50, 1.9e9]),
    jitter=st.floats(0, 0.2),
    missing=st.sets(st.integers(1, 198), max_size=3),
    seed=st.integers(0, 100),
)
def test_jitter_is_no_gap_and_one_missing_row_is(period, origin, jitter, missing, seed):
    ids = np.delete(np.arange(200), [*missing])
    times = origin + period * (ids + np.random.default_rng(seed).uniform(-jitter, jitter, len(ids)))
    dataset, _ = read(times, ids)
    assert steps(dataset) == consecutive(ids)
    assert dataset.period == pytest.approx(period, rel=0.02)


@given(period=st.floats(1.05, 4) | st.floats(0.05, 0.95), phase=st.floats(0, 0.99), gap=st.sampled_from([0, 200]))
def test_a_coarse_clock_has_no_gaps_but_real_ones(period, phase, gap):
    ids = np.r_[:300, 300 + gap : 600 + gap]
    dataset, _ = read(np.floor(phase + period * ids).astype(int), ids)
    assert steps(dataset) == consecutive(ids)
    assert dataset.period == pytest.approx(period, rel=0.02)


def test_late_stamps_are_no_gaps():
    late = np.arange(100.0) * 5
    late[[20, 60]] += 4
    flickering = np.floor(np.arange(100) + np.random.default_rng(0).normal(0, 0.05, 100))
    for times in (late, flickering):
        assert steps(read(times)[0]) == consecutive(range(100))


@pytest.mark.parametrize(("seconds", "missing"), [(10, range(100, 104)), (66, [105])])
def test_rows_missing_behind_hidden_seconds_are_not_joined(seconds, missing):
    ids = np.delete(np.arange(300), missing)
    dataset, notes = read(stamps(ids, "%d/%m/%Y %H:%M", seconds=seconds), ids)
    assert set(steps(dataset)) <= set(consecutive(ids))
    assert len(steps(dataset)) > 285
    assert "is coarse" in notes[0]


def test_rows_that_go_missing_at_random_or_from_a_fine_clock_are_gaps():
    at_random = np.flatnonzero(np.random.default_rng(0).random(2000) > 0.1)
    assert steps(read(at_random, at_random)[0]) == consecutive(at_random)
    evenly = [each for each in range(200) if each % 10]
    assert steps(read(stamps(evenly, seconds=60), evenly)[0]) == consecutive(evenly)


TICKS = np.array([0, 1, 2, 3, 5, 6, 7])


@pytest.mark.parametrize(
    ("times", "period"),
    [
        (1_900_000_000_123_456_789 + 100 * TICKS, 100),
        ([str(1_900_000_000_123_456_789 + 100 * tick) for tick in TICKS], 100),
        ([f"{tick / 4}".replace(".", ",") for tick in TICKS], 0.25),
        (np.round(47_000 + TICKS / 288, 8), 1 / 288),
        (pa.array(TICKS * 20, pa.timestamp("ms", "Asia/Tokyo")), 0.02),
        (pa.array(TICKS * 10**9, pa.duration("ns")), 1),
        (pa.array(TICKS.astype("i4"), pa.date32()), 86_400),
        (pa.array(TICKS.astype("i4") * 5, pa.time32("s")), 5),
        (pa.array(stamps(TICKS)).dictionary_encode(), 300),
        ([int(text) for text in stamps(TICKS, "%Y%m%d%H%M%S")], 300),
        (stamps(TICKS, "%Y%m%dT%H%M%SZ"), 300),
        (stamps(TICKS, "%H:%M:%S", seconds=1800), 1800),
        ([f"{97 + tick}:00:00" for tick in TICKS], 3600),
        (stamps(TICKS, "%b %d %Y", seconds=86_400), 86_400),
        (stamps(TICKS, "%a %b %d %H:%M:%S %Y"), 300),
        ([text.rstrip("0").rstrip(".") for text in stamps(TICKS, "%Y-%m-%d %H:%M:%S.%f", seconds=0.25)], 0.25),
        ([text.removesuffix(" 00:00") for text in stamps(TICKS, "%d/%m/%Y %H:%M", seconds=2100)], 2100),
        ([text.replace("15 00:00", "14 24:00") for text in stamps(TICKS, "%Y-%m-%d %H:%M", seconds=2100)], 2100),
    ],
)
def test_other_kinds_of_clock(times, period):
    dataset, _ = read(times, TICKS)
    assert steps(dataset) == consecutive(TICKS)
    assert dataset.period == pytest.approx(period, rel=1e-5)


def test_a_date_and_a_time_of_day_in_two_columns():
    ids = range(30)
    days = {"day": stamps(ids, "%d.%m.%Y")}
    assert steps(read(stamps(ids, "%H:%M"), more=days, time=["day", "when"])[0]) == consecutive(ids)
    with pytest.raises(UwcqlError, match="day and when are not a date and a time of day"):
        read(stamps(ids), more={"day": stamps(ids)}, time=["day", "when"])


def test_day_and_month_are_never_guessed_in_silence():
    start = datetime(2030, 2, 1, 23)
    days = stamps(range(10), "%d/%m/%Y", start, seconds=86_400)
    with pytest.raises(
        UwcqlError, match=r"day and month cannot be told apart.*--column dates=dmy or --column dates=mdy"
    ):
        read(days)
    assert read(days, dates="dmy")[0].period == 86_400
    for form, rows, words in [
        ("%d/%m/%Y", 30, "day first, since"),
        ("%m/%d/%Y", 30, "month first, since"),
        ("%d/%m/%Y", 9, "same"),
    ]:
        dataset, notes = read(stamps(range(rows), f"{form} %H:%M", start))
        assert (steps(dataset), words in notes[0]) == (consecutive(range(rows)), True)


def test_a_date_in_a_later_block_settles_the_order(monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 100)
    dataset, notes = read(stamps(range(20), "%m/%d/%Y", datetime(2030, 2, 1), seconds=86_400), as_csv=True)
    assert (steps(dataset), dataset.period, notes) == (consecutive(range(20)), 86_400, [])


def around_a_change(start, form, seconds=600, jitter=0):
    rng, start = np.random.default_rng(0), start.replace(tzinfo=UTC)
    instants = [start + timedelta(seconds=seconds * each + rng.uniform(0, jitter)) for each in range(60)]
    return [instant.astimezone(ZoneInfo("Europe/Berlin")).strftime(f"%Y-%m-%d %H:%M:%S{form}") for instant in instants]


SPRING, AUTUMN = datetime(2030, 3, 30, 20), datetime(2030, 10, 26, 20)


@pytest.mark.parametrize("start", [SPRING, AUTUMN])
@pytest.mark.parametrize("zone", ["%z", " %Z"])
def test_summer_time_is_no_gap_with_a_zone(start, zone):
    dataset, notes = read(around_a_change(start, zone))
    assert (steps(dataset), notes) == (consecutive(range(60)), [])


@pytest.mark.parametrize("jitter", [0, 20])
def test_the_repeated_hour_is_never_interleaved(jitter):
    times, wanted = around_a_change(AUTUMN, "", jitter=jitter), set(consecutive(range(60)))
    for order in (slice(None), slice(None, None, -1)):
        dataset, notes = read(times[order], range(60)[order])
        assert set(steps(dataset)) == wanted - {(29, 30)}
        assert "end of summer time" in notes[0]
    dataset, notes = read(sorted(times), np.argsort(times, kind="stable"))
    assert {each for each in wanted if not 23 <= each[0] <= 35} == set(steps(dataset))
    assert "Cut around 6 rows" in notes[0]


def test_an_hourly_log_loses_only_the_repeated_hour():
    dataset, _ = read(around_a_change(AUTUMN, "", seconds=3600))
    assert steps(dataset) == consecutive({*range(60)} - {4, 5})


def test_a_clock_that_restarts_begins_an_episode():
    times, wanted = [*range(10)] * 3, [(each, each + 1) for each in range(29) if each % 10 != 9]
    ids = np.arange(30)
    for more in ({}, {"episode": ids // 10}, {"truncated": ids % 10 == 9}):
        for order in (slice(None), slice(None, None, -1)):
            dataset, notes = read(times[order], ids[order], {name: each[order] for name, each in more.items()})
            assert (steps(dataset), len(notes)) == (wanted, 0 if more else 1)


@pytest.mark.parametrize(
    "ids", [[*range(20), *range(15, 30)], sorted([*range(30)] * 2), [*range(15, 30), *range(15)], [1, 0, *range(2, 30)]]
)
def test_exports_that_overlap_or_are_out_of_order_are_one_run(ids):
    dataset, notes = read(stamps(ids, seconds=1), ids)
    assert steps(dataset) == consecutive(range(30))
    assert [note.split(":")[0] for note in notes] == [f"Left out {len(ids) - 30} repeated rows"] * (len(ids) > 30)


def test_a_coarse_clock_newest_first():
    ids = np.arange(100)
    for order in (ids[::-1], np.argsort(-(ids // 5), kind="stable")):
        assert steps(read(order // 5, order)[0]) == consecutive(ids)


@pytest.mark.parametrize("hole", ["", "Bad", "#N/A"])
@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M", "%H%M%S.5"])
def test_a_row_without_a_time_costs_the_steps_that_touch_it(hole, form):
    times = stamps(range(20), form, seconds=60 if ":" in form else 1)
    times[0] = times[8] = hole
    dataset, notes = read(times, as_csv=True)
    assert steps(dataset) == consecutive({*range(20)} - {0, 8})
    assert notes == ["Left out 2 rows where when has no reading, and cut there: line 2, line 10"]


def test_a_period_that_changes_is_reported():
    _, notes = read(np.r_[0:1000:10, 1000:2300:13])
    assert "rows are 10 apart from row 0, and 13 apart from row 100" in notes[0]
    dataset, notes = read(np.r_[0:1000:10, 1000:1300:30])
    assert (steps(dataset), dataset.episode_lengths.tolist()) == (consecutive(range(101)), [100])
    assert notes[0].startswith("Cut at 9 gaps in when: after row 100")


@pytest.mark.parametrize(
    ("times", "options", "cause"),
    [
        (np.random.default_rng(0).exponential(9, 99).cumsum().round(), {}, "no one period.*logged on change"),
        (np.r_[0:500:10, 500:3000:60], {}, "no one period.*usually 10 apart.*after row 50"),
        (stamps(np.arange(60) // 2), {}, "same time in when.*--column episode=NAME"),
        (np.arange(60) // 2, {"ids": np.arange(60) // 2 + np.arange(60) % 2 * 99}, "same time in when"),
        (["13/01/2030", "01/13/2030"], {}, "fit no one order.*row 0.*but row 1"),
        (["2030-02-28", "2030-02-30"], {}, "row 1, column when has '2030-02-30', which is no date"),
        (["13/01/2030", "14/01/2030", "soon"], {}, "row 2, column when has 'soon', which is no date"),
        (["1/13/2030 1:00 p.m."] * 2, {}, "row 0, column when has '1/13/2030 1:00 p.m.'"),
        (["05:00.1", "05:00.2"], {}, "row 0, column when has '05:00.1'"),
        (["13/01/2030"] * 2, {"dates": "mdy"}, "no date or time with the month first"),
        ([1, 2], {"dates": "when"}, "one of dmy, mdy, ymd, not 'when'"),
        ([1, None, None, 4], {}, "when has no reading in 2 of 4 rows.*over a fifth"),
        (stamps(range(3)), {"time": [], "step": "when"}, "If it is the clock, say --column time=when"),
    ],
)
def test_a_clock_that_cannot_be_followed_is_refused_with_the_cause(times, options, cause):
    with pytest.raises(UwcqlError, match=cause):
        read(times, **options)


def test_a_step_column_shows_gaps_too_but_old_runs_keep_their_rows():
    ids = np.r_[:10, 500:510]
    assert steps(read(60 * ids, ids, time=[], step="when")[0]) == consecutive(ids)
    assert (9, 500) in steps(read(60 * ids, ids, time=[], step="when", repairs=False)[0])
    coarse = (np.arange(60) * 1.1).astype(int)
    assert len(read(coarse, time=[], step="when")[0].episode_lengths) == 1
    assert len(read(coarse, time=[], step="when", repairs=False)[0].episode_lengths) == 6
    assert len(read(coarse, more={"step": coarse}, time=[])[0].episode_lengths) == 6


def test_a_clock_that_is_not_named_gets_a_hint():
    Path("log.csv").write_text("Logged at,obs,action\n1.3.2030 0:00,1,0.5\n1.3.2030 0:05,2,0.6")
    assert "say --column 'time=Logged at'" in load_and_report("log.csv", Reading())[1][0]
    assert load_and_report("log.csv", Reading(columns={"time": []}))[1] == []


def test_a_clock_with_no_heading_goes_by_its_position():
    Path("log.csv").write_text(",obs,action\n2030-03-01 00:00,1,0.5\n2030-03-01 00:05,2,0.6")
    assert "say --column time=column_1" in load_and_report("log.csv", Reading())[1][0]
    assert load_and_report("log.csv", Reading(columns={"time": ["column_1"]}))[0].period == 300
