"""Several datasets as one, and data that is read for a policy."""

import logging
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from helpers import write_hdf5
from numpy.testing import assert_allclose, assert_array_equal

from uwcql.cli.inspecting import inspect
from uwcql.protos.errors import UwcqlError
from uwcql.trainer import load_dataset
from uwcql.trainer.data.dataset import STEP_ARRAYS
from uwcql.trainer.data.loading import describe, load_for_policy
from uwcql.trainer.sweeps.plan import read_jobs

COLUMNS = {"obs": "tank_*", "action": "pump"}


def day(seed, rows=50, **changes):
    level, flow, pump, reward = np.random.default_rng(seed).uniform(1, 9, (4, rows))
    columns = {"tank_level": level, "tank_flow": flow, "pump": pump, "reward": reward} | changes
    return {name: values for name, values in columns.items() if values is not None}


def write(name, columns):
    pyarrow.csv.write_csv(pa.table(columns), name)
    return name


def as_arrays(columns):
    observations = np.column_stack([columns["tank_level"], columns["tank_flow"]])
    return {"observations": observations, "actions": columns["pump"], "rewards": columns["reward"]}


def test_columns_are_matched_by_name_and_no_step_leads_into_the_next_file(caplog):
    shuffled = {name.upper(): values for name, values in reversed(day(1).items())}
    dataset = load_dataset([write("a.csv", day(0)), pa.table(shuffled), as_arrays(day(2))], columns=COLUMNS)
    parts = [load_dataset(as_arrays(day(seed))) for seed in range(3)]
    for name in (*STEP_ARRAYS, "episode_lengths", "episode_returns"):
        assert_allclose(getattr(dataset, name), np.concatenate([getattr(part, name) for part in parts]))
    assert (dataset.name, dataset.observation_names) == ("a-and-2-more", ("tank_level", "tank_flow"))
    assert "In dataset 3: The observations are matched by position" in caplog.text


@pytest.mark.parametrize(
    ("second", "reward", "message"),
    [
        (day(1, tank_flow=None, tank_heat=np.ones(50)), None, "only a.csv has tank_flow, and only b.csv has tank_heat"),
        (day(1, reward=None), None, "a.csv has rewards, but b.csv has none"),
        (day(1, reward=None), "2 * reward", "b.csv: it has no column 'reward', which the reward formula uses"),
        (day(1, pump=None), None, "Cannot use b.csv: it has no column 'pump'"),
        (day(1, pump=np.arange(50) - 2.0), "1 / abs(pump)", "inf at line 4 of b.csv"),
    ],
)
def test_a_mismatch_names_the_files(second, reward, message):
    with pytest.raises(UwcqlError, match=message):
        load_dataset([write("a.csv", day(0)), write("b.csv", second)], columns=COLUMNS, reward=reward)


def test_sizes_rewards_and_environments_must_agree():
    first, second = as_arrays(day(0)), as_arrays(day(1))
    with pytest.raises(UwcqlError, match="actions differ: dataset 1 has 1, and dataset 2 has 2"):
        load_dataset((first, second | {"actions": second["observations"]}))
    with pytest.raises(UwcqlError, match="uses 'reward', which dataset 2 has and dataset 1 lacks"):
        load_dataset([{"obs": first["observations"], "action": first["actions"]}, second], reward="-reward")
    files = [write_hdf5("a.h5", first, env_id="A-v0"), write_hdf5("b.h5", second, env_id="B-v0")]
    with pytest.raises(UwcqlError, match=r"a\.h5 is of A-v0, and b\.h5 of B-v0"):
        load_dataset(files)
    assert load_dataset(files, "B-v0").environment.id == "B-v0"
    with pytest.raises(UwcqlError, match="no columns to name"):
        load_dataset(files, "B-v0", COLUMNS)
    with pytest.raises(UwcqlError, match="empty"):
        load_dataset([])


def test_periods_must_agree_between_files_and_with_a_policy():
    columns = COLUMNS | {"time": "clock"}
    files = [write(f"{period}.csv", day(period, clock=np.arange(50) * period)) for period in (60, 61, 300)]
    card = card_of(files[:2], columns)
    assert card.period == load_for_policy(files[0], card).period == 60
    with pytest.raises(UwcqlError, match=r"60\.csv has a step every 60, and 300\.csv every 300"):
        load_dataset(files, columns=columns)
    with pytest.raises(UwcqlError, match="every 300, but the policy's data had one every 60"):
        load_for_policy(files[2], card)
    with pytest.raises(UwcqlError, match=r"no column 'clock'.*--column time= if there is none"):
        load_for_policy(write("bare.csv", day(0)), card)
    assert len(load_for_policy("bare.csv", card, {"time": []}).rewards) == 49


