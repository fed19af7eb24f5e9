import csv
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import tomli_w
import warm
from distributed import Client
from helpers import (
    OWN_PACKAGE,
    QUICK,
    UWCQL,
    forked,
    free_port,
    point_arrays,
    running,
    uwcql,
    wait_for,
    write_hdf5,
    write_plant_log,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from uwcql.evaluator import evaluate
from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy
from uwcql.trainer import export, sweep, train
from uwcql.trainer.algorithms.recipes import parse_config
from uwcql.trainer.data import loading
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.sweeps.curves import write_curves
from uwcql.trainer.sweeps.job import Job, Point, Result
from uwcql.trainer.sweeps.plan import Plan, read_jobs
from uwcql.trainer.sweeps.tables import Outcome, write_csv, write_markdown
from uwcql.trainer.sweeps.worker import work

ENV, SLOW_ENV = "helpers:Point-v0", "helpers:SlowPoint-v0"
# With the brake on, it takes 16 seconds.
SLOW = QUICK | {"steps": 200, "checkpoint_every": 10, "evaluate_every": 5, "evaluation_episodes": 1, "device": "cpu"}


@pytest.fixture(autouse=True)
def _workers_find_the_environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", OWN_PACKAGE["PYTHONPATH"])


@pytest.fixture
def forked_workers(monkeypatch):
    monkeypatch.setattr(sys, "executable", warm.python())


@pytest.fixture(scope="module")
def unbroken(point_file, tmp_path_factory):
    """For two seeds, a run that nothing disturbed."""
    folder = tmp_path_factory.mktemp("unbroken")
    return [train(point_file, out=folder / str(seed), env="SlowPoint-v0", seed=seed, **SLOW) for seed in (0, 1)]


def write_plan(**plan):
    Path("plan.toml").write_text(tomli_w.dumps(plan))
    return "plan.toml"


def jobs_of(text, data="."):
    Path("plan.toml").write_bytes(text.encode())
    return read_jobs(Path("plan.toml"), Path("out"), Path(data), None)


def rows(folder="sweeps/plan"):
    with Path(folder, "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def saved_step(folder):
    return RunFolder(folder).checkpoint().step if RunFolder(folder).exists() else 0


def assert_equal_to(unbroken):
    """The sweep has these runs' weights, logs and returns, with no step lost or made twice."""
    assert [(row["seed"], row["steps"], row["failure"]) for row in rows()] == [
        (str(seed), "200", "") for seed in range(len(unbroken))
    ]
    for row, alone in zip(rows(), map(RunFolder, unbroken), strict=True):
        run = RunFolder(Path(f"sweeps/plan/runs/point/uwcql/seed-{row['seed']}"))
        assert_close(run.checkpoint().tensors, alone.checkpoint().tensors, rtol=0, atol=0)
        assert [line | {"seconds": 0} for line in run.logged()] == [line | {"seconds": 0} for line in alone.logged()]
        returns = alone.agent().returns(alone.card().environment, range(10))
        assert float(row["mean_return"]) == pytest.approx(fmean(returns))


def test_a_sweep_survives_a_failure_and_then_does_only_what_is_left(point_file):
    Path("data").mkdir()
    shutil.copy(point_file, "data/good.hdf5")
    Path("data/cut.hdf5").write_bytes(point_file.read_bytes()[:3000])
    plan = write_plan(datasets=["data"], algorithms=["uwcql", "bc"], episodes=3, evaluation_seed=7, settings=QUICK)
    first = uwcql("sweep", plan, "--env", ENV, status=1)
    assert "2 of 4 runs failed" in first.stderr
    assert "| cut |  | failed | failed |" in first.stdout
    assert [(row["dataset"], "damaged" in row["failure"]) for row in rows()] == [("cut", True), ("good", False)] * 2
    good = Path("sweeps/plan/runs/good/uwcql/seed-0")
    written = (good / "result.json").stat().st_mtime_ns

    write_hdf5("data/cut.hdf5", point_arrays(seed=1))
    second = uwcql("sweep", plan, "--env", ENV)
    assert "Runs: 4, of which 2 are finished" in second.stderr
    assert (good / "result.json").stat().st_mtime_ns == written
    assert sorted(re.findall(r"/2\] (.*): return", second.stderr)) == ["cut, bc, seed 0", "cut, uwcql, seed 0"]
    assert [(row["dataset"], row["algorithm"], row["steps"], row["failure"]) for row in rows()] == [
        (dataset, algorithm, "60", "") for algorithm in ("uwcql", "bc") for dataset in ("cut", "good")
    ]
    logged = [point_arrays(seed=seed)["rewards"].sum() / 200 for seed in (1, 0)]
    assert [float(row["dataset_return"]) for row in rows()] == pytest.approx(logged * 2)
    assert RunFolder(Path("sweeps/plan/runs/good/bc/seed-0")).config().algo == "bc"
    assert Path("sweeps/plan/table.md").read_text() in second.stdout
    assert Image.open("sweeps/plan/curves.png").format == "PNG"
    served = evaluate(LocalPolicy(export(good)), episodes=3, seed=7)
    assert float(rows()[1]["mean_return"]) == pytest.approx(served.mean_return, rel=1e-3)


def test_a_finished_run_never_stands_for_other_settings_or_data(forked_workers):
    def outcome(**changes):
        plan = {"datasets": "log.hdf5", "settings": QUICK} | changes
        return sweep(write_plan(**plan), env=ENV).outcomes[0]

    write_hdf5("log.hdf5", point_arrays())
    first = outcome()
    assert len(first.result.returns) == 10
    checkpoint = first.job.folder / "checkpoint.safetensors"
    written = checkpoint.stat().st_mtime_ns
    assert outcome(episodes=2).result.returns == pytest.approx(first.result.returns[:2], rel=1e-3)
    assert outcome(settings=QUICK | {"log_every": 7}).result.returns == first.result.returns
    assert checkpoint.stat().st_mtime_ns == written
    assert "was started with steps = 60" in outcome(settings=QUICK | {"steps": 70}).failure
    [unnamed] = sweep(write_plan(datasets="log.hdf5", settings=QUICK)).outcomes
    assert "was started with env = 'Point-v0'" in unnamed.failure
    write_hdf5("log.hdf5", point_arrays(seed=1))
    assert "is not the data" in outcome(episodes=2).failure


def test_two_sweeps_of_one_plan_share_the_work(point_file, unbroken, brake):
    arguments = ("sweep", write_plan(datasets=str(point_file), settings=SLOW), "--env", SLOW_ENV)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(*UWCQL, *arguments, **pipes) as first:
        wait_for(lambda: saved_step(Path("sweeps/plan/runs/point/uwcql/seed-0")))
        with running(*forked(), *arguments, **pipes) as second:
            assert second.stderr.readline() == "Runs: 1, of which 0 are finished\n"
            with pytest.raises(subprocess.TimeoutExpired):  # it waits for the run, and does not call it a failure
                second.wait(timeout=1)
            brake.unlink()
            tables = [process.communicate(timeout=200)[0] for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0)
    assert tables[0] == tables[1]
    assert tables[0].startswith(Path("sweeps/plan/table.md").read_text())
    assert_equal_to(unbroken[:1])


def test_data_with_no_environment_fails_before_it_trains(point_file, forked_workers):
    [outcome] = sweep(write_plan(datasets=str(point_file))).outcomes
    assert "--env" in outcome.failure
    assert not outcome.job.folder.exists()


def test_a_killed_run_fails_alone_and_a_stopped_sweep_goes_on(point_file, unbroken, brake):
    plan = write_plan(datasets=str(point_file), seeds=[0, 1], settings=SLOW)
    folders = [Path(f"sweeps/plan/runs/point/uwcql/seed-{seed}") for seed in (0, 1)]
    with running(*UWCQL, "sweep", plan, "--env", SLOW_ENV, "--workers", 1, stderr=subprocess.PIPE) as process:
        wait_for(lambda: saved_step(folders[0]))
        psutil.Process(process.pid).children()[0].kill()
        wait_for(lambda: saved_step(folders[1]))
        [child] = psutil.Process(process.pid).children()
        process.terminate()
        errors = process.communicate()[1]
    assert (process.returncode, child.is_running()) == (130, False)
    assert "seed 0: failed. Its process was ended by signal 9" in errors
    assert all(0 < saved_step(folder) < 200 for folder in folders)
    brake.unlink()
    assert "Runs: 2, of which 0 are finished" in uwcql("sweep", plan, "--env", SLOW_ENV).stderr
    assert_equal_to(unbroken)


def test_a_dask_cluster_finishes_after_losing_a_worker(point_file, unbroken, brake):
    address, dask = f"tcp://127.0.0.1:{free_port()}", (warm.python(), "-m", "dask")
    local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    plan = write_plan(datasets=str(point_file), seeds=[0, 1], settings=SLOW)
    folders = [Path(f"sweeps/plan/runs/point/uwcql/seed-{seed}") for seed in (0, 1)]
    with ExitStack() as stack:
        stack.enter_context(running(*dask, "scheduler", *local, "--port", address.split(":")[-1]))
        start_worker = (*dask, "worker", address, *local, "--nthreads", 1, "--no-nanny")
        workers = [stack.enter_context(running(*start_worker)) for _ in range(2)]
        with Client(address, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
        process = stack.enter_context(running(*forked(), "sweep", plan, "--env", SLOW_ENV, "--scheduler", address))
        wait_for(lambda: all(map(saved_step, folders)))
        os.kill(workers[0].pid, signal.SIGKILL)
        assert all(saved_step(folder) < 200 for folder in folders)
        workers[0].wait()
        brake.unlink()
        assert process.wait(timeout=200) == 0
    assert_equal_to(unbroken)


def test_a_missing_scheduler_and_a_foreign_folder_are_named(point_file):
    plan = write_plan(datasets=str(point_file))
    [line] = uwcql("sweep", plan, "--scheduler", f"127.0.0.1:{free_port()}", status=1).stderr.splitlines()[1:]
    assert "No Dask scheduler answers" in line
    with pytest.raises(UwcqlError, match="something other than a sweep"):
        sweep(plan, out=".")


def test_a_folder_of_a_table_and_other_data_is_swept_with_columns_and_references(point_file, forked_workers):
    Path("data").mkdir()
    shutil.copy(point_file, "data/arrays.hdf5")
    write_plant_log("data/log.csv", {name: name for name in ("level", "pressure", "valve", "profit", "batch")})
    columns = {"obs": ["level", "pressure"], "action": "valve", "reward": "profit", "episode": "batch"}
    plan = write_plan(datasets="data", episodes=2, settings=QUICK | {"columns": columns, "references": [-50, 0]})
    outcomes = sweep(plan, env=ENV).outcomes
    assert [(job.dataset, failure) for job, _, failure in outcomes] == [("arrays", ""), ("log", "")]
    for _, result, _ in outcomes:
        assert result.score == pytest.approx(100 + 2 * result.mean_return)
        assert result.dataset_score == pytest.approx(100 + 2 * point_arrays()["rewards"].sum() / 200)
    assert RunFolder(outcomes[1].job.folder).card().observation_names == ["level", "pressure"]
    read_again = read_jobs(Path(plan), Path("sweeps/plan"), Path(), ENV)
    assert [job.result() for job in read_again] == [result for _, result, _ in outcomes]


def test_every_kind_of_dataset_is_found_in_a_folder_and_without_its_suffix():
    names = ["a.csv", "b.CSV", "c.csv.gz", "d.tsv", "e.parquet", "f.pq", "g.npz", "h.h5"]
    Path("data/old.csv").mkdir(parents=True)
    for name in [*names, "._a.csv", "notes.txt"]:
        Path("data", name).touch()
    assert [Path(job.settings["dataset"]).name for job in jobs_of("datasets = 'data'")] == names
    jobs = jobs_of("datasets = ['a', 'c', 'e', 'g']", "data")
    assert [Path(job.settings["dataset"]).name for job in jobs] == names[::2]


def test_a_plan_as_people_type_it():
    for name in ("a_medium-v2.hdf5", "b.hdf5", "notes.txt"):
        Path(name).touch()
    jobs = jobs_of(
        '\ufeff# Mine\r\nDatasets = "."\r\nAlgorithms = ["BC", "bc", "Paper"]\r\nseeds = [1, 2, 1]\r\n'
        "[Settings]\r\nDiscount = 0.9\r\n"
        '[variants.Calm]\r\nDatasets = "*medium*"\r\nseeds = [5]\r\nnudge-size = 1\r\ndiscount = 0.5\r\n'
    )
    expected = [(name, data, seed) for name in ("bc", "paper") for data in ("a_medium-v2", "b") for seed in (1, 2)]
    assert [(job.algorithm, job.dataset, job.seed) for job in jobs] == [*expected, ("calm", "a_medium-v2", 5)]
    assert [jobs[index].settings.get("discount") for index in (0, 4, 8)] == [None, 0.9, 0.5]
    [job] = jobs_of("datasets = 'a_medium-v2'\nalgorithms = 'TD3+BC'")
    assert (job.algorithm, Path(job.settings["dataset"]).name) == ("td3bc", "a_medium-v2.hdf5")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "datasets is missing"),
        ("datasets = []", "datasets = .* is not valid"),
        ("datasets = 'absent/*.hdf5'", "No dataset matches absent"),
        ("datasets = ['a.hdf5', 'a.h5']", "share the name a"),
        ("datasets = 'a.hdf5'\nseed = 1", "Did you mean 'seeds'"),
        ("dataset = 'a.hdf5'", "Did you mean 'datasets'"),
        ("datasets = 'a.hdf5'\nseeds = 3", "should be a valid list"),
        ("datasets = 'a.hdf5'\n[settings]\nseeds = [0]", "above the first"),
        ("datasets = 'a.hdf5'\n[variants.lr0.001]", "quote a name"),
        ("datasets = 'a.hdf5'\n[variants.cql]\nalgo = 'bc'", "mislabel"),
        ("datasets = 'a.hdf5'\nalgorithms = 'bc'\n[settings]\ndiscount = 0.5", "none of its algorithms reads"),
        ("datasets = 'a.hdf5'\nsteps = 1", r"under \[settings\]"),
        ("datasets = 'a.hdf5'\nalgorithms = 'iql'", "no algorithm 'iql'"),
        ("datasets = 'a.hdf5'\n[settings]\nsteps = 0", "steps = 0 is not valid"),
        ("datasets = 'a.hdf5'\n[settings]\nseed = 1", "Put `seeds` above"),
        ("datasets = 'a.hdf5'\n[settings]\nsteps = [1, 2]", "must be one value"),
        ("datasets = 'a.hdf5'\n[settings]\nreferences = [5, 0]", "expert's higher one"),
        ("datasets = 'a.hdf5'\n[settings]\nreferences = [[0, 1], [0, 2]]", "references = .* is not valid"),
        ("datasets = 'a.hdf5'\n[settings]\ncolumns = {prize = 'x'}", "no column role 'prize'"),
        ("datasets = 'some/id-v0'\n[settings]\ncolumns = {reward = 'x'}", "none of the datasets .* is a table"),
        ("datasets = 'a.hdf5'\n[variants.'../up']", "names a folder"),
        ("datasets = 'a.hdf5'\n[variants.bc]\ndiscount = 0.5", "no effect on bc"),
        (f"datasets = 'a.hdf5'\nseeds = {list(range(6000))}\nalgorithms = ['bc', 'cql']", "limit of 10,000"),
    ],
    ids=lambda text: text[-25:],
)
def test_a_bad_plan_is_refused_before_any_run(text, message):
    for name in ("a.hdf5", "a.h5"):
        Path(name).touch()
    with pytest.raises(UwcqlError, match=message):
        jobs_of(text)


