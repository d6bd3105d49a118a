"""Well-known observational studies with default settings, and what the guards and the correction add to their time."""

import time
import warnings
from unittest.mock import patch

import pandas as pd
from effect_tables import DATA

import dcgl
from dcgl.engine.evaluation import Evaluation

LALONDE = "age, education, black, hispanic, married, nodegree, re74, re75"
PENSION = "age, inc, fsize, educ, db, marr, twoearn, pira, hown"


def adjusted(covariates, t, y):
    return f"node {covariates}\nnode {t} <- {covariates}\nnode {y} <- {t}, {covariates}"


def studies():
    experiment, survey = (pd.read_csv(DATA / f"lalonde/{name}.csv") for name in ("nsw_dw", "cps1"))
    model, pooled = adjusted(LALONDE, "treat", "re78"), pd.concat([experiment[experiment.treat == 1], survey])
    yield "LaLonde, the experiment", model, experiment, ["ate(treat, re78)"]
    yield "LaLonde, CPS controls", model, pooled, ["att(treat, re78)", "ate(treat, re78)"]
    pension = DATA / "pension_401k/pension_401k.csv"
    yield "401(k) eligibility", adjusted(PENSION, "e401", "net_tfa"), pension, ["ate(e401, net_tfa)"]


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def main():
    warnings.simplefilter("ignore", dcgl.DcglWarning)
    for name, model, table, queries in studies():
        fit, fitting = timed(lambda: dcgl.parse(model).fit(table))  # noqa: B023
        with patch("dcgl.planner.planner.aim_of", lambda *_: None), patch.object(Evaluation, "guarded", lambda *_: {}):
            bare = timed(lambda: [fit.query(each) for each in queries])[1]  # noqa: B023
        answers, full = timed(lambda: [fit.query(each) for each in queries])  # noqa: B023
        for query, answer in zip(queries, answers, strict=True):
            low, high = answer.interval
            print(f"{name:25}{query:20}{answer.value:8,.0f} [{low:,.0f}, {high:,.0f}] {answer.verdict}", *answer.flags)
        print(f"  {fitting + full:.1f} CPU seconds; guards and correction add {(full - bare) / (fitting + bare):.0%}")


if __name__ == "__main__":
    main()
