"""What the cache and a saved fit spare, and what several jobs gain. Usage: reruns.py [MODEL [TABLE]]

Whole processes, the median of five runs: wall time, and CPU time, which other work on the machine disturbs less.
"""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
DCGL = [sys.executable, "-m", "dcgl"]


def timed(label, command, repeats=5, before=lambda: None):
    times = []
    for _ in range(repeats):
        before()
        start, used = time.perf_counter(), sum(os.times()[2:4])
        subprocess.run([*map(str, command)], capture_output=True, check=True)
        times.append((time.perf_counter() - start, sum(os.times()[2:4]) - used))
    wall, cpu = map(median, zip(*times, strict=True))
    print(f"{label:40}{wall:7.2f} s wall{cpu:7.2f} s CPU", flush=True)
    return wall, cpu


def main(model=ROOT / "examples/kidney.dcg", table=None):
    compileall.compile_dir(ROOT / "dcgl", quiet=1)  # as installing a wheel does
    with tempfile.TemporaryDirectory() as scratch:
        cache, saved = Path(scratch, "cache"), Path(scratch, "model.fit")
        os.environ["DCGL_CACHE_DIR"] = str(cache)
        inputs = [model, *(["--data", table] if table else [])]
        run = [*DCGL, "run", *inputs]
        torch = timed("import torch", [sys.executable, "-c", "import torch"])
        timed("cold run", run, 1, lambda: shutil.rmtree(cache, ignore_errors=True))
        for options in ([], ["--json"]):
            wall, cpu = timed(" ".join(["unchanged rerun", *options]), run + options)
            print(f"  of importing torch: {wall / torch[0]:.2f} wall, {cpu / torch[1]:.2f} CPU")
        timed("the same fit, answered again", [*run, "--set", "level = 0.9"], 1)
        timed("cold run with --jobs 2", [*run, "--no-cache", "--jobs", 2], 1)
        timed("dcgl fit", [*DCGL, "fit", *inputs, "-o", saved], 1)
        print(f"  the file has {saved.stat().st_size / 1e6:.2f} MB")
        timed("run --fit", [*run, "--no-cache", "--fit", saved], 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