VALUES = st.recursive(
    st.integers(-5, 5) | st.text("ab*/ .", max_size=4) | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["bc", "seeds", "steps"]), inner),
)


@given(st.dictionaries(st.sampled_from(sorted(Plan.model_fields.keys() - {"datasets"})), VALUES))
def test_any_plan_gives_jobs_or_a_message(tmp_path_factory, table):
    folder = tmp_path_factory.mktemp("plan")
    (folder / "plan.toml").write_text(tomli_w.dumps({"datasets": "some/id-v0"} | table))
    try:
        jobs, message = read_jobs(folder / "plan.toml", folder, folder, None), None
    except UwcqlError as error:
        jobs, message = None, str(error)
    if jobs is None:
        assert len(message.split()) > 3
        assert "\n" not in message
        return
    assert len({job.folder for job in jobs}) == len(jobs) > 0
    for job in jobs:
        assert job.folder.resolve().parent.parent == folder.resolve() / "runs/some/id-v0"
        assert (parse_config(job.settings).dataset, job.episodes) == ("some/id-v0", table.get("episodes", 10))


def outcome(dataset, algorithm, score, failure=""):
    settings = {"seed": 0, "steps": 9}
    job = Job(
        dataset=dataset, algorithm=algorithm, folder="x", settings=settings, env=None, episodes=3, evaluation_seed=0,
        data_changed=None,
    )  # fmt: skip
    result = Result(
        request={}, seconds=4, returns=[1], mean_return=1, score=score, dataset_return=2, dataset_score=10,
        curve=[Point(1, 1, score)],
    )  # fmt: skip
    return Outcome(job, None if failure else result, failure)


