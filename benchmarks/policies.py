"""Learned policies with default settings: regret, coverage with no effect, Hillstrom's Qini, and a tree's time.

Usage: policies.py PART [--seeds FIRST LAST] [--peers PYTHON]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from harness import adjusted_model, run_peer, use_one_core
from policy_tables import CUSTOMER, EMAILS, SHAPES, hillstrom_halves, qini, share_of_best_gain, simulated

import dcgl
from dcgl.diagnose.effects import Effect
from dcgl.diagnose.heterogeneity import heterogeneities
from dcgl.model import terms as t

RULES = {"flexible": "", "tree": "with depth = 2", "budget": "with depth = 2, share = 0.3"}


def model(table, rules, queries=""):
    names = ", ".join(table.columns.drop(["t", "y"]))
    policies = "".join(f"policy {name} = best(t, y) <- {names} {RULES[name]}\n" for name in rules)
    return dcgl.parse(adjusted_model(names) + f"{policies}{queries}")


def regret(seed):
    """The share of the best possible gain on new rows, and whether the interval holds the rule's true gain."""
    table, new, gains = simulated(seed)
    fit = model(table, RULES).fit(table)
    with tempfile.TemporaryDirectory() as folder:
        new.to_csv(path := Path(folder, "new.csv"), index=False)
        for name in RULES:
            start = time.process_time()
            chosen = pd.Series(fit.query(f"E({name} | r) for r in rows('{path}')").value)
            seconds = time.process_time() - start
            share, (low, high) = share_of_best_gain(chosen, gains), fit.query(f"E(y[t = {name}] - y[t = 0])").interval
            holds = float(low <= share * gains.max(1).mean() <= high)
            treated = {"treated": (chosen != 0).mean(), "holds": holds}
            yield {"seed": seed, "method": f"dcgl, {name}", "share": share, "seconds": seconds} | treated


def null(seed):
    """Whether the gain's interval holds 0 when no arm has any effect."""
    table, _, _ = simulated(seed, rows=1000, effect=0)
    fit = model(table, RULES).fit(table)
    for name in RULES:
        answer = fit.query(f"E(y[t = {name}] - y[t = 0])")
        low, high = answer.interval
        yield {"method": name, "holds": float(low <= 0 <= high), "above": float(low > 0), "gain": answer.value}


def responders(seed):
    """How often `diagnose` says that an effect varies, if it is constant and if it is not."""
    for method, effect in (("constant", 0.7), ("varying", 0.5))[: 1 if seed % 5 else 2]:
        table, _, _ = simulated(seed, rows=1000, effect=effect, is_constant=method == "constant")
        store = model(table, ()).fit(table).store
        outcome = t.Var("y", span=store.study.graph.nodes["y"].span)
        (result,) = heterogeneities(store, [Effect("t", (1.0, 0.0), outcome, ())], 0.05)
        yield {"method": method, "varies": float(result.varies)}


def hillstrom(seed):
    for email in EMAILS:
        train, test = hillstrom_halves(email, seed)
        fit = model(train, ["flexible"]).fit(train)
        assert fit.policies["flexible"].shares
        columns = {name: test[name].map(dcgl.model.arithmetic.encode).to_numpy(float) for name in sorted(CUSTOMER)}
        with torch.no_grad():
            gains = fit.store.policies["flexible"].rule.gains([*map(torch.tensor, columns.values())])
        yield {"email": email, "method": "dcgl, flexible", "qini": qini(gains[:, 0].numpy(), test)}


def speed(seed):
    """CPU seconds on 100,000 rows and 50 columns: to fit the nodes, and then to learn a tree."""
    table, _, _ = simulated(seed, rows=100_000, columns=50)
    start = time.process_time()
    fit = model(table, ["tree"]).fit(table)
    assert fit.nodes
    fitted = time.process_time()
    assert fit.policies["tree"].rule
    yield {"method": f"{table.t.nunique()} arms", "fit": fitted - start, "tree": time.process_time() - fitted}


def main():
    parts = {part.__name__: part for part in (regret, null, responders, hillstrom, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 3))
    parser.add_argument("--peers", help="a Python with econml")
    options = parser.parse_args()
    use_one_core()
    rows = [row for seed in range(*options.seeds) for row in parts[options.part](seed)]
    if options.peers:
        rows += json.loads(run_peer(options.peers, "policies_peers.py", options.part, *options.seeds))
    results = pd.DataFrame(rows)
    if options.part == "regret":
        results["shape"] = [SHAPES[seed % 3] for seed in results.seed]
        print(results.pivot(index=["shape", "seed"], columns="method", values="share").round(3).to_string())
        print(results.pivot_table("share", "shape", "method").round(3).to_string())
    groups = results.drop(columns=["seed", "shape"], errors="ignore").groupby([*{"email"} & {*results}, "method"])
    print(groups.mean().assign(tables=groups.size()).round(3).to_string())


if __name__ == "__main__":
    main()
