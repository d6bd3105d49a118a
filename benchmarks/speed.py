"""Times and peak memory of whole processes. Usage: speed.py [PYTHON_WITH_DOWHY]

The bike table and the Bayesian networks are read from ../shared, and their rows are skipped where that is absent.
"""

import compileall
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness import DCGL, timed
from paths import DATA, ROOT, SHARED
from planning import layered

TURNS = 5


def bike(peer):
    days = DATA / "bike/day.csv"
    if not days.exists():
        return print(f"skipping the bike model: there is no {days}")
    plain, confounded = (
        [*DCGL, "run", ROOT / "examples" / name, "--data", days] for name in ("bike.dcg", "bike_confounded.dcg")
    )
    curve = ["-q", "E(cnt | do(temp = t)) for t in grid(temp, 20)"]
    commands = {"bike curve, 20 points with intervals": plain + curve, "with the confounder": confounded + curve}
    commands |= {"with dowhy.gcm": [peer, ROOT / "benchmarks/bike_dowhy.py", days]} if peer else {}
    # In turns, so that a slow spell of the machine falls on all alike.
    turns = [[timed(label, command, repeats=1) for label, command in commands.items()] for _ in range(TURNS)]
    ours, *others = map(median, zip(*turns, strict=True))
    for label, seconds in zip(list(commands)[1:], others, strict=True):
        print(f"  by the medians, {label}: {seconds:.1f} s against {ours:.1f} s, {seconds / ours:.2f} times as long")
    latent = ["-q", "E(windspeed[weathersit = 1] | weathersit = 2, windspeed = 0.2) assuming model"]
    return timed("bike model with its latent fitted, on one thread", confounded + latent, threads=1, repeats=1)


def networks(scratch):
    cases = SHARED / "cases/bnlearn/queries.json"
    if not cases.exists():
        return print(f"skipping the Bayesian networks: there is no {cases}")
    asked = {}
    for case in json.loads(cases.read_text()):
        target, do, given = (
            [f'`{a}` = "{b}"' for a, b in pairs]
            for pairs in ([case["target"]], case["do"].items(), case["given"].items())
        )
        conditions = [f"do({', '.join(do)})"] * bool(do) + given
        asked.setdefault(case["network"], []).extend(["-q", f"P({target[0]} | {', '.join(conditions)})"])
    for name, queries in asked.items():
        subprocess.run([*DCGL, "import", cases.with_name(f"{name}.bif"), "-o", scratch / "net.dcg"], check=True)
        timed(f"{name}, {len(queries) // 2} queries", [*DCGL, "run", scratch / "net.dcg", *queries], repeats=1)
    return None


def verdicts(scratch, nodes=200):
    (scratch / "wide.dcg").write_text("\n".join(layered(nodes, confounders=0.5)))
    timed(f"check: {nodes} nodes, {nodes // 2} confounders, 5 queries", [*DCGL, "check", scratch / "wide.dcg"])


def main(peer=None):
    compileall.compile_dir(ROOT / "dcgl", quiet=1)  # as installing a wheel does
    timed("import torch", [sys.executable, "-c", "import torch"])
    timed("check: kidney stones", [*DCGL, "check", ROOT / "examples/kidney.dcg"])
    timed("check: bike, without data", [*DCGL, "check", ROOT / "examples/bike.dcg"])
    timed("run: kidney stones", [*DCGL, "run", ROOT / "examples/kidney.dcg"])
    with tempfile.TemporaryDirectory() as scratch:
        verdicts(Path(scratch))
        bike(peer)
        networks(Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
