"""A sweep's learning curves: a panel for each dataset, a colour for each algorithm, and a line for each seed."""

import math
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from uwcql.support.atomic_files import staged
from uwcql.trainer.sweeps.tables import Outcome, algorithm_names, by_dataset, finished

PANEL_INCHES = (3.2, 2.2)
MAX_COLUMNS = 5
COLOURS = [*TABLEAU_COLORS, "black", "lime", "gold", "magenta", "navy", "teal"]
_DATA_STYLE: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1}


def write_curves(outcomes: list[Outcome], path: Path) -> None:
    cells = by_dataset(outcomes)
    colours = dict(zip(algorithm_names(outcomes), cycle(COLOURS)))
    columns = min(len(cells), MAX_COLUMNS)
    rows = math.ceil(len(cells) / columns)
    figure = Figure((max(columns, 2) * PANEL_INCHES[0], rows * PANEL_INCHES[1] + 1), layout="constrained")
    for index, (dataset, row) in enumerate(cells.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        axes.set_title(dataset, fontsize="medium", parse_math=False)
        if finished_runs := finished(row):
            result = finished_runs[0]
            if result.dataset_mark is not None:
                axes.axhline(result.dataset_mark, **_DATA_STYLE)
            axes.set_ylabel("return" if result.score is None else "score")
        else:
            axes.text(0.5, 0.5, "failed", horizontalalignment="center")
        for layer, (name, results) in enumerate(row.items()):
            for curve in (result.curve for result in results if result):
                values = [point.mean_return if point.score is None else point.score for point in curve]
                seconds = [point.seconds for point in curve]
                axes.plot(seconds, values, ".-", color=colours[name], linewidth=1, markersize=3, zorder=100 - layer)
        axes.set_xlim(left=0)
    figure.supxlabel("seconds of training", fontsize="medium")
    handles = [*(Line2D([], [], color=colour) for colour in colours.values()), Line2D([], [], **_DATA_STYLE)]
    figure.legend(handles, [*colours, "dataset"], loc="outside upper center", ncols=2 * max(columns, 2), frameon=False)
    with staged(path) as staging:
        figure.savefig(staging)
