"""Writing the HTML report, and reading a saved evaluation for it."""

import base64
import io
import json
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from uwcql.evaluator import digits
from uwcql.evaluator.report import charts
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.support.atomic_files import check_suffix, staged

MAX_EVALUATION_BYTES = 2**25


def write_report(
    out: Path,
    title: str,
    evaluation: Mapping[str, Any] | None = None,
    run: Mapping[str, Any] | None = None,
    log: Sequence[Mapping[str, Any]] = (),
    judgement: Mapping[str, Any] | None = None,
) -> None:
    """Write the HTML page to `out`.

    `evaluation` is what `evaluate --json` prints, `run` is what `inspect` says of a run, `log` is that run's
    metrics, and `judgement` what its dynamics model said.
    """
    check_suffix(out, ".html")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "image": _data_url,
        "number": _or_absent(digits.number),
        "percent": _or_absent(digits.percent),
        "formatted": _or_absent(format),
    }
    template = environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8"))
    try:
        page = template.render(
            title=title, evaluation=evaluation, run=run, log=log, judgement=judgement, charts=charts, digits=digits
        )
    except (LookupError, TypeError, ValueError, ArithmeticError, jinja2.UndefinedError) as error:
        raise UwcqlError(
            f"{title} is damaged, or is not a run or what `evaluate --json` prints: {first_line(error)}"
        ) from error
    with staged(out) as path:
        path.write_text(page, encoding="utf-8")


def read_evaluation(path: Path) -> Mapping[str, Any]:
    if path.stat().st_size > MAX_EVALUATION_BYTES:
        raise UwcqlError(f"{path} is too large for an evaluation: the limit is {MAX_EVALUATION_BYTES} bytes.")
    try:
        evaluation = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UwcqlError(f"{path} is not JSON: {first_line(error)}") from None
    if not isinstance(evaluation, dict) or "returns" not in evaluation:
        raise UwcqlError(f"{path} is not what `uwcql evaluate --json` prints.")
    return evaluation


def _data_url(figure: Figure) -> str:
    figure.savefig(drawing := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"


def _or_absent(write: Callable[..., str]) -> Callable[..., str]:
    """Wrap a formatting function so that it writes None as "n/a"."""
    return lambda value, *options: "n/a" if value is None else write(value, *options)
