"""Linear-programming bounds against closed forms, published figures and enumeration."""

import json
from itertools import product

import numpy as np
import pytest
from brute_force import RandomModel

from dcgl.data.study import join
from dcgl.diagnostics import Log, Source
from dcgl.identify.events import unfold
from dcgl.identify.projection import project
from dcgl.identify.response_types import program_for
from dcgl.identify.worlds import Known
from dcgl.model.arithmetic import encode
from dcgl.model.build import build

EXACT = 1e-8
UNCONFOUNDED = "node t ~ Bernoulli\nnode y ~ Bernoulli <- t"
BOW = UNCONFOUNDED + "\nconfounder t <-> y"
INSTRUMENT = "node z ~ Bernoulli\nnode t ~ Bernoulli <- z\nnode y ~ Bernoulli <- t\nconfounder t <-> y"


def program(text, question, data=None):
    log = Log()
    built = build(Source("test", f"{text}\nquery q = {question}"), log, [])
    study = project(join(built.graph, data, log))
    log.stop_if_failed()
    return program_for(unfold(built.queries[0].term, {}, study), study)


def solve(found, names, joints, swept=None):
    """`joints` has an axis of members, and then one for each name."""
    margin = np.einsum(joints, range(1 + len(names)), [0, *(1 + list(names).index(name) for name in found.nodes)])
    steps = {number: step for number, step in enumerate(found.unfolded.worlds.steps) if isinstance(step, Known)}
    return found.solve(margin, {number: encode(getattr(step.term, "value", swept)) for number, step in steps.items()})


def dirichlet(rng, *shape, members=20):
    return rng.dirichlet(np.ones(np.prod(shape)), members).reshape(members, *shape)


def trials(rng, members=20):
    """P(z, t, y) from random distributions over the 16 response types."""
    types, joint = dirichlet(rng, 16, members=members) ** 3, np.zeros((members, 2, 2, 2))
    for index, (t0, t1, y0, y1) in enumerate(product((0, 1), repeat=4)):
        for z, t in enumerate((t0, t1)):
            joint[:, z, t, (y0, y1)[t]] += types[:, index] * (0.3, 0.7)[z]
    return joint / joint.sum(axis=(1, 2, 3), keepdims=True)


def balke_pearl(joint, t=1):
    """The bounds on P(y[t] = 1), with p[y, t, z] = P(y, t | z) as in Balke and Pearl (1997)."""
    p = (joint / joint.sum(axis=(2, 3), keepdims=True)).T[:, :: 1 if t else -1]

    def least(p):
        mixed = [p[1, 0, z] + p[1, 1, z] - p[1, 0, 1 - z] - p[0, 1, 1 - z] for z in (0, 1)]
        return np.max([p[1, 1, 0], p[1, 1, 1], *mixed], axis=0)

    return np.stack([least(p), 1 - least(p[::-1])], axis=1)


def test_vitamin_a_trial_has_its_published_bounds():
    counts = np.array([[[[74, 11514], [0, 0]], [[34, 2385], [12, 9663]]]], dtype=float)
    assert solve(program(INSTRUMENT, "ate(t, y)"), "zty", counts)[0] == pytest.approx([-0.1946, 0.0054], abs=5e-5)


def test_instrument_bounds_are_those_of_balke_and_pearl():
    joint = trials(np.random.default_rng(0), 100)
    treated, control = balke_pearl(joint, 1), balke_pearl(joint, 0)
    expected = {
        "P(y[t = 1] = 1)": treated,
        "ate(t, y)": treated - control[:, ::-1],
        "att(t, y)": (joint[..., 1].sum(axis=(1, 2))[:, None] - control[:, ::-1])
        / joint[:, :, 1].sum(axis=(1, 2))[:, None],
    }
    for question, bounds in expected.items():
        assert solve(program(INSTRUMENT, question), "zty", joint) == pytest.approx(bounds, abs=EXACT)
    swept = program(INSTRUMENT, "E(y | do(t = v)) for v in [0, 1]")
    assert solve(swept, "zty", joint, swept=0.0) == pytest.approx(control, abs=EXACT)


def test_bow_has_the_natural_bounds():
    p = dirichlet(np.random.default_rng(1), 2, 2)
    risk = p[:, 1, 1] / p[:, 1].sum(axis=1)
    expected = {
        "P(y[t = 1] = 1)": [p[:, 1, 1], 1 - p[:, 1, 0]],
        "ate(t, y)": [-p[:, 1, 0] - p[:, 0, 1], p[:, 1, 1] + p[:, 0, 0]],
        "att(t, y)": [risk - 1, risk],
        "pns(t, y)": [0 * risk, p[:, 1, 1] + p[:, 0, 0]],
        "pn(t, y)": [0 * risk, 0 * risk + 1],
        "ps(t, y)": [0 * risk, 0 * risk + 1],
        "E(y | do(t ~ Bernoulli(0.3)))": [0.3 * p[:, 1, 1] + 0.7 * p[:, 0, 1], 1 - 0.3 * p[:, 1, 0] - 0.7 * p[:, 0, 0]],
    }
    for question, bounds in expected.items():
        assert solve(program(BOW, question), "ty", p) == pytest.approx(np.transpose(bounds), abs=EXACT)


