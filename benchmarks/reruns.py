"""What the cache and a saved fit spare, and what several jobs gain. Usage: reruns.py [MODEL [TABLE]]

The times are those of whole processes.
"""

import compileall
import sys
import tempfile
from pathlib import Path

from harness import DCGL, timed
from paths import ROOT


def main(model=ROOT / "examples/kidney.dcg", table=None):
    compileall.compile_dir(ROOT / "dcgl", quiet=1)  # as installing a wheel does
    with tempfile.TemporaryDirectory() as scratch:
        cache, saved = Path(scratch, "cache"), Path(scratch, "model.fit")
        inputs = [model, *(["--data", table] if table else [])]
        run = [*DCGL, "run", *inputs]
        torch = timed("import torch", [sys.executable, "-c", "import torch"])
        timed("cold run", run, repeats=1, cache=cache)
        for options in ([], ["--json"]):
            seconds = timed(" ".join(["unchanged rerun", *options]), run + options, cache=cache)
            print(f"  {seconds / torch:.2f} of importing torch")
        timed("the same fit, answered again", [*run, "--set", "level = 0.9"], repeats=1, cache=cache)
        timed("cold run with --jobs 2", [*run, "--jobs", 2], repeats=1)
        timed("dcgl fit", [*DCGL, "fit", *inputs, "-o", saved], repeats=1)
        print(f"  the file has {saved.stat().st_size / 1e6:.2f} MB")
        timed("run --fit", [*run, "--fit", saved], repeats=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
