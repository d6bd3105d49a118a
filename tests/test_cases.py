"""Published verdicts and exact answers. They skip where the files of cases are absent."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from conftest import checked

import dcgl


def graph_of(case):
    lines = []
    for name in case["nodes"]:
        parents = [parent for parent, child in case["directed"] if child == name]
        lines.append(f"node `{name}`" + " <- " * bool(parents) + ", ".join(f"`{each}`" for each in parents))
    return "\n".join(lines + [f"confounder `{a}` <-> `{b}`" for a, b in case["bidirected"]])


def events(items):
    worlds = [", ".join(f"`{name}` = {value}" for name, value in each["do"].items()) for each in items]
    return ", ".join(f"`{each['var']}`[{world}] = {each['value']}" for each, world in zip(items, worlds, strict=True))


def test_interventional_verdicts(shared):
    for case in json.loads(shared("cases/identification.json").read_text())["interventional"]:
        outcome, do, given = (", ".join(f"`{name}` = 1" for name in case[key]) for key in ("outcome", "do", "given"))
        answer = checked(graph_of(case), f"P({outcome} | do({do}){', ' * bool(given)}{given})")
        assert answer.verdict == ("identified" if case["identifiable"] else "refused"), case["id"]


def test_counterfactual_verdicts(shared):
    for case in json.loads(shared("cases/identification.json").read_text())["counterfactual"]:
        if nested := case.get("nested"):
            t = nested["treatment"]
            query = f"E({nested['outcome']}[{t} = 1, {', '.join(f'{m} = {m}[{t} = 0]' for m in nested['mediators'])}])"
        else:
            query = f"P({events(case['event'])}{' | ' * bool(case['given'])}{events(case['given'])})"
        # In these cases, kept noise settles the question exactly where the graph has no hidden cause.
        otherwise = ["bounded", "refused"] if case["bidirected"] else ["assumed"]
        expected = ["identified"] if case["identifiable"] else otherwise
        assert checked(graph_of(case), query).verdict in expected, case["id"]


def cladder_queries(case):
    t, y = case["treatment"], case["outcome"]
    under = [", ".join(f"{m} = {m}[{t} = {arm}]" for m in case["mediators"]) for arm in (0, 1)]
    queries = {
        "ate": f"ate({t}, {y})",
        "ett": f"att({t}, {y})",
        "nde": f"E({y}[{t} = 1, {under[0]}] - {y}[{t} = 0])",
        "nie": f"E({y}[{t} = 0, {under[1]}] - {y}[{t} = 0])",
        "p_y_given_x1": f"P({y} = 1 | {t} = 1)",
    }
    return [(name, queries[name], value) for name, value in case["answers"].items()]


def test_cladder_written_out(shared):
    for case in json.loads(shared("cases/cladder.json").read_text()):
        lines = []
        for name, node in case["nodes"].items():
            p, parents = np.array(node["p1"], dtype=float), node["parents"]
            rows = [[*key, float(p[key])] for key in product((0, 1), repeat=len(parents))]
            formula = f"lookup([{', '.join(parents)}], {rows})" if parents else float(p)
            lines.append(f"{'latent' if name in case['unobserved'] else 'node'} {name} ~ Bernoulli({formula})")
        fit = dcgl.parse("\n".join(lines)).fit()
        for _, query, value in cladder_queries(case):
            assert fit.query(query).value == pytest.approx(value, abs=1e-9), (case["id"], query)


def test_cladder_learned_from_a_million_counts(shared):
    for case in json.loads(shared("cases/cladder.json").read_text()):
        frame = pd.DataFrame(product((0, 1), repeat=len(case["nodes"])), columns=list(case["nodes"])).assign(n=1e6)
        lines = ['data "counts.csv" weight n']
        for name, node in case["nodes"].items():
            p = np.array(node["p1"], dtype=float)[tuple(frame[each] for each in node["parents"])]
            frame["n"] *= np.where(frame[name], p, 1 - p)
            arrow = " <- " * bool(node["parents"]) + ", ".join(node["parents"])
            lines.append(f"{'latent' if name in case['unobserved'] else 'node'} {name}{arrow}")
        fit = dcgl.parse("\n".join(lines)).fit(frame.drop(columns=case["unobserved"]).round())
        for name, query, value in cladder_queries(case):
            answer, about = fit.query(query), (case["id"], query)
            if name in case["not_identifiable"]:
                assert answer.verdict == "bounded", about
                assert answer.bounds[0] - 1e-4 <= value <= answer.bounds[1] + 1e-4, about
            elif case["deterministic"]:
                # Positivity fails in these, so a wrong number must not pass for an identified one.
                assert answer.verdict != "identified" or answer.value == pytest.approx(value, abs=0.01), about
            else:
                assert answer.verdict == "identified" or "poor-overlap" in answer.flags, about
                assert answer.value == pytest.approx(value, abs=0.01), about


@pytest.mark.parametrize("network", ["asia", "cancer", "earthquake", "survey", "sachs", "child", "insurance", "alarm"])
def test_bayesian_networks(network, shared, cli):
    def said(states):
        return [f'`{name}` = "{state}"' for name, state in states.items()]

    cases = [
        each for each in json.loads(shared("cases/bnlearn/queries.json").read_text()) if each["network"] == network
    ]
    asked = []
    for case in cases:
        given = [f"do({', '.join(said(case['do']))})"] * bool(case["do"]) + said(case["given"])
        asked += ["-q", f"P({said(dict([case['target']]))[0]} | {', '.join(given)})"]
    assert cli("import", shared(f"cases/bnlearn/{network}.bif"), "-o", "net.dcg").exit_code == 0
    found = cli("run", "net.dcg", "--json", *asked).json["queries"]
    assert [each["results"][0]["value"] for each in found] == pytest.approx(
        [case["answer"] for case in cases], abs=1e-9
    )
