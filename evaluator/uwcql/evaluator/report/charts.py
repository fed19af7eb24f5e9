"""The report's figures, drawn from what `evaluate --json` prints and what a run logs.

The only text taken from those is a sensor's name, which is drawn as it is.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

WIDTH = 10
HEALTHY, FAULTY, FAINT = "#2563eb", "#c2410c", "#8a94a0"
CURVES = {
    "mean_return": "return",
    "critic_loss": "critic loss",
    "actor_loss": "actor loss",
    "imagined_reward": "reward of an imagined step",
    "q_value": "Q of the data's actions",
    "q_gap": "Q of rival actions, less the data's",
    "q_variance": "variance of Q",
}


def learning_curves(log: Sequence[Mapping[str, Any]], dataset_return: float | None) -> Figure | None:
    if not (names := [name for name in CURVES if any(name in line for line in log)]):
        return None
    figure, panels = _panels(len(names), columns=3, height=2.2)
    for axes, name in zip(panels, names, strict=True):
        axes.plot(
            *zip(*((line["step"], line[name]) for line in log if name in line), strict=True),
            ".-",
            color=HEALTHY,
            markersize=3,
        )
        axes.set_title(CURVES[name], fontsize="medium")
        if name == "mean_return" and dataset_return is not None:
            axes.axhline(dataset_return, color="black", linestyle=":", label="the dataset's mean")
            axes.legend(frameon=False)
    figure.supxlabel("updates", fontsize="medium")
    return figure


def predictions(traces: Sequence[Mapping[str, Any]], check: Mapping[str, Any]) -> Figure:
    """Each sensor's predictions over its logged values, and then the model's error by the steps that it looks ahead."""
    figure, (*panels, errors) = _panels(len(traces) + 1, columns=2, height=1.8)
    for axes, trace in zip(panels, traces, strict=True):
        for key, colour, width in (("logged", FAINT, 2.5), ("predicted", HEALTHY, 1.0)):
            pieces = np.array(trace[key], float)
            steps = np.arange(pieces.shape[1]) + (pieces.shape[1] - 1) * np.arange(len(pieces))[:, None]
            axes.plot(steps.T, pieces.T, color=colour, linewidth=width)[0].set_label(key)
        axes.set_title(trace["sensor"], fontsize="medium", parse_math=False)
    ahead = np.arange(1, check["steps"] + 1)
    errors.plot(ahead, check["errors"], ".-", color=HEALTHY)
    errors.plot(ahead, check["naive_errors"], ":", color="black", label="a guess with no dynamics")
    errors.set_title("error in deviations, by steps ahead", fontsize="medium")
    errors.set_ylim(bottom=0)
    errors.locator_params("x", integer=True)
    handles = [*panels[0].get_legend_handles_labels()[0], *errors.get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    return figure


def returns(evaluation: Mapping[str, Any]) -> Figure:
    figure, [axes] = _panels(1, columns=1, height=2.4)
    axes.plot(evaluation["seeds"], evaluation["returns"], "o", color=HEALTHY, label="the policy", markersize=4)
    if evaluation["fault"]:
        axes.plot(evaluation["seeds"], evaluation["fault"]["returns"], "x", color=FAULTY, label="with the fault")
    if evaluation["dataset_return"] is not None:
        axes.axhline(evaluation["dataset_return"], color="black", linestyle=":", label="the dataset's mean")
    axes.set(xlabel="seed", ylabel="return")
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def episodes(traces: Sequence[Mapping[str, Any]], seeds: Sequence[int], onset: int | None = None) -> Figure:
    figure, panels = _panels(len(traces), columns=2, height=1.35)
    legend: dict[str, Any] = {}
    for axes, trace, seed in zip(panels, traces, seeds, strict=False):
        steps = trace["stride"] * np.arange(len(trace["uncertainty"]))
        axes.plot(steps, trace["uncertainty"], color=FAINT, linewidth=0.8, label="uncertainty")
        axes.plot(
            steps, np.minimum(trace["alarm_level"], 1.2), color=HEALTHY, linewidth=1.2, label="alarm level (1 fires it)"
        )
        if onset is not None:
            axes.axvline(onset, color="black", linestyle=":", label="the fault starts")
        if trace["alarm_step"] is not None:
            axes.axvspan(trace["alarm_step"], steps[-1] + trace["stride"], color=FAULTY, alpha=0.15, label="alarm on")
        axes.set(ylim=(0, 1.25), yticks=[0, 1], ylabel=f"seed {int(seed)}")
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(handles=legend.values(), loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("step", fontsize="medium")
    return figure


def _panels(count: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH, rows * height + 0.6), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels
