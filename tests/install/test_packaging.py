"""Installs into clean environments, which alone can show a missing dependency or file. These need a package index."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, ROOT, free_port, running, serving, uwcql, write_settings
from numpy.testing import assert_allclose
from other_runtime import answers
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from uwcql.trainer import calibrate, export

pytestmark = pytest.mark.install


@pytest.fixture(autouse=True)
def _only_what_is_installed(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, requirement):
    if not folder.exists():
        run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)
    return (folder / "bin/uwcql",)


def site_packages(folder):
    return sysconfig.get_path("purelib", "venv", {"base": folder})


def lend_torch(folder):
    """Lets an environment use our torch and its gigabytes of CUDA libraries. pip installs torch's other needs.

    The links lie outside the environment, so that pip can neither write nor uninstall through them.
    """
    links = folder.with_name("lent")
    links.mkdir()
    lent = {
        file.parts[0]: distribution.locate_file(file.parts[0])
        for distribution in metadata.distributions()
        if re.fullmatch("torch|triton|(cuda|nvidia)-.+", canonicalize_name(distribution.name))
        for file in distribution.files
        if file.parts[0] != ".."  # a script
    }
    for name, target in lent.items():
        (links / name).symlink_to(target)
    Path(site_packages(folder), "lent.pth").write_text(f"{links}\n")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # through the source distribution
    [wheel] = folder.glob("*.whl")
    return wheel


def test_the_wheel_is_one_namespace_with_its_data(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"uwcql"}
    assert {"uwcql/protos/policy.proto", "uwcql/trainer/data/halfcheetah_medium.npz"} <= set(names)
    sources = {path.relative_to(part).as_posix() for part in ROOT.iterdir() for path in part.glob("uwcql/**/*.py")}
    assert {name for name in names if name.endswith(".py")} == sources
    assert "uwcql/__init__.py" not in names  # it would hide the other folders from an editable install


def test_each_extra_of_the_wheel_is_enough_for_its_commands(wheel, tmp_path, hopper_policy):
    command = install(tmp_path / "env", wheel)
    assert 'pip install "uwcql[eval]"' in uwcql("evaluate", command=command, status=1).stderr

    install(tmp_path / "env", f"{wheel}[eval]")
    uwcql("evaluate", hopper_policy, command=command)
    assert 'pip install "uwcql[train]"' in uwcql("train", command=command, status=1).stderr

    installed = {found.name: found for found in metadata.distributions(path=[site_packages(tmp_path / "env")])}
    assert "torch" not in installed
    # The commands would find the lent torch even if the extra did not ask for it.
    needs = map(Requirement, installed["uwcql"].requires)
    assert any(need.name == "torch" and need.marker.evaluate({"extra": "train"}) for need in needs)
    lend_torch(tmp_path / "env")
    install(tmp_path / "env", f"{wheel}[train]")
    uwcql("train", "--config", write_settings("quick.toml", **QUICK), command=command)
    uwcql("export", command=command)
    Path("plan.toml").write_text("datasets = 'uwcql/halfcheetah-medium-v0'\nepisodes = 1\nsettings = {steps = 2}")
    uwcql("sweep", "plan.toml", command=command)
    assert "uwcql[all]" in uwcql("sweep", "plan.toml", "--scheduler", "127.0.0.1:1", command=command, status=1).stderr
    with serving(command=command) as server:
        result = json.loads(uwcql("evaluate", server.address, "--json", command=command).stdout)
    assert (result["env_id"], len(result["returns"])) == ("HalfCheetah-v5", 10)
    demo = uwcql("demo", "--steps", 20, "--device", "cpu", command=command).stdout
    assert 35 < float(re.search(r"normalized score +-?[\d.]+ \(dataset: ([\d.]+)\)", demo)[1]) < 45
    assert 'uwcql_uncertainty_count{model="policy"} 22000.0' in demo


def test_a_git_url_installs_what_the_wheel_holds(wheel, tmp_path):
    run("git", "init", "--bare", "repository")
    git = ("git", f"--git-dir={tmp_path}/repository", f"--work-tree={ROOT}")
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--no-gpg-sign", "--message=copy")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target=site", f"git+file://{tmp_path}/repository")
    with zipfile.ZipFile(wheel) as archive:
        for name in (name for name in archive.namelist() if name.startswith("uwcql/")):
            assert Path("site", name).read_bytes() == archive.read(name)


def test_the_dockerfiles_commands_install_start_and_check_a_server(tmp_path, point_policy):
    """No image is built: the instructions run here, with their folders moved into a temporary one."""
    text = (ROOT / "Dockerfile").read_text()
    for folder in ("/src", "/opt/uwcql", "/models"):
        text = text.replace(folder, f"{tmp_path}{folder}")
    instructions = [line.split(maxsplit=1) for line in text.splitlines() if line and not line.startswith("#")]
    last = dict(instructions)
    assert last["USER"].split(":")[0] not in ("0", "root")

    Path("src").mkdir()
    for name in (line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, Path("src", name))
    for words in (shlex.split(rest) for kind, rest in instructions if kind == "RUN"):
        run(*(sys.executable if word == "python" else word for word in words))
    shutil.rmtree("src")
    installed = run("opt/uwcql/bin/pip", "freeze")
    assert "onnxruntime" in installed
    assert not [name for name in ("torch", "mujoco", "gymnasium") if name in installed]

    Path("models").mkdir()
    shutil.copy(point_policy, "models/policy.onnx")
    env = dict(os.path.expandvars(rest).split("=", 1) for kind, rest in instructions if kind == "ENV")
    env |= {"UWCQL_HOST": "127.0.0.1", "UWCQL_PORT": str(free_port()), "UWCQL_METRICS_PORT": "0"}
    env |= {"UWCQL_METRICS_HOST": "127.0.0.1", "UWCQL_HEALTH_PORT": str(free_port())}
    health_check = json.loads(last["HEALTHCHECK"].split("CMD")[1])
    with running(*json.loads(last["ENTRYPOINT"]), env=env, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline().startswith("Serving")
        uwcql(command=health_check, env=env)
        server.terminate()
        assert server.wait(timeout=30) == 0
    uwcql(command=health_check, env=env, status=1)


def test_files_run_on_the_oldest_onnxruntime_that_the_manual_names():
    """Or on the oldest since then that was built for this Python."""
    manual, stored = (ROOT / "docs/formats.md").read_text(), ROOT / "tests/stored/version-1"
    named = Version(re.search(r"^\| onnxruntime \| ([\d.]+)", manual, re.MULTILINE)[1])
    run(sys.executable, "-m", "venv", "old")
    offered = re.search("Available versions: (.*)", run("old/bin/pip", "index", "versions", "onnxruntime"))[1]
    oldest = min(version for version in map(Version, offered.split(",")) if version >= named)
    run("old/bin/pip", "install", "--no-compile", "--no-deps", f"onnxruntime=={oldest}", "numpy")
    for path in (
        export(shutil.copytree(stored / "finished", "finished")),  # export writes in a run
        export(stored / "finished", actor_only=True),
        calibrate(stored / "policy.onnx", stored / "recording", "mended.onnx"),
        ROOT / "tests/stored/version-2/policy.onnx",
        export(ROOT / "tests/stored/version-2/finished", "with-history.onnx", actor_only=True),
    ):
        run("old/bin/python", "-I", ROOT / "tests/other_runtime.py", path, "answers.npz")
        with np.load("answers.npz") as old:
            for name, expected in answers(path).items():
                assert_allclose(old[name], expected, rtol=1e-2, atol=1e-3, strict=True, err_msg=f"{path}: {name}")
