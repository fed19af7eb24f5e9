import json
import os
import re
import shlex
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from helpers import OWN_PACKAGE, QUICK, UWCQL, free_port, running, serving, uwcql, wait_for, write_settings

from uwcql.serving import LocalPolicy
from uwcql.trainer import load_dataset

# A forked command has every module imported already, so each command also runs once like this.
fresh = partial(uwcql, command=UWCQL, env=OWN_PACKAGE)

# The tests of the wheel run the demo at its full size.
SMALL_DEMO = """
import functools
from uwcql.cli import main
from uwcql.trainer.demo import running
from uwcql.trainer.data import collecting
collecting.BUILTIN_EPISODES = 10
running.train = functools.partial(running.train, dynamics_steps=20, calibration_steps=2000, evaluation_episodes=1)
main()
"""


def suggested(output):
    """The arguments of the command that another ended by printing."""
    return shlex.split(re.fullmatch(r"Next: uwcql (.*)", output.splitlines()[-1])[1])


def test_each_command_prints_a_next_one_that_works():
    env = ("--env", "helpers:Point-v0")
    collected = fresh("collect", "random", *env, "--episodes", 5, "--out", "my data")
    trained = fresh(*suggested(collected.stdout), "--config", write_settings("quick.toml", **QUICK))
    assert re.search(r"60/60 \[\d\d:\d\d<00:00, +[\d.]+step/s, return -\d+", trained.stderr)
    exported = fresh(*suggested(trained.stdout))
    assert suggested(exported.stdout) == ["serve", "policy.onnx"]
    with serving() as server:
        evaluate = suggested(server.stdout.readline())
        assert "--env PACKAGE:ID" in uwcql(*evaluate, env=OWN_PACKAGE, status=1).stderr
        report = fresh(*evaluate, *env).stdout
    for line in (r" +9 +20 +-\d", "mean return .* 95% interval", "normalized score  none", "uncertainty ", "latency "):
        assert re.search(f"^{line}", report, re.MULTILINE)
    fresh(*suggested(report)[:1], "policy.onnx", *suggested(report)[2:])
    assert "Point-v0" in Path("report.html").read_text()


def test_the_other_commands_work_in_a_fresh_process(other_point_policy, point_file, server):
    assert json.loads(fresh("inspect", point_file, "--json").stdout)["transitions"] == 4000
    assert json.loads(fresh("estimate", other_point_policy, point_file, "--steps", 5, "--json").stdout)["horizon"] == 20
    assert suggested(fresh("calibrate", other_point_policy, point_file, "--out", "new.onnx").stdout)[1] == "new.onnx"
    assert LocalPolicy("new.onnx").card.calibration != LocalPolicy(other_point_policy).card.calibration
    assert fresh("health", server.address).stdout == "SERVING\n"


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_stopped_collection_can_be_started_again(stop):
    arguments = ("collect", "random", "--env", "Hopper-v5", "--out", "data", "--episodes")
    with running(*UWCQL, *arguments, 100_000) as process:
        wait_for(lambda: list(Path().rglob("main_data.hdf5")))
        process.send_signal(stop)
        process.wait()
    assert stop == signal.SIGKILL or not Path("data").exists()
    uwcql(*arguments, 1, "--out", "beside")
    assert not list(Path().rglob(".uwcql-partial-*"))
    uwcql(*arguments, 2)
    assert [load_dataset(folder).summary().episodes for folder in ("beside", "data")] == [1, 2]


def test_json_is_alone_on_standard_output(hopper_policy):
    result = json.loads(uwcql("evaluate", hopper_policy, "--json", "--episodes", 3).stdout)
    assert result["env_id"] == "Hopper-v5"
    assert result["mean_return"] == pytest.approx(sum(result["returns"]) / 3)
    assert 0 < result["normalized_score"] < 100


def test_the_demo_shows_both_scores_and_the_scraped_uncertainty(tmp_path_factory):
    env = {"PATH": os.defpath, "MINARI_DATASETS_PATH": str(tmp_path_factory.mktemp("minari"))}
    output = uwcql("demo", "--steps", 20, "--device", "cpu", command=(sys.executable, "-c", SMALL_DEMO), env=env).stdout
    activation = re.fullmatch("First: (.*)", output.splitlines()[-2])[1]  # as after `make demo`
    uwcql(command=("bash", "-c", f"{activation} && uwcql --version"), env={"PATH": os.defpath})
    dataset_score = float(re.search(r"normalized score +-?[\d.]+ \(dataset: ([\d.]+)\)", output)[1])
    assert 35 < dataset_score < 45
    assert 'uwcql_uncertainty_count{model="policy"} 22000.0' in output  # twice 10 episodes, and the 2 that are plotted
    assert "With the fault weak-motor:step=500" in output
    assert Path(re.search(r"episode is (.*)", output)[1]).read_bytes().startswith(b"\x89PNG")
    assert Path(suggested(output)[1]).is_file()
    assert [path.name for path in Path().iterdir()] == ["runs"]


def test_server_options_come_from_the_environment(point_policy):
    port, metrics_port = free_port(), free_port()
    variables = {"UWCQL_POLICY": str(point_policy), "UWCQL_PORT": str(port), "UWCQL_METRICS_PORT": str(metrics_port)}
    with serving(ports=(), env=os.environ | variables) as server:
        assert (server.address, server.metrics_url) == (f"127.0.0.1:{port}", f"http://127.0.0.1:{metrics_port}/metrics")
        [line] = uwcql("serve", env=variables, status=1).stderr.splitlines()
        assert "the port is in use" in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train absent.hdf5", "no file or folder absent.hdf5"),
        ("train --config absent.toml", "absent.toml: No such file"),
        ("train --resume", "no run under ./runs"),
        ("demo --device abacus", "device"),
        ("export", "start with `uwcql train`"),
        ("export --out notes.txt", "ends in .onnx"),
        ("serve", "`uwcql export` writes one"),
        ("serve --port 70000", "Ports go from 0 to 65535"),
        ("evaluate 127.0.0.1:{port}", "No server answers"),
        ("evaluate http://127.0.0.1:{port}", "not an address like 127.0.0.1:50051"),
        ("evaluate 50051", "neither a policy file nor a server's HOST:PORT"),
        ("health 127.0.0.1:{port}", "No server answers"),
        ("collect random", "Name one with --env"),
        ("collect random --env Hopper-v5 --episodes 0", "from 1 to"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause):
    result = uwcql(*arguments.format(port=free_port()).split(), status=1)
    [line] = result.stderr.splitlines()
    assert cause in line
    assert (result.stdout, list(Path().iterdir())) == ("", [])


def test_help_imports_nothing_heavy():
    imports = uwcql("--help", command=(sys.executable, "-X", "importtime", "-m", "uwcql.cli")).stderr
    assert re.search(r"\btyper\b", imports)
    assert not re.search(r"\b(numpy|grpc|torch|onnxruntime|gymnasium)\b", imports)


@pytest.mark.parametrize("module", ["uwcql.serving", "uwcql.trainer.exporting.from_run"])
def test_telemetry_is_off_before_onnxruntime_loads(module, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    spy = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, details: event == 'import' and details[0] == 'onnxruntime'"
        " and print(os.environ.get('ORT_DISABLE_TELEMETRY')))\n"
        f"import {module}"
    )
    assert uwcql(command=(sys.executable, "-c", spy)).stdout == "1\n"
