"""What the benchmarks share: a model, the timing of whole processes, and the running of other tools."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

import dcgl

DCGL = [sys.executable, "-m", "dcgl"]
REPEATS = 3
TIMER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print("\\n", status, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    """The peak memory of the largest process."""
    output: list[str]


def measured(label, command, threads=None, cache=None):
    """One run of a command, with no cache unless its folder is given. A child's peak memory is at least its parent's,
    so a small process starts it."""
    caching = {"DCGL_CACHE_DIR": str(cache), "DCGL_CACHE_MB": "1000"} if cache else {"DCGL_CACHE_MB": "0"}
    environment = os.environ | caching | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    command = [*map(str, command)]
    timer = subprocess.run([sys.executable, "-c", TIMER, *command], env=environment, capture_output=True, text=True)
    *output, last = timer.stdout.splitlines()
    status, *figures = map(float, last.split())
    if status not in (0, 3):
        sys.exit(f"{label} failed: {' '.join(command)}\n{timer.stderr}")
    return Measurement(*figures, output)


def timed(label, command, threads=None, repeats=REPEATS, cache=None):
    """The median time of a few runs. It is printed, with the peak memory of any of them."""
    runs = [measured(label, command, threads, cache) for _ in range(repeats)]
    seconds = median(run.seconds for run in runs)
    print(f"{label:58}{seconds:7.2f} s{max(run.megabytes for run in runs):7.0f} MB", flush=True)
    return seconds


def use_one_core():
    """So that CPU times are comparable. dcgl's warnings are silenced too."""
    warnings.simplefilter("ignore", dcgl.DcglWarning)
    torch.set_num_threads(1)


def adjusted_model(names):
    """The text of a model in which the covariates, listed in `names`, confound the effect of t on y."""
    return f"node {names}\nnode t <- {names}\nnode y <- t, {names}\n"


def run_peer(python, script, *arguments):
    """Runs a script of this folder in the peers' own `python`, and returns what it prints."""
    return subprocess.check_output([python, Path(__file__).with_name(script), *map(str, arguments)], text=True)
