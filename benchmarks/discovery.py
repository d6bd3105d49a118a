"""Errors and times of `dcgl discover`, beside causal-learn's PC and GES.

An error is a pair of nodes whose edge is missing, extra, or not directed as in the true equivalence class. Where the
true direction can be known from curves or noise, it counts as right too. Public data is read from ../shared.
"""

import argparse
import hashlib
import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from discovery_tables import KINDS, cpdag, errors, random_dag, separated, simulate
from harness import DCGL, measured
from paths import DATA, ROOT, SHARED

import dcgl
from dcgl.discovery.graphs import Knowledge
from dcgl.discovery.options import RESAMPLES
from dcgl.discovery.pc import Skeleton, pc
from dcgl.formats.bif import from_bif
from dcgl.model.files import read_source


def frame_of(table):
    return pd.DataFrame(table, columns=[f"x{number}" for number in range(table.shape[1])])


def ours(frame, names=None, **options):
    """The graph, and the CPU seconds that it took without a bootstrap."""
    start = time.process_time()
    proposal = dcgl.discover(frame, bootstrap=0, **options)
    place = {name: number for number, name in enumerate(names or frame.columns)}
    marks = np.zeros((len(place), len(place)), dtype=bool)
    for a, b in [*proposal.directed, *proposal.undirected, *(pair[::-1] for pair in proposal.undirected)]:
        marks[place[a], place[b]] = True
    return marks, time.process_time() - start


def peer(args, method, table, discrete=False):
    """A peer's graph and its CPU seconds, or None if it passes the time limit."""
    key = hashlib.sha256(np.ascontiguousarray(table).tobytes() + f"{method} {args.limit}".encode()).hexdigest()[:20]
    path = Path(args.cache or args.scratch) / f"{key}.json"
    if args.peers and not path.exists():
        np.save(saved := args.scratch / "table.npy", table)
        done = subprocess.run(
            [args.peers, ROOT / "benchmarks/discovery_peers.py", method, saved, str(discrete)],
            stdout=subprocess.PIPE,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (args.limit, args.limit)),
        )
        if done.returncode > 0:
            sys.exit(f"causal-learn's {method} failed")
        path.write_bytes(done.stdout or b"null")
    result = json.loads(path.read_text()) if path.exists() else None
    return result and (np.array(result["marks"]), result["seconds"])


def compare(args, label, cases, discrete=False, either=False):
    """Each case is a graph and a table. Prints the mean errors and seconds of each method."""
    runs = {
        "dcgl": [ours(frame_of(table), **args.options) for _, table in cases],
        **{method: [peer(args, method, table, discrete) for _, table in cases] for method in ("pc", "ges")},
    }
    means, cells = {}, []
    for method, results in runs.items():
        if all(results):
            means[method] = np.mean(
                [errors(marks, dag, either) for (marks, _), (dag, _) in zip(results, cases, strict=True)]
            )
        cells.append(
            f"{method} {means[method]:5.1f} ({np.mean([s for _, s in results]):5.1f} s)"
            if all(results)
            else f"{method} none"
        )
    best = min((means[method] for method in ("pc", "ges") if method in means), default=0)
    arrows = np.mean([dag.sum() for dag, _ in cases])
    print(
        f"{label:30}{arrows:4.0f} arrows  {'  '.join(cells)}" + (f"  ratio {means['dcgl'] / best:.2f}" if best else ""),
        flush=True,
    )


def oracle(_args):
    rng, exact = np.random.default_rng(0), 0
    for _ in range(200):
        dag = random_dag(rng, rng.integers(4, 13), rng.uniform(0.5, 1.5))
        skeleton = Skeleton(Knowledge.none(len(dag)), lambda a, b, given, dag=dag: separated(dag, a, b, given), 0.5)
        exact += (pc(skeleton) == cpdag(dag)).all()
    print(f"PC with an oracle: the exact CPDAG of {exact} of 200 random graphs")


def simulated(args):
    for nodes in args.nodes:
        for kind in args.kinds:
            cases = [simulate(kind, nodes, args.rows, seed) for seed in range(args.seeds)]
            compare(args, f"{kind}, {nodes} nodes", cases, either=kind != "linear")


def networks(args):
    for path in sorted((SHARED / "cases/bnlearn").glob("*.bif")):
        model = dcgl.parse(from_bif(read_source(path)))
        fit = model.fit()
        tables = [fit.sample(5000, seed=seed) for seed in range(min(args.seeds, 3))]
        names, arrows = list(tables[0].columns), fit.checked.program.graph.arrows
        dag = np.array([[(a, b) in arrows for b in names] for a in names])
        codes = [np.column_stack([pd.factorize(table[name], sort=True)[0] for name in names]) for table in tables]
        compare(args, f"{path.stem}, 5,000 rows", [(dag, table) for table in codes], discrete=True)


