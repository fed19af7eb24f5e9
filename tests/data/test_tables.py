import gzip
import io
import random
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import QUICK, point_arrays, uwcql, write_hdf5, write_plant_log, write_settings
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy
from uwcql.trainer import calibrate, export, load_dataset, train
from uwcql.trainer.data import dataset
from uwcql.trainer.data.dataset import STEP_ARRAYS
from uwcql.trainer.data.loading import load_for_policy
from uwcql.trainer.data.readers import csv_file
from uwcql.trainer.runs.folder import RunFolder

CLEAN = """\
episode,obs_0,obs_1,action_0,reward,terminated,truncated
1,0.5,10,0.25,1.5,0,0
1,1.5,11,0.75,2,1,0
2,2.5,12,-0.5,3,0,0
2,3.5,13,0.1,4,0,0
2,4.5,14,0.2,5,0,1
10,5.5,15,0.3,6,0,0
10,6.5,16,0.4,7,0,0
"""
HEADER, *LINES = CLEAN.splitlines()


def load(text, name="log.csv", **columns):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_dataset(name, columns=columns)


def assert_same(got, wanted):
    for name in (*STEP_ARRAYS, "episode_lengths", "episode_returns"):
        assert_array_equal(getattr(got, name), getattr(wanted, name), name)


def with_line(number, line):
    lines = CLEAN.splitlines()
    lines[number - 1] = line
    return "\n".join(lines)


def test_a_clean_table():
    table = load(CLEAN)
    assert table.observations.tolist() == [[0.5, 10], [1.5, 11], [2.5, 12], [3.5, 13], [5.5, 15]]
    assert table.next_observations[:, 0].tolist() == [1.5, 1.5, 3.5, 4.5, 6.5]
    assert (table.terminals.tolist(), table.episode_returns.tolist()) == ([0, 1, 0, 0, 0], [3.5, 12, 13])


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    marks=st.sampled_from([",.", ";,", ";.", "\t,", "\t.", "|."]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "\ufeff", "\ufeffPump 3, reward and obs; 1,5 °C\n\n", "sep=;\n", '"Log"{0}{0}{0}\n']),
    dress=st.sampled_from(["{}", '"{}"', " {} "]),
    blank=st.sampled_from(["", "  ", "{0}{0}", "{0}" * 6]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    flags=st.sampled_from([("0", "1"), ("FALSE", "True"), ("0.0", "1.0")]),
    shuffler=st.randoms(use_true_random=False),
)
def test_a_table_as_users_save_it_gives_the_same(marks, ending, title, dress, blank, case, flags, shuffler):
    separator, decimal = marks
    rows = [line.split(",") for line in LINES]
    turns, order = [row[0] for row in rows], list(range(7))
    shuffler.shuffle(turns), shuffler.shuffle(order)
    queues = {episode: iter([row for row in rows if row[0] == episode]) for episode in turns}
    rows = [[*row[:5], *(flags[int(flag)] for flag in row[5:])] for row in (next(queues[turn]) for turn in turns)]
    lines = [
        separator.join(dress.format(row[i].replace(".", decimal)) for i in order)
        for row in [case(HEADER).split(","), *rows]
    ]
    for _ in range(3):
        lines.insert(shuffler.randint(0, len(lines)), blank.format(separator))
    assert_same(load((title.format(separator) + "\n".join(lines)).replace("\n", ending)), load(CLEAN))


