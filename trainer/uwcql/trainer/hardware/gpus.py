"""Which GPUs the installed torch can run. As a program, it prints `survey()` as JSON on its last line."""

import json
import logging
import warnings
from typing import Literal

import torch

from uwcql.protos.errors import UwcqlError, first_line

logger = logging.getLogger(__name__)


def choose_device(asked: Literal["auto", "cpu", "cuda"]) -> Literal["cpu", "cuda"]:
    """The device to train on. If no GPU is usable, `auto` falls back to the CPU and `cuda` raises.

    A resumed run asks for the device that it started on, so it never changes device.
    """
    if asked == "cpu":
        return "cpu"
    count, problem = _count_gpus()
    if count and not (problem := _why_unusable("cuda")):
        return "cuda"
    if asked == "cuda":
        absence = f"torch {torch.__version__} finds no CUDA GPU here"
        raise UwcqlError(
            f"The device is cuda, but {problem or absence}. "
            "Install a torch and a driver that suit the GPU, or start a new run with --device cpu."
        )
    if problem:
        logger.warning("Training on the CPU, because %s.", problem)
    return "cpu"


def survey() -> list[str | None]:
    """For each visible GPU, why it cannot be used, or None if it can. A failing driver counts as one GPU."""
    count, problem = _count_gpus()
    return [problem] if problem else [_why_unusable(f"cuda:{index}") for index in range(count)]


def _count_gpus() -> tuple[int, str | None]:
    """The number of visible GPUs, and why CUDA cannot start, if it cannot.

    When the driver does not suit it, torch finds no GPU and gives the reason only as a warning.
    """
    with warnings.catch_warnings(record=True, action="always") as complaints:
        if torch.cuda.is_available():
            return torch.cuda.device_count(), None
    return 0, f"torch cannot start CUDA ({first_line(Warning(complaints[0].message))})" if complaints else None


def _why_unusable(device: str) -> str | None:
    """Why torch cannot run on this GPU, or None if it can.

    Torch calls a GPU available even if it has no code for that model, so this tries a real matrix product.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # its pages of advice are about all GPUs, not about this one
            ones = torch.ones(2, 2, device=device)
            (ones @ ones).sum().item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return f"torch {torch.__version__} cannot run on {device} ({first_line(error)})"
    return None


if __name__ == "__main__":
    print(f"\n{json.dumps(survey())}")
