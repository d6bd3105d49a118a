"""What the benchmarks that set dcgl beside other tools share."""

import os
import subprocess
import warnings
from pathlib import Path

import torch

import dcgl


def use_one_core_and_no_cache():
    """So that CPU times are comparable. dcgl's warnings are silenced too."""
    warnings.simplefilter("ignore", dcgl.DcglWarning)
    os.environ["DCGL_CACHE_MB"] = "0"
    torch.set_num_threads(1)


def run_peer(python, script, *arguments):
    """Runs a script of this folder in the peers' own `python`, and returns what it prints."""
    return subprocess.check_output([python, Path(__file__).with_name(script), *map(str, arguments)], text=True)