def test_every_container_gives_the_same():
    wanted = load(CLEAN)
    frame = pa.table(dict(zip(HEADER.split(","), np.loadtxt(LINES, delimiter=",").T, strict=True)))
    pyarrow.parquet.write_table(frame, "log.parquet", row_group_size=2)
    arrays = {
        "Obs": np.column_stack([frame["obs_0"], frame["obs_1"]]),
        **{name: frame[column].to_numpy() for name, column in [("actions", "action_0"), ("rewards", "reward")]},
        **{name: frame[name].to_numpy() for name in ("terminated", "truncated")},
    }
    np.savez_compressed("log.npz", **arrays)
    with h5py.File("d3rlpy.h5", "w") as file:
        file.update(num_episodes=3, version="2.1")
        for number, rows in enumerate([slice(2), slice(2, 5), slice(5, 7)]):
            file.update({f"observations_{number}_{part}": arrays["Obs"][rows, part, None] for part in (0, 1)})
            file.update({f"{name}_{number}": arrays[name][rows, None] for name in ("actions", "rewards")})
            file[f"terminated_{number}"] = number == 0
    Path("log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    for source in (frame, arrays, "log.parquet", "log.npz", "d3rlpy.h5", "log.csv.gz"):
        assert_same(load_dataset(source), wanted)


def test_columns_are_ordered_by_number_or_else_as_written_or_asked():
    numbered = load("obs_10,obs_9,next_obs_9,next_obs_10,action,reward\n10,9,9.5,10.5,0.5,1")
    assert (numbered.observations.tolist(), numbered.next_observations.tolist()) == ([[9, 10]], [[9.5, 10.5]])
    text = "obs_x,obs_vx,Tilt [°],action,reward\n1,2,3,0.5,1\n1,2,3,0.5,1"
    assert load(text).observation_names == ("obs_x", "obs_vx")
    assert load(text, observations=["tilt [°]", "obs_vx", "obs_x"]).observation_names == ("Tilt [°]", "obs_vx", "obs_x")
    assert load(text, observations=["tilt [°]", "obs_*"]).observation_names == ("obs_x", "obs_vx", "Tilt [°]")


PATTERNED = "a_1,b_1,u,v,p,q,reward\n1,10,0.1,0.2,2,20,1\n2,20,0.3,0.4,3,30,1\n"
PATTERNS = {"obs": ["b_*", "a_*"], "action": ["v*", "u*"], "next_obs": ["q*", "p*"]}


def test_patterns_keep_the_tables_order_and_their_pairs():
    table = load(PATTERNED, **PATTERNS)
    assert (table.observation_names, table.action_names) == (("a_1", "b_1"), ("u", "v"))
    assert table.next_observations.tolist() == [[2, 20], [3, 30]]


def test_a_policy_keeps_its_order_in_a_table_with_another():
    wanted = load(PATTERNED, **PATTERNS)
    run = train("log.csv", columns=PATTERNS, **QUICK | {"steps": 1})
    Path("reversed.csv").write_text("\n".join(",".join(line.split(",")[::-1]) for line in PATTERNED.splitlines()))
    for columns in (None, PATTERNS):
        assert_same(load_for_policy("reversed.csv", RunFolder(run).card(), columns), wanted)
    assert train("reversed.csv", out=run, resume=True) == run


def without_episodes(text):
    return "\n".join(line.partition(",")[2] for line in text.splitlines())


@pytest.mark.parametrize(
    "text",
    [
        CLEAN + "Total,24.5,91,1.5,28.5,1,1",
        CLEAN + "\nGrand Total:,,,,28.5,,\nAVERAGE,3.5,13,0.21,4.07,0.14,0.14\nMax,6.5,16,0.75,7,1,1\n",
        CLEAN + "合計,24.5,91,1.5,28.5,1,1",
        CLEAN + "28,24.5,91,1.5,28.5,1,1",
        CLEAN.replace("\n2,2.5", "\n1 Total,2,21,1,3.5,1,0\n2,2.5") + "10 Total,,,,13,,",
        without_episodes(CLEAN + ",24.5,91,1.5,28.5,1,1"),
        without_episodes(CLEAN + ",,,,28.5,,"),
        without_episodes(CLEAN + ",Sum,91,1.5,28.5,1,1"),
        "\n".join(f"09:00,{line}" for line in without_episodes(CLEAN).splitlines()).replace("09:00", "time", 1)
        + "\nMean,3.5,13,0.21,4.07,0,0",
    ],
)
def test_rows_of_totals_are_no_steps(text, caplog):
    caplog.set_level("INFO")
    assert_same(load(text), load(CLEAN))
    assert caplog.text.count("which sums up other rows") == 1


def test_totals_are_found_across_blocks_and_in_parquet(monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 100)
    assert len(load("obs,action,reward\n" + "1,0.5,2\n" * 1500 + "1500,750,3000\nMean,0.5,2").rewards) == 1499
    columns = {"obs": [1, 2, 6, 3], "action": [0.1, 0.2, 0.6, 0.3], "reward": [1] * 4, "index": [*"012", "mean"]}
    pyarrow.parquet.write_table(pa.table(columns), "log.parquet", row_group_size=1)
    assert load_dataset("log.parquet").episode_returns.tolist() == [3]


def test_steps_that_only_resemble_totals_stay():
    for label in ("Total", "max"):
        assert len(load(CLEAN.replace("\n10,", f"\n{label},")).rewards) == 5
    assert len(load("mode,obs,action,reward\nmax,1,0.5,1\nauto,2,0.6,1\nmax,3,0.7,1").rewards) == 2
    assert len(load("obs,action,reward\n1,0.5,0\n-1,-0.5,0\n0,0,0").rewards) == 2


def test_odd_but_sound_tables():
    assert_same(load(CLEAN.replace("_", " ").replace("-", "\N{MINUS SIGN}")), load(CLEAN))
    assert load("obs_10,obs_t,obs_2,action,reward\n1,2,3,0.5,1\n1,2,3,0.5,1").observation_names == (
        "obs_2",
        "obs_t",
        "obs_10",
    )
    named = load("a,b,next_a,next_b,action,reward\n1,10,2,20,0.5,1", obs=["b", "a"], next_obs="next_*")
    assert named.next_observations.tolist() == [[20, 2]]
    for ids, episodes in [(("1.1", "1.10"), 2), (("1_11", "11_1"), 2), (("1", "1.0"), 1)]:
        rows = "".join(f"{label},1,0.5,1\n" * 2 for label in ids)
        assert len(load(f"episode,obs,action,reward\n{rows}").episode_lengths) == episodes
    gapped = load("step,obs,action,reward\n" + "".join(f"{step},{step},0.5,1\n" for step in (0, 1, 500, 501)))
    assert gapped.next_observations.ravel().tolist() == [1, 501]
    assert len(load('obs,action,reward,note\n1,0.5,1,"two,\nlines"\n2,0.6,1,\n3,0.7,1,').rewards) == 2
    for flags in (pa.array(["no", "yes"], pa.string_view()), pa.array(["no", "yes"]).dictionary_encode()):
        frame = pa.table({"obs": [1, 2], "action": [0.5, 0.6], "reward": [1, 1], "terminated": flags})
        assert load_dataset(frame).terminals.tolist() == [False, True]


def test_a_step_column_orders_shuffled_rows():
    lines = [f"{step},{line}" for step, line in enumerate(LINES)]
    random.Random(0).shuffle(lines)
    assert_same(load("\n".join([f"Step,{HEADER}", *lines])), load(CLEAN))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (with_line(4, "2,2.5,12,left,3,0,0"), "line 4, column action_0 has 'left', which is not a number"),
        (with_line(4, "2,2.5,1e39,0,3,0,0"), "line 4, column obs_1 has 1e"),
        (with_line(4, "2,2.5,12,0,3,2,0"), "line 4, column terminated has 2"),
        (with_line(4, "2,2.5,12,0,3,1,0"), "line 4, column terminated ends an episode that goes on in line 5"),
        (CLEAN[:-10], "line 8 has 4 cells, but the header has 7"),
        (with_line(4, '2,2.5,"1,200",0,3,0,0'), "both points"),
        ('obs,action,reward\n"1,200",5,1\n"1,300",7,1', "could mark decimals or thousands"),
        (CLEAN.replace(",", ";").replace("2.5", "1.002,5"), "line 4, column obs_0 has '1.002,5'"),
        (CLEAN.replace("terminated", "done"), "say --column terminated=done"),
        (CLEAN.replace("episode", "Episode ID"), "say --column episode=Episode ID"),
        (CLEAN.replace("obs_1", "OBS_0"), "obs_0 comes twice"),
        (CLEAN.replace("action_0", "valve"), "no column for action.*Its columns are episode, obs_0"),
        (CLEAN.replace("truncated", "next_obs_0"), "no column next_obs_1"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (HEADER, "no rows"),
        ('obs,action,reward,note\n1,0.5,1,"stuck\n2,0.6,1,\n3,0.7,1,\n', "line 2, column note opens a quotation mark"),
        ("time,obs,action,reward\n1,1,0.5,1\n2,,,\n3,1,0.6,1", r"over a fifth, for holes: obs has 1 \(line 3\)"),
        ("obs;action;reward\n999;5;1\n1.000;7;1", "could mark decimals or thousands"),
        ("step,obs,action,reward\n2,1,0.5,1\n1,1,0.6,1", "the step does not rise"),
        ("", "is empty"),
        ("obs,action,reward\n" + "0.5,0,1\n0.7,2,1\n" * 10, "look discrete"),
        ("obs,action,reward\n1700000000.1,0.5,1\n1700000000.2,0.5,1", "column obs of observations varies by only"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(text, cause):
    with pytest.raises(UwcqlError, match=cause):
        load(text)


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (with_line(4, "2,2.5,,-0.5,3,0,0"), "obs_1 has 1 (line 4)"),
        ("Title\n\n" + with_line(4, ",,\n\n \n2,2.5,12,NaN,3,0,0"), "action_0 has 1 (line 9)"),
        (with_line(4, ",2.5,12,0,3,0,0"), "1 row where episode has no reading, and cut there: line 4"),
    ],
)
def test_a_hole_costs_its_step_and_is_reported_with_its_place(text, place, caplog):
    assert load(text).observations[:, 0].tolist() == [0.5, 1.5, 3.5, 5.5]
    assert place in caplog.text


def test_line_numbers_hold_across_blocks(monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 100)
    with pytest.raises(UwcqlError, match="line 202, column reward has 'high'"):
        load("obs,action,reward\n" + "0.5,0.25,1\n,\n\n0.5,0.75,1\n" * 50 + "1,0.5,high\n")


def test_other_bad_files_name_the_array_or_column(monkeypatch):
    columns = {"obs_0": [0.5, None], "action": [0.1, 0.2], "reward": [1, 2]}
    for name, change in [("null", {}), ("image", {"obs_0": [[[1, 2]], [[3, 4]]]})]:
        pyarrow.parquet.write_table(pa.table(columns | change), f"{name}.parquet")
    np.savez("pickle.npz", **point_arrays(1) | {"observations": np.array([{}] * 20)})
    np.savez(whole := io.BytesIO(), **point_arrays(1))
    Path("cut.npz").write_bytes(whole.getvalue()[:-100])
    Path("cut.parquet").write_bytes(Path("null.parquet").read_bytes()[:-100])
    write_hdf5("discrete.h5", point_arrays(1) | {"discrete_action": True})
    write_hdf5("uneven.h5", {"num_episodes": 1, "observations_0": [[1.0]], "actions_0": [[1.0]], "rewards_0": [1.0, 2]})
    for source, cause in [
        ("null.parquet", r"over a fifth, for holes: obs_0 has 1 \(row 1\)"),
        ("image.parquet", "obs_0 holds list.*not images"),
        ("pickle.npz", "observations is not an array of numbers"),
        ("cut.npz", "cut short"),
        ("cut.parquet", "cut short"),
        ("discrete.h5", "discrete_action"),
        ("uneven.h5", r"observations_0 has shape \(1, 1\), where \(2, 1\)"),
        (point_arrays(1) | {"actions": [[1], [1, 2]]}, "actions is not an array of numbers with rows of equal length"),
        ([1, 2], "it is a list"),
    ]:
        with pytest.raises(UwcqlError, match=cause):
            load_dataset(source)
    monkeypatch.setattr(dataset, "MAX_VALUES", 3)
    with pytest.raises(UwcqlError, match="the limit is 3"):
        load_dataset("null.parquet")
    monkeypatch.setattr(csv_file, "MAX_BYTES", 10)
    with pytest.raises(UwcqlError, match="the limit for a CSV file"):
        load(CLEAN)


def test_own_names_travel_from_the_table_to_the_alarm():
    headings = {"batch": "Batch", "level": "Level", "pressure": "Pressure", "valve": "Valve %", "profit": "Profit"}
    log = write_plant_log("plant.csv", headings)
    config = write_settings(
        "quick.toml", **QUICK | {"steps": 800, "nudge_size": 30, "discount": 0.9, "dynamics_steps": 200}
    )
    names = ["obs=level,pressure", "action=Valve %", "reward=profit", "episode=batch"]
    uwcql("train", log, "--config", config, *(word for name in names for word in ("--column", name)))
    uwcql("train", "--resume")
    policy = LocalPolicy(export())
    assert policy.act({"Pressure": 7, "Level": 850}).action > 80 > 20 > policy.act([1150, 7]).action
    episode = policy.episode()
    assert [episode.act([1000, 7 + step]) for step in range(30)][-1].suspects[0] == "Pressure"
    reordered = write_plant_log("later.csv", dict(reversed(headings.items())))
    assert calibrate("policy.onnx", log, "a.onnx").stat().st_size
    cards = [LocalPolicy(path).card for path in ("a.onnx", calibrate("policy.onnx", reordered))]
    assert cards[0].calibration == cards[1].calibration


def test_arrays_train_as_their_file_does_and_are_left_alone(unplaced_point_policy):
    arrays = point_arrays()
    run = train(arrays, out="arrays", **QUICK)
    policies = map(LocalPolicy, (export(run), unplaced_point_policy))
    assert_array_equal(*(policy.act(arrays["observations"]).action for policy in policies))
    for name, array in point_arrays().items():
        assert_array_equal(arrays[name], array)
    assert train(arrays, out="arrays", resume=True) == run
    with pytest.raises(UwcqlError, match="Pass them to `train` again"):
        train(out="arrays", resume=True)


def test_logged_actions_beyond_the_environments_bounds_train_within_them():
    arrays = point_arrays()
    arrays["actions"] = np.where(arrays["actions"] > 90, 150, arrays["actions"])
    policy = LocalPolicy(
        export(train(arrays, env="Point-v0", **QUICK | {"steps": 800, "nudge_size": 30, "discount": 0.9}))
    )
    assert 100 >= policy.act([850, 7]).action > 80