def sachs(args):
    truth = json.loads((DATA / "sachs/consensus_graph.json").read_text())
    names = truth["nodes"]
    dag = np.array([[[a, b] in truth["edges"] for b in names] for a in names])
    for label in ("observational", "interventional"):
        frame = pd.read_csv(DATA / f"sachs/{label}.csv")
        runs = {"dcgl": ours(frame[names], **args.options)}
        if "target" in frame:
            for title, imperfect in (("dcgl --regime", False), ("dcgl --regime --imperfect", True)):
                runs[title] = ours(
                    frame[[*names, "target"]], names, regime="target", imperfect=imperfect, **args.options
                )
        for method in ("pc", "ges"):
            runs[method], runs[f"{method} on logs"] = (
                peer(args, method, f(frame[names].to_numpy())) for f in (np.array, np.log)
            )
        for title, (marks, seconds) in ((title, run) for title, run in runs.items() if run):
            joined = np.triu(marks | marks.T)
            right = (joined & (dag | dag.T)).sum()
            print(
                f"Sachs {label:15}{title:26}errors {errors(marks, dag, True):3}; {joined.sum():2} edges, {right:2} of"
                f" them among the 20, {(marks & ~marks.T & dag).sum():2} in the right direction ({seconds:.1f} s)"
            )


def pairs(_args):
    saved = dict(np.load(DATA / "tuebingen/pairs.npz"))
    weights, swaps = saved["weight"] / saved["weight"].sum(), np.random.default_rng(0).random(99) < 0.5
    for method in ("anm", "lsnm", "auto"):
        outcomes = []
        for start, end, swapped in zip(saved["offsets"], saved["offsets"][1:], swaps, strict=False):
            table = np.column_stack([saved["cause"][start:end], saved["effect"][start:end]])
            marks = ours(frame_of(table[:, ::-1] if swapped else table), method=method)[0]
            outcomes.append((int(marks[0, 1]) - int(marks[1, 0])) * (-1 if swapped else 1))
        right, wrong = (weights @ (np.array(outcomes) == sign) for sign in (1, -1))
        accuracy = (1 + right - wrong) / 2
        print(f"Tübingen, {method:5}right {right:.3f}, wrong {wrong:.3f}; with an open edge as half, {accuracy:.3f}")


def unfaithful(_args):
    """X causes Z directly and through Y, and the two effects cancel."""
    x, e, f = np.random.default_rng(0).normal(size=(3, 5000))
    frame = pd.DataFrame({"X": x, "Y": x + e, "Z": x - (x + e) + f})
    for method in RESAMPLES:
        links = dcgl.discover(frame, method=method, bootstrap=0).links
        print(f"unfaithful, {method:8}{', '.join(f'{link.a} {link.kind} {link.b}' for link in links)}")


def speed(args):
    """The whole command, with its bootstrap, against the peer's search alone."""
    for kind in (kind for kind in ("linear", "additive") if kind in args.kinds):
        _, table = simulate(kind, 50, 10_000, 0)
        frame_of(table).to_csv(path := args.scratch / "table.csv", index=False)
        run = measured("dcgl discover", [*DCGL, "discover", path, "-o", path.with_suffix(".dcg")])
        theirs = peer(args, "ges", table)
        print(
            f"{kind}, 50 nodes, 10,000 rows: dcgl {run.cpu_seconds:.1f} CPU s and"
            f" {run.megabytes:.0f} MB; GES {f'{theirs[1]:.1f} s' if theirs else f'none in {args.limit} s'}"
        )


PARTS = {part.__name__: part for part in (oracle, simulated, networks, sachs, pairs, unfaithful, speed)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="?", help="a Python that has causal-learn")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--nodes", nargs="+", type=int, default=[10, 50])
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--options", type=json.loads, default={}, help='keywords for dcgl, as {"method": "pc"}')
    parser.add_argument("--limit", type=int, default=600, help="CPU seconds for one run of a peer")
    parser.add_argument("--cache", help="a folder that keeps the peers' results between runs")
    args = parser.parse_args()
    warnings.simplefilter("ignore", dcgl.DcglWarning)
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        for name in args.parts:
            PARTS[name](args)


if __name__ == "__main__":
    main()