def test_probabilities_of_causation_have_the_bounds_of_tian_and_pearl():
    p = dirichlet(np.random.default_rng(2), 2, 2)
    control, treated = (p[..., 1] / p.sum(axis=2)).T
    both = np.array([np.maximum(0, treated - control), np.minimum(treated, 1 - control)])
    for name, bounds in {"pns": both, "pn": both / treated, "ps": both / (1 - control)}.items():
        assert solve(program(UNCONFOUNDED, f"{name}(t, y)"), "ty", p) == pytest.approx(bounds.T, abs=EXACT)


def test_evidence_whose_probability_is_unknown():
    """Without defiers in the data, the effect among compliers is the Wald ratio."""
    joint = np.array([[[[30, 20], [0, 0]], [[5, 10], [10, 25]]]], dtype=float)
    assert solve(program(INSTRUMENT, "late(z, t, y)"), "zty", joint)[0] == pytest.approx([0.3 / 0.7] * 2, abs=EXACT)
    # Those with y[t = 1] = 1 are the 0.3 seen so, and any share of the 0.6 who are not treated.
    bow = np.array([[[0.4, 0.2], [0.1, 0.3]]])
    assert solve(program(BOW, "P(t = 1 | y[t = 1] = 1)"), "ty", bow)[0] == pytest.approx([1 / 3, 1], abs=EXACT)


def test_impossible_evidence_has_no_bounds():
    assert np.isnan(solve(program(BOW, "pn(t, y)"), "ty", np.array([[[0.4, 0.2], [0.4, 0.0]]]))).all()


def test_covariates_are_strata():
    text = """
node a, b, c, d, z ~ Bernoulli
node t ~ Bernoulli <- a, b, c, d, z
node y ~ Bernoulli <- a, b, c, d, t
confounder t <-> y"""
    rng = np.random.default_rng(3)
    sizes, within = rng.dirichlet(np.ones(16)), trials(rng, 16)
    joint = (sizes[:, None, None, None] * within).reshape(1, *[2] * 7)
    found = solve(program(text, "E(y[t = 1])"), "abcdzty", joint)
    assert found[0] == pytest.approx(sizes @ balke_pearl(within), abs=EXACT)


def test_a_cause_of_the_outcome_alone_does_not_cost_the_instrument():
    text = "node a, b, c, z ~ Bernoulli\nnode t ~ Bernoulli <- z\nnode y ~ Bernoulli <- a, b, c, t\nconfounder t <-> y"
    trial = trials(np.random.default_rng(5), 1)
    joint = np.broadcast_to(trial, (1, *[2] * 6))
    assert solve(program(text, "E(y[t = 1])"), "abczty", joint) == pytest.approx(balke_pearl(trial), abs=EXACT)


def test_large_values_and_rare_evidence_keep_their_precision():
    joint = np.array([[[4e8, 2e8], [1, 3]]])
    assert solve(program(BOW, "att(t, y)"), "ty", joint)[0] == pytest.approx([-0.25, 0.75], abs=EXACT)
    found = solve(program(BOW, "E(1e9 + y[t = 1])"), "ty", np.array([[[4.0, 2], [1, 3]]]))
    assert found[0] - 1e9 == pytest.approx([0.3, 0.9], abs=1e-6)


def test_a_combination_that_never_occurs_is_left_open():
    text = 'node age ~ Categorical(["young", "mid", "old"])\nnode t = age = "old"\nnode y ~ Bernoulli <- age, t'
    joint = np.array([[[0.1, 0.2], [0.3, 0.1], [0.1, 0.2]]])
    expected = {"E(y[t = 1])": [0.2, 0.9], "ate(t, y)": [-0.4, 0.6], 'E(y[t = 1] | age = "old")': [2 / 3, 2 / 3]}
    for question, bounds in expected.items():
        assert solve(program(text, question), ["age", "y"], joint)[0] == pytest.approx(bounds, abs=EXACT)


def test_violation_is_the_excess_in_the_instrumental_inequality():
    found = program(INSTRUMENT, "ate(t, y)")
    assert not found.violation(trials(np.random.default_rng(4))).any()
    # P(t = 0, y = 0 | z = 0) + P(t = 0, y = 1 | z = 1) is 1.3, and the smaller arm is a quarter of the rows.
    broken = np.array([[[[70, 10], [10, 10]], [[30, 180], [45, 45]]]], dtype=float)
    assert found.violation(broken) == pytest.approx([0.3 / 4], abs=EXACT)
    lower, upper = solve(found, "zty", broken)[0]
    assert -1 <= lower <= upper <= 1


