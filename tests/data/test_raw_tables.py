import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.columns import checked_columns
from uwcql.trainer.data.loading import load_and_report
from uwcql.trainer.data.readers import csv_file
from uwcql.trainer.data.reading import Reading

HEADER = ["obs_0", "obs_1", "action", "reward"]
ROWS = [[f"{row}", f"{100 - 7.25 * row}", f"{row % 7}.5", "-1"] for row in range(40)]
NO_READING = ["", " ", "NaN", "-inf", "Bad", "I/O Timeout", "#N/A", "Bad Input", "No Data", "Comm Fail", "Shutdown"]
NO_READING += ["Calc Failed", "NULL", "#DIV/0!", "#VALUE!", "---", "?", "n/a", "NA", "<NA>", "None", "Pt Created"]
NO_READING += ["[-11059] No Good Data For Calculation", "-1.#IND", "Err:502", "Out of Service", "Scan Off"]


def read(source, reward=None, **columns):
    if isinstance(source, str) and "\n" in source:
        Path("log.txt").write_text(source)
        source = "log.txt"
    return load_and_report(source, Reading(columns=checked_columns(columns), reward=reward))


def text_of(rows, separator=",", cell="{}"):
    return "".join(separator.join(map(cell.format, row)) + "\n" for row in rows)


def with_cells(cells):
    return [[cells.get((row, column), cell) for column, cell in enumerate(line)] for row, line in enumerate(ROWS)]


def assert_has_steps(dataset, starts):
    values = np.array(ROWS, "f4")
    found = np.column_stack([dataset.observations, dataset.actions, dataset.rewards, dataset.next_observations])
    assert found.tolist() == [[*values[row], *values[row + 1, :2]] for row in starts]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    holes=st.dictionaries(st.tuples(st.integers(0, 39), st.integers(0, 3)), st.sampled_from(NO_READING), max_size=3),
    case=st.sampled_from([str, str.lower, str.upper]),
    marks=st.sampled_from([",.", ";,", "\t."]),
    block_bytes=st.sampled_from([200, 2**20]),
)
def test_a_hole_costs_the_steps_that_touch_it(monkeypatch, holes, case, marks, block_bytes):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", block_bytes)
    rows = with_cells({at: case(word) for at, word in holes.items()})
    dataset, _ = read(text_of([HEADER, *rows], marks[0]).replace(".", marks[1]))
    lost = {row for row, _ in holes} | {row - 1 for row, column in holes if column < 2}
    assert_has_steps(dataset, [row for row in range(39) if row not in lost])


def test_every_word_for_no_reading_is_a_hole():
    cells = [cell for word in NO_READING for cell in [word, *["0.5"] * 9]]
    dataset, _ = read(pa.table({"obs": np.arange(len(cells)), "action": cells}))
    assert dataset.observations.ravel().tolist() == [row for row in range(len(cells) - 1) if row % 10]


@pytest.mark.parametrize(
    "cell", ["1,234.5", "12.5 °C", "45%", "(3.2)", "<0.1", "1 234", "#12", "closed", "2.5 Bad", "½"]
)
@pytest.mark.parametrize("row", [0, 5])
def test_a_cell_that_may_hold_a_value_is_never_a_hole(cell, row):
    with pytest.raises(UwcqlError, match=f"line {row + 2}, column obs_1 has .*, which is not a number"):
        read(text_of([HEADER, *with_cells({(row, 1): cell})], "|"))


@pytest.mark.parametrize("name", ["episode", "step", "terminated"])
@pytest.mark.parametrize("hole", ["", "#N/A"])
def test_a_row_with_no_known_place_is_left_out(name, hole):
    marks = [hole if row == 10 else row * (name == "step") for row in range(40)]
    dataset, notes = read(text_of([[*HEADER, name], *([*row, mark] for row, mark in zip(ROWS, marks, strict=True))]))
    assert_has_steps(dataset, [*range(9), *range(11, 39)])
    assert notes == [f"Left out 1 row where {name} has no reading, and cut there: line 12"]


@pytest.mark.parametrize(
    "units",
    [
        ["°C,m3/h,%,EUR"],
        [",[bar],,"],
        ["1/s,1,0-100%,-"],
        ["UTC+01:00,-,%,-"],
        ["-,-,%,-"],
        ["Level,Flow,Pump,Gain", "m,l/s,%,"],
    ],
)
def test_units_under_the_header_are_skipped(units):
    dataset, notes = read(text_of([HEADER, *([line] for line in units), *ROWS]))
    assert_has_steps(dataset, range(39))
    assert [note.split(",")[0] for note in notes] == [f"Skipped line {2 + row}" for row in range(len(units))]


