"""Well-known observational studies with default settings."""

import time

import pandas as pd
from harness import use_one_core
from paths import DATA

import dcgl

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


def main():
    use_one_core()
    for name, model, table, queries in studies():
        start, fit = time.process_time(), dcgl.parse(model).fit(table)
        for query in queries:
            answer = fit.query(query)
            low, high = answer.interval
            print(f"{name:25}{query:20}{answer.value:8,.0f} [{low:,.0f}, {high:,.0f}] {answer.verdict}", *answer.flags)
            print(f"  CPU seconds so far: {time.process_time() - start:.1f}")


if __name__ == "__main__":
    main()
