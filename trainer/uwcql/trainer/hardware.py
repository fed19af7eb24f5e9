"""Choosing the device, precision and threads of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from uwcql.trainer.config import TrainConfig
from uwcql.trainer.gpus import choose_device

# An update's products are small, so more threads gain little, and all of them stall when one loses its core.
MAX_AUTOMATIC_THREADS = 2
AUTOMATIC = {"device": "auto", "precision": "auto", "threads": 0}


def resolve_hardware(config: TrainConfig) -> TrainConfig:
    """Replace each automatic setting by its value on this machine."""
    device = choose_device(config.device)
    precision = config.precision
    if precision == "auto":
        precision = cpu_precision() if device == "cpu" else "float32"
    threads = config.threads or min(torch.get_num_threads(), MAX_AUTOMATIC_THREADS)
    return config.model_copy(update={"device": device, "precision": precision, "threads": threads})


def cpu_precision() -> Literal["bfloat16", "float32"]:
    capabilities = torch.cpu.get_capabilities()
    return "bfloat16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "float32"


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """Spare each update its page faults: glibc keeps freed blocks up to the largest it has seen, of 32 MiB at most."""
    torch.empty(31 * 2**20, dtype=torch.uint8)
