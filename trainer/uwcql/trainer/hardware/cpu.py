"""Getting the most out of a CPU: its precision, its threads and its allocator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch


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
    """Make glibc keep freed memory, which spares each update its page faults.

    It keeps blocks up to the size of the largest that it has freed, of 32 MiB at most, so this frees one of 31 MiB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)