@pytest.mark.parametrize(
    ("separator", "cell"), [(" ", "{}"), (" ", "{:>9}"), ("  ", "{:<9}"), (" ", '"{}"'), (" \t ", "{}")]
)
@pytest.mark.parametrize("title", ["", "The obs and action log\n\n", "# "])
def test_blanks_may_separate_the_cells(separator, cell, title):
    title = title.replace("# ", "" if '"' in cell else "# ")
    assert_has_steps(read(title + text_of([HEADER, *ROWS], separator, cell))[0], range(39))


def test_cells_that_blanks_separate_may_hold_blanks_or_nothing(monkeypatch):
    monkeypatch.setattr(csv_file, "HEAD_LINES", 4)
    starts, times = [*range(4), *range(6, 39)], [f"2030-01-20 10:{row:02}" for row in range(40)]
    assert_has_steps(read(text_of([HEADER, *with_cells({(5, 1): ""})], " "))[0], starts)
    for hole, separator, cell in [("Bad", " ", "{}"), ("I/O Timeout", "  ", "{:>8}")]:
        rows = ([time, *row] for time, row in zip(times, with_cells({(5, 1): hole}), strict=True))
        Path("log.gz").write_bytes(gzip.compress(text_of([["at", *HEADER], *rows], separator, cell).encode()))
        assert_has_steps(read("log.gz", time="at")[0], starts)


@pytest.mark.parametrize(("separator", "mark"), [",.", ";,", " .", " ,", "\t.", ("   ", ".")])
@pytest.mark.parametrize("title", ["", "\ufeff", "Rig 2, run 7\n"])
def test_a_table_with_no_header_has_numbered_columns(separator, mark, title):
    text = title + text_of(ROWS, separator).replace(".", mark)
    dataset, _ = read(text, obs="column_[12]", action="column_3", reward="-1")
    assert_has_steps(dataset, range(39))
    with pytest.raises(UwcqlError, match="no header, so its columns are called column_1 to column_4"):
        read(text)


def test_a_header_of_other_names_or_of_numbers_is_no_row():
    for header in (["level", "flow", "pump", "gain"], ["0", "1", "2", "3"]):
        text = text_of([header], " ") + text_of(ROWS, "  ")
        with pytest.raises(UwcqlError, match=f"no column for obs.*Its columns are {', '.join(header)}"):
            read(text)
        assert_has_steps(read(text, "-1", obs=header[:2], action=header[2])[0], range(39))


def test_a_table_needs_no_reward():
    dataset, _ = read("Pump test\nobs,action\n1,0.5\n2,0.6\n")
    assert (dataset.has_rewards, dataset.next_observations.tolist()) == (False, [[2]])


def test_a_formula_takes_any_column_in_the_rows_order():
    rows = [[row, row, 0.5, "Bad" if row == 3 else 10 * row, "x", "true" if row == 9 else "no"] for row in range(10)]
    text = text_of([["t", "obs", "action", "Gas Price", "reward", "terminated"], *reversed(rows)])
    dataset, _ = read(text, "gas_price + next_obs + t - 100 * terminated", time="t")
    assert dataset.rewards.tolist() == [1, 13, 25, 49, 61, 73, 85, 97, 8]
    assert read(text_of([HEADER, *ROWS]), "2 * reward")[0].rewards.tolist() == [-2] * 39
    with pytest.raises(UwcqlError, match=r"no column 'gas_prize'.*Did you mean `Gas Price`\? Its columns are t, obs"):
        read(text, "gas_prize")


@pytest.mark.parametrize("kind", [pa.list_(pa.float32(), 2), pa.list_(pa.float64()), pa.large_list(pa.float32())])
def test_lists_become_numbered_columns(kind):
    values = np.array(ROWS, "f4")
    states = values[:, :2].tolist()
    states[0], states[9][1] = None, None
    ragged = [[0] * row for row in range(40)]
    frame = pa.table(
        {"arm.state": pa.array(states, kind), "action": values[:, 2:3].tolist(), "reward": [[-1]] * 40, "x": ragged}
    )
    pyarrow.parquet.write_table(frame, "log.parquet", row_group_size=7)
    for source in (frame, pa.Table.from_batches(frame.to_batches(7)), "log.parquet"):
        dataset, _ = read(source, obs="arm.state")
        assert_has_steps(dataset, [*range(1, 8), *range(10, 39)])
        assert (dataset.observation_names, dataset.action_names) == (("arm.state_0", "arm.state_1"), ("action_0",))
        with pytest.raises(UwcqlError, match="row 2, column x has a list of 2, but the rows before it have lists of 1"):
            read(source, obs="x")
