"""The tests also pass as a background job, which a shell starts with SIGINT ignored."""

import signal
import subprocess
import sys

from helpers import running


def test_sigint_stops_a_child_process():
    with running(sys.executable, "-uc", "import time; print(); time.sleep(60)", stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert child.wait(timeout=10) == -signal.SIGINT


def test_it_does_so_in_a_background_job_too():
    inner = f"{__file__}::{test_sigint_stops_a_child_process.__name__}"
    command = ["sh", "-c", '"$@" & wait $!', "sh", sys.executable, "-m", "pytest", "-p", "no:cacheprovider", inner]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout
