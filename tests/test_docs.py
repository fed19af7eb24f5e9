import re
import tomllib

import pytest
from helpers import ROOT

from uwcql.serving import PolicyServer
from uwcql.trainer.config import TrainConfig

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_table_has_each_setting_with_its_default():
    section = (ROOT / "docs/training.md").read_text().split("## Settings")[1].split("##")[0]
    rows = re.findall(r"^\| `(\w+)` \| ?(?:`(.*?)`)? \|", section, re.MULTILINE)
    listed = {name: tomllib.loads(f"value = {text}")["value"] if text else None for name, text in rows}
    assert listed == TrainConfig().model_dump()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("page", "printed"), [("README.md", "["), ("docs/serving.md", "INVALID_ARGUMENT")])
def test_the_client_examples_run(page, printed, hopper_policy, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    with PolicyServer(hopper_policy, port=0, metrics_port=0) as server:
        exec(example.replace("127.0.0.1:50051", server.address).replace("zeros(17)", "zeros(11)"), {})
    assert capsys.readouterr().out.startswith(printed)
