"""When memory or disk space runs out."""

import sys
from pathlib import Path

import h5py
import pytest
import torch
import typer
from helpers import point_arrays, uwcql, write_hdf5

from uwcql.cli.failures import reporting_errors
from uwcql.protos.errors import UwcqlError
from uwcql.trainer import load_dataset
from uwcql.trainer.data.readers import hdf5_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's limits for a process")


def limited(limit, size):
    setting = f"import resource; resource.setrlimit(resource.{limit}, ({size}, {size}))"
    return (sys.executable, "-B", "-c", f"{setting}; from uwcql.cli import main; main()")


def test_a_file_too_large_for_memory_is_not_called_damaged():
    with h5py.File("large.hdf5", "w") as file:
        for name in ("observations", "actions", "rewards", "terminals"):
            file.create_dataset(name, (9 * 10**8,), "f8", chunks=True)
    [line] = uwcql("inspect", "large.hdf5", command=limited("RLIMIT_DATA", 4 * 10**9), status=1).stderr.splitlines()
    assert line.startswith("Error: out of memory (Cannot read large.hdf5: Unable to allocate")


def test_a_library_with_words_of_its_own_for_it_gives_a_memory_error(monkeypatch):
    def read_array(*_):
        raise OSError("Can't synchronously read data (memory allocation failed for raw data chunk)")

    monkeypatch.setattr(hdf5_files, "read_array", read_array)
    with pytest.raises(MemoryError, match=r"log\.h5"):
        load_dataset(write_hdf5("log.h5", point_arrays(1)))


def blame_the_file():
    raise UwcqlError("The file is damaged.") from MemoryError()


@pytest.mark.parametrize("command", [lambda: bytearray(2**60), lambda: torch.empty(2**58), blame_the_file])
def test_a_command_says_so_in_one_line(command, capsys):
    with pytest.raises(typer.Exit):
        reporting_errors()(command)()
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: out of memory")


@pytest.mark.parametrize("size", [100, 200_000])
def test_collecting_on_a_full_disk_fails_cleanly(size):
    arguments = ("collect", "random", "--env", "Hopper-v5", "--out", "new/hopper-v0")
    failed = uwcql(*arguments, command=limited("RLIMIT_FSIZE", size), status=1)
    assert failed.stderr == "Error: Cannot write new/hopper-v0: File too large. Nothing was kept.\n"
    assert list(Path().iterdir()) == []