@pytest.mark.parametrize(
    ("text", "question"),
    [
        ("node t ~ Bernoulli\nnode y ~ Normal <- t", "ate(t, y)"),
        ("node t ~ Bernoulli\nnode y <- t", "ate(t, y)"),
        ("node t ~ Bernoulli(0.5)\nnode y ~ Bernoulli <- t", "pns(t, y)"),
        (BOW, "E(y | do(t ~ Poisson(1)))"),
        ("node t ~ Bernoulli\nnode y ~ Ordinal([1..40]) <- t\nconfounder t <-> y", "ate(t, y)"),
    ],
)
def test_what_no_linear_program_bounds_gets_none(text, question):
    assert program(text, question) is None


def model_text(parents, latents, sizes):
    def line(name, own):
        head = f"latent {name}" if name in latents else f"node {name} ~ Ordinal({list(range(sizes[name]))})"
        return head + (f" <- {', '.join(own)}" if own else "")

    return "\n".join(line(*each) for each in parents.items())


def questions(model, x, t, m, y):
    """Questions on four nodes, each with its true answer."""
    actual, control, treated, mean = model.world(), model.world({t: 0}), model.world({t: 1}), model.mean
    crossed, flipped = model.world({t: 1, m: control[m]}), model.world({t: actual[t] == 0})
    return {
        f"E({y}[{t} = 1])": mean(treated[y]),
        f"att({t}, {y})": mean(treated[y] - control[y], actual[t] == 1),
        f"P({y}[{t} = 0] = 0 | {t} = 1, {y} > 0)": mean(control[y] == 0, (actual[t] == 1) & (actual[y] > 0)),
        f"E({y}[{t} = 1, {m} = {m}[{t} = 0]])": mean(crossed[y]),
        f"E({y}[{t} = 1] | {m}[{t} = 1] + {x} = 1)": mean(treated[y], treated[m] + actual[x] == 1),
        f"E({y}[{t} = ({t} = 0)] - {y})": mean(flipped[y] - actual[y]),
        f"E({y}[{t} = ({x} > 0)])": mean(model.world({t: actual[x] > 0})[y]),
        f"E({y}[{t} ~ Bernoulli(0.2)])": 0.2 * mean(treated[y]) + 0.8 * mean(control[y]),
    }


def random_model(rng, latents, certain_rows):
    names = [*latents, *"abcd"]
    parents = {name: [each for each in names[:index] if rng.random() < 0.5] for index, name in enumerate(names)}
    sizes = {name: 2 + (rng.random() < 0.2) for name in names}
    model = RandomModel.on(parents, rng, sizes, latents).shuffled(rng)
    for name in rng.permutation(list("abcd"))[:certain_rows]:
        # A row of a table that is certain of one level leaves some combinations out of the data.
        row = tuple(rng.integers(sizes[parent]) for parent in parents[name])
        model.tables[name][row] = 10 * (np.arange(sizes[name]) == rng.integers(sizes[name]))
    return model, sizes


@pytest.mark.parametrize(("latents", "certain_rows"), list(product(["u", "uw"], [0, 1, 3])))
def test_the_truth_is_within_the_bounds(latents, certain_rows):
    rng, solved = np.random.default_rng([len(latents), certain_rows]), []
    for roles in ["abcd", "aacd", "abcd", "aabd", "abcd", "abdc"]:
        model, sizes = random_model(rng, latents, certain_rows)
        actual, joint = model.world(), np.zeros([sizes[name] for name in "abcd"])
        np.add.at(joint, tuple(actual[name] for name in "abcd"), 1)
        for question, truth in questions(model, *roles).items():
            found = None if np.isnan(truth) else program(model_text(model.parents, latents, sizes), question)
            solved.append(found is not None)
            if found:
                lower, upper = solve(found, "abcd", joint[None])[0]
                assert lower - EXACT <= truth <= upper + EXACT, (model.parents, question)
    assert np.mean(solved) > 0.5


def test_cladder_answers_that_are_not_identified_are_within_their_bounds(shared):
    for case in json.loads(shared("cases/cladder.json").read_text()):
        if not case["not_identifiable"]:
            continue
        parents = {name: node["parents"] for name, node in case["nodes"].items()}
        values = dict(zip(parents, np.indices([2] * len(parents)), strict=True))
        joint = 1.0
        for name, node in case["nodes"].items():
            p = np.array(node["p1"])[tuple(values[parent] for parent in parents[name])]
            joint = joint * np.where(values[name], p, 1 - p)
        t, m, y = case["treatment"], next(iter(case["mediators"]), None), case["outcome"]
        asked = {"ate": f"ate({t}, {y})", "ett": f"att({t}, {y})"}
        asked |= {name: f"{name}({t}, {m}, {y})" for name in ("nde", "nie")}
        text = model_text(parents, case["unobserved"], dict.fromkeys(parents, 2))
        for name in case["not_identifiable"]:
            lower, upper = solve(program(text, asked[name]), parents, joint[None])[0]
            assert lower - EXACT <= case["answers"][name] <= upper + EXACT, case["id"]
