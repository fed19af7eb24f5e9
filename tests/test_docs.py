import json
import re
import shlex
import tomllib
from contextlib import ExitStack
from pathlib import Path

import oven
import pytest
from helpers import QUICK, ROOT, fetch, serving, uwcql, write_settings

from uwcql.serving import PolicyServer
from uwcql.trainer import load_dataset
from uwcql.trainer.algorithms.recipes import ALGORITHMS, parse_config, used_settings
from uwcql.trainer.data import collecting
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.sweeps.plan import read_jobs

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "CHANGELOG.md"]


def test_the_settings_table_has_each_setting_with_its_default():
    section = (ROOT / "docs/training.md").read_text().split("## Settings")[1].split("##")[0]
    rows = re.findall(r"^\| `(\w+)` \| ?(?:`(.*?)`)? \|", section, re.MULTILINE)
    listed = {name: tomllib.loads(f"value = {text}")["value"] if text else None for name, text in rows}
    assert listed == TrainConfig().model_dump()


def test_the_table_of_the_other_algorithms_has_their_settings():
    section = (ROOT / "docs/training.md").read_text().split("### Settings of the other")[1].split("##")[0]
    (_, *recipes), *rows = (re.findall(r"[^|` ]+", line) for line in section.splitlines() if line.startswith("| "))
    assert {row[0] for row in rows} == set().union(*(algorithm.defaults for algorithm in ALGORITHMS.values()))
    for column, recipe in enumerate(recipes, 1):
        used = used_settings(parse_config({"preset" if recipe == "paper" else "algo": recipe}))
        listed = {row[0]: json.loads(row[column]) for row in rows if row[column] != "-"}
        assert listed == {row[0]: used[row[0]] for row in rows if row[0] in used}


def test_the_sweep_plans_are_valid():
    for name in (
        "hopper_medium-v2.hdf5",
        "hopper_medium_replay-v2.hdf5",
        "walker2d_medium-v2.hdf5",
        "halfcheetah_medium-v2.hdf5",
    ):
        Path(name).touch()
    [example] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.DOTALL)
    Path("example.toml").write_text(example)
    for plan, runs in (
        (Path("example.toml"), 10),
        (ROOT / "benchmarks/scores.toml", 4 * 2 + 4 * 10),
        (ROOT / "benchmarks/paper.toml", 2 * 4),
    ):
        assert len(read_jobs(plan, Path("out"), Path(), None)) == runs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("page", "printed"),
    [("README.md", "["), ("docs/api.md", "INVALID_ARGUMENT"), ("docs/uncertainty.md", "True ('obs_")],
)
def test_the_client_examples_run(page, printed, hopper_policy, capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    with PolicyServer(hopper_policy, port=0, metrics_port=0) as server:
        for example in examples:
            exec(example.replace("127.0.0.1:50051", server.address).replace("zeros(17)", "zeros(11)"), {})
    assert capsys.readouterr().out.startswith(printed)


@pytest.mark.parametrize(
    ("page", "product", "content"),
    [("README.md", "report.html", b"Returns in HalfCheetah-v5"), ("docs/own-data.md", "policy.onnx", b"TI-1.PV")],
)
def test_the_commands_of_the_guides_run_in_order(page, product, content, monkeypatch, capsys):
    """As written, but with little data, a short run and few episodes, and on free ports."""
    if page == "README.md":
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
        monkeypatch.setattr(collecting, "BUILTIN_EPISODES", 3)
        load_dataset()
    oven.write_log("oven.csv")
    block = next(
        block
        for block in re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        if "uwcql train" in block
    )
    with ExitStack() as stack:
        for command, *arguments in (
            shlex.split(line, comments=True)[1:] for line in block.replace("\\\n", "").splitlines()
        ):
            if command == "serve":
                server = stack.enter_context(serving(*arguments))
                continue
            arguments += {
                "train": ["--config", write_settings("quick.toml", **QUICK)],
                "estimate": ["--steps", 20],
                "evaluate": ["--episodes", 1],
                "report": ["--episodes", 1],
            }.get(command, [])
            uwcql(command, *([server.address] if command == "evaluate" else []), *arguments)
        if page == "docs/own-data.md":
            loop, _ = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
            exec(loop.replace("127.0.0.1:50051", server.address), {})
            assert capsys.readouterr().out.startswith("{'HEAT.OP': 5")
    assert content in Path(product).read_bytes()


def test_every_metric_and_server_option_is_in_the_manual(point_policy, other_point_policy):
    with PolicyServer(point_policy, port=0, metrics_port=0, shadow=other_point_policy, record="seen") as server:
        scraped = set(re.findall(r"^# TYPE (uwcql_\w+)", fetch(server.metrics_url), re.MULTILINE))
    assert scraped == set(re.findall(r"^\| `(uwcql_\w+)`", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    options = set(re.findall(r"^  (--[\w-]+)", uwcql("serve", "--help").stdout, re.MULTILINE)) - {"--help"}
    assert options == set(re.findall(r"^\| `(--[\w-]+)", (ROOT / "docs/serving.md").read_text(), re.MULTILINE))