def test_means_cover_each_algorithms_datasets_and_hide_no_failure():
    outcomes = [outcome("a", "x", 10), outcome("a", "x", 20), outcome("b", "x", 45), outcome("c", "x", 90)]
    outcomes += [outcome("a", "y", 1), outcome("b", "y", 2), outcome("a", "z", 5), outcome("b", "z", 0, "It broke.")]
    assert write_markdown(outcomes, Path("table.md")).splitlines()[2:7] == [
        "| a | 10.0 | 15.0 ± 7.1 | 1.00 | 5.00 |",
        "| b | 10.0 | 45.0 | 2.00 | failed |",
        "| c | 10.0 | 90.0 |  |  |",
        "| mean of all 3 | 10.0 | 50.0 |  |  |",
        "| mean of the 2 given to y | 10.0 | 30.0 | 1.50 |  |",
    ]


def test_small_and_close_results_can_be_told_apart():
    outcomes = [outcome("a", "x", 0.97), outcome("a", "x", 0.98), outcome("a", "y", 0.012)]
    outcomes += [outcome("b", "x", 1000000.04), outcome("b", "y", 1000000.01)]
    first, second = (line.split(" | ")[2:] for line in write_markdown(outcomes, Path("table.md")).splitlines()[2:4])
    assert (first, second) == (["0.9750 ± 0.0071", "0.0120 |"], ["1000000.040", "1000000.010 |"])
    write_csv(outcomes, Path("results.csv"))
    assert [float(row["score"]) for row in rows(".")] == [each.result.score for each in outcomes]


def test_a_datasets_name_stays_text():
    outcomes = [outcome(r"=a|<b>$\nosuch$", "x", 1)]
    assert r"| =a\|\<b\>\$\\nosuch\$ |" in write_markdown(outcomes, Path("table.md"))
    write_csv(outcomes, Path("results.csv"))
    assert rows(".")[0]["dataset"].startswith("'=a")
    write_curves(outcomes, Path("curves.png"))  # it would raise on the unknown symbol, if it read formulas
    assert Image.open("curves.png").format == "PNG"


def test_a_job_reads_its_dataset_once(point_file, monkeypatch):
    reads, read = [], loading.read_format
    monkeypatch.setattr(loading, "read_format", lambda path, *how: reads.append(path) or read(path, *how))
    plan = write_plan(datasets=str(point_file), episodes=2, settings=QUICK | {"env": "Point-v0", "steps": 2})
    [job] = read_jobs(Path(plan), Path("out"), Path(), None)
    work(job)
    assert (reads, len(job.result().returns)) == ([point_file], 2)
