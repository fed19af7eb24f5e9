import subprocess
import sys
from pathlib import Path

import pytest
from helpers import running

from uwcql.support.atomic_files import staged

WRITER = """
import sys, time, pathlib
from uwcql.support.atomic_files import staged
with staged(pathlib.Path(sys.argv[1])) as path:
    path.write_text("theirs")
    print(flush=True)
    input()
"""


def write(name, text):
    with staged(Path(name)) as path:
        path.write_text(text)


def listing():
    return sorted(path.name for path in Path().iterdir())


def test_a_write_clears_what_a_killed_one_left_and_spares_a_running_one():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        running(sys.executable, "-c", WRITER, "killed.txt", **pipes) as killed,
        running(sys.executable, "-c", WRITER, "slow.txt", **pipes) as slow,
    ):
        killed.stdout.readline(), slow.stdout.readline()
        killed.kill()
        killed.wait()
        Path(".uwcql-partial-without-a-lock/data").mkdir(parents=True)
        write("ours.txt", "ours")
        slow.communicate("\n")
    assert listing() == ["ours.txt", "slow.txt"]
    assert Path("slow.txt").read_text() == "theirs"


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    write("kept.txt", "old")
    with pytest.raises(TypeError):
        write("kept.txt", None)
    assert (listing(), Path("kept.txt").read_text()) == (["kept.txt"], "old")


def test_a_link_to_a_file_is_replaced_and_a_link_to_a_folder_is_followed():
    write("archive/v1.txt", "archived")
    Path("current.txt").symlink_to("archive/v1.txt")
    Path("elsewhere").symlink_to("archive")
    write("current.txt", "new")
    write("elsewhere/v2.txt", "second")
    texts = [Path(name).read_text() for name in ("archive/v1.txt", "current.txt", "archive/v2.txt")]
    assert texts == ["archived", "new", "second"]