def test_a_repeat_counts_once(caplog):
    shutil.copy(write("a.csv", day(0)), "copy.csv")
    dataset = load_dataset(["a.csv", "a.csv", "copy.csv"], columns=COLUMNS)
    assert (dataset.name, len(dataset.rewards)) == ("a", 49)
    assert "a.csv is named again" in caplog.text
    assert "copy.csv, which has the same steps as a.csv" in caplog.text


def test_a_short_or_bad_day_is_judged_with_the_others(caplog):
    days = [day(seed) for seed in range(7)]
    days += [day(7, 8, pump=np.repeat([2, 5], 4)), day(8, pump=np.full(50, -9999)), day(9, pump=np.full(50, np.nan))]
    with caplog.at_level(logging.INFO):
        dataset = load_dataset([write(f"{at}.csv", each) for at, each in enumerate(days)], columns=COLUMNS)
    assert len(dataset.rewards) == 7 * 49 + 7
    assert "pump has 50 (line 2 of 9.csv to line 51 of 9.csv). Among them are 49 of 49 steps of 9.csv" in caplog.text
    assert "pump has -9999 in 50 rows. Among them are 49 of 49 steps of 8.csv" in caplog.text
    assert len(caplog.messages) == len(set(caplog.messages))
    stepped = [as_arrays(day(seed, pump=np.arange(50) % 3)) for seed in range(2)]
    with pytest.raises(UwcqlError, match="discrete"):
        load_dataset(stepped)
    assert len(load_dataset(stepped, continuous=True).rewards) == 98


def test_joining_takes_about_twice_the_memory_of_the_result():
    sources = [as_arrays(day(seed, 20_000)) for seed in range(10)]
    for arrays in sources:
        arrays["observations"] = np.tile(arrays["observations"], 5)
        arrays["observations"][5] = np.nan
    tracemalloc.start()
    dataset = load_dataset(sources)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2.4 * sum(getattr(dataset, name).nbytes for name in STEP_ARRAYS)


def test_inspect_takes_several_datasets_but_nothing_else_with_them(capsys):
    files = [write("a.csv", day(0)), write("b.csv", day(1))]
    inspect(files, column=["obs=tank_*", "action=pump"], as_json=True)
    assert '"transitions": 98' in capsys.readouterr().out
    with pytest.raises(UwcqlError, match=r"Inspect policy\.onnx by itself"):
        inspect.__wrapped__([*files, "policy.onnx"])


def card_of(source, columns, reward=None):
    card = describe(load_dataset(source, columns=columns, reward=reward, continuous=True))
    card.columns.update(columns)
    card.reward_formula, card.continuous = reward or "", True
    return card


def test_a_policys_formula_travels_to_tables_and_arrays_unless_it_is_replaced():
    card = card_of(pa.table(day(0)), COLUMNS, "tank_flow - pump")
    other = day(1, pump=np.arange(50) % 3)
    wanted = (other["tank_flow"] - other["pump"])[:-1]
    for source in (pa.table(dict(reversed(other.items()))), as_arrays(other)):
        assert_allclose(load_for_policy(source, card).rewards, wanted, atol=1e-5)
    assert_array_equal(load_for_policy(pa.table(other), card, reward="pump").rewards, other["pump"][:-1])
    logged = load_for_policy(pa.table(other), card, {"reward": "reward"})
    assert_allclose(logged.rewards, other["reward"][:-1], rtol=1e-6)


@pytest.mark.parametrize(("columns", "formula"), [({"reward": "price"}, None), ({}, "pump * price")])
def test_what_gave_a_policy_its_rewards_is_needed_only_for_rewards(columns, formula):
    card = card_of(pa.table(day(0, price=np.ones(50))), COLUMNS | columns | {"trusted": "price"}, formula)
    for price in (None, np.full(50, np.nan)):
        dataset = load_for_policy(pa.table(day(1, price=price)), card, needs_rewards=False)
        assert (len(dataset.rewards), dataset.has_rewards) == (49, False)
    with pytest.raises(UwcqlError, match=r"no column 'price'.*policy's.*--reward"):
        load_for_policy(Path(write("new.csv", day(1))), card)


def test_a_lerobot_folder_takes_a_policys_columns_and_a_sweeps():
    for part in ("meta", "data/chunk"):
        Path("arm", part).mkdir(parents=True)
    Path("arm/meta/info.json").write_text('{"features": {}}')
    pyarrow.parquet.write_table(pa.table(day(0, episode_index=np.zeros(50, int))), "arm/data/chunk/file.parquet")
    assert load_for_policy("arm", card_of("arm", COLUMNS)).observation_names == ("tank_level", "tank_flow")
    Path("plan.toml").write_text("datasets = ['arm', '.']\n[settings.columns]\naction = 'pump'")
    [job] = read_jobs(Path("plan.toml"), Path("out"), Path(), None)
    assert (job.dataset, job.settings["columns"]) == ("arm", {"action": ["pump"]})
