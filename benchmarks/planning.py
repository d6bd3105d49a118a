"""CPU time of verdicts and plans as a graph grows, and of each kind of output as a sweep does. Usage: planning.py"""

import os
import time
from functools import partial

import numpy as np

import dcgl
from dcgl.checked import Checked
from dcgl.data.writing import write_csv
from dcgl.diagnostics import Log, Source
from dcgl.model.build import build
from dcgl.planner.caption import Axis, Caption
from dcgl.planner.results import Results
from dcgl.report.as_json import pieces
from dcgl.report.page import answers_html
from dcgl.report.plots import image
from dcgl.report.summary import Report

NODES, ROWS = (200, 2000), (100_000, 1_000_000)


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def layered(nodes, confounders=0):
    """The lines of a model whose nodes have up to three recent parents, with so many confounders for each node."""
    rng, lines = np.random.default_rng(0), ["node v0"]
    for child in range(1, nodes):
        parents = sorted(set(rng.integers(max(0, child - 15), child, size=3)))
        lines.append(f"node v{child} <- {', '.join(f'v{parent}' for parent in parents)}")
    starts = rng.integers(nodes - 10, size=int(confounders * nodes))
    lines += [f"confounder v{start} <-> v{start + rng.integers(1, 10)}" for start in starts]
    return lines + [f"query q{cause} = ate(v{cause}, v{nodes - 1})" for cause in range(nodes // 10, nodes, nodes // 5)]


def covariates(nodes):
    return [f"node x1..x{nodes}", f"node t <- x1..x{nodes}", f"node y <- t, x1..x{nodes}", "query q = ate(t, y)"]


def chain(nodes):
    lines = [f"node x{index} ~ Bernoulli(0.2 + 0.5 * x{index - 1})" for index in range(1, nodes)]
    return ["node x0 ~ Bernoulli(0.5)", *lines, f"query q = P(x0 = 1 | x{nodes - 1} = 1)"]


def planning(lines):
    """The best of three, each with a planner that has seen nothing."""
    program = build(Source("model.dcg", "\n".join(lines)), Log())
    checked = partial(Checked.of, program, None, None, Log())
    verdicts = min(seconds(checked) for _ in range(3))
    return verdicts, min(seconds(partial(checked().report, planned=True)) for _ in range(3))


def outputs(rows):
    values = np.random.default_rng(0).normal(size=rows).tolist()
    results = tuple(dcgl.Result({"r": row}, it, (it - 1, it + 1), None, 0.001) for row, it in enumerate(values))
    caption = Caption("E(y | r)", "for r in rows()", {"r": Axis("row", "row")})
    answer = dcgl.Answer("each", "assumed", "kept noise", results=Results.of(results), caption=caption)
    with open(os.devnull, "w") as file:
        writers = {
            "text": lambda: str(answer),
            "JSON": lambda: file.writelines(pieces(Report(answers=[answer]))),
            "CSV": lambda: write_csv(answer.columns(), file),
            "plot": lambda: image(answer.plot(), "png"),
            "page": lambda: answers_html([answer]),
        }
        return {name: seconds(write) for name, write in writers.items()}


def show(label, small, large):
    print(f"{label:44}{small:8.3f}{large:8.3f} s{large / small:7.1f} times", flush=True)


if __name__ == "__main__":
    graphs = {
        "no confounders, 5 queries": layered,
        "a confounder to 2 nodes, 5 queries": partial(layered, confounders=0.5),
        "covariates of one effect": covariates,
        "a written chain": chain,
    }
    print(f"{NODES[0]:,} and {NODES[1]:,} nodes")
    for label, graph in graphs.items():
        for stage, *times in zip(("verdicts", "plans"), *(planning(graph(nodes)) for nodes in NODES), strict=True):
            show(f"{stage}: {label}", *times)
    print(f"a sweep of {ROWS[0]:,} and {ROWS[1]:,} rows")
    small, large = map(outputs, ROWS)
    for name in small:
        show(name, small[name], large[name])
