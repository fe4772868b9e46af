"""The commands with their defaults, from start to end. No peer does these jobs."""

import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.timing import Job, Jobs

# Prints the peak memory at exit. A child's rusage would count the memory of the process that forked it.
_COMMAND = """
import atexit, bnnadv.cli
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
bnnadv.cli.main()
"""


def _run(command: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-c", _COMMAND, command, "--quiet"]
        return int(subprocess.check_output(words[: -1 if command == "--help" else None], cwd=folder).split()[-1]) / 1024


def jobs() -> Jobs:
    for command in ("--help", "footprints", "detect", "audit"):
        yield f"Command, bnnadv {command}", partial(Job, partial(_run, command), external=True)
