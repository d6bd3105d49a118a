"""The evidence for an answer in words and tables of text, for a terminal or a page."""

from dcgl.model.dates import Date
from dcgl.planner.results import Result
from dcgl.report.evidence import Balance, Comparison, QueryEvidence, Sensitivity
from dcgl.report.tables import TextTable, numbers_of, show_interval

BALANCED = 0.1
"""The usual limit for a standardised mean difference."""
MAX_COVARIATES = 20
MAX_BENCHMARKS = 5


def rows_line(evidence: QueryEvidence) -> str:
    parts = [f"{evidence.rows:,} rows"] if evidence.rows else []
    parts += [f"in {evidence.clusters:,} clusters"] if evidence.clusters else []
    parts += [f"after `where` dropped {evidence.excluded_rows:,}"] if evidence.excluded_rows else []
    return " ".join(parts)


def arms_table(comparison: Comparison) -> TextTable:
    arms = comparison.arms
    event = next((arm.propensities.of for arm in arms if arm.propensities), "")
    lines = [
        [
            arm.label,
            f"{arm.rows:,}",
            f"{arm.effective_rows:,.0f}",
            f"{arm.largest_weight:.2%}",
            f"{chances.least:.3f} / {chances.median:.3f} / {chances.greatest:.3f}" if chances else "",
        ]
        for arm, chances in ((arm, arm.propensities) for arm in arms)
    ]
    headers = ["arm", "rows", "effective rows", "largest weight", f"propensity of {event}: min / median / max"]
    return TextTable.of(headers, lines)


def is_balanced(comparison: Comparison) -> bool:
    return all(abs(row.after) <= BALANCED for row in comparison.balance)


def balance_line(comparison: Comparison) -> str:
    before, after = (max(abs(getattr(row, when)) for row in comparison.balance) for when in ("before", "after"))
    between = "between the arms" if len(comparison.arms) > 1 else "from the population"
    return f"the largest standardised difference {between} is {before:.2f} before weighting and {after:.2f} after"


def shown_balance(comparison: Comparison) -> list[Balance]:
    """All, or the least balanced, in their own order: half by the difference after weighting, and half before it."""
    after = sorted(comparison.balance, key=lambda row: -abs(row.after))
    before = sorted(after[MAX_COVARIATES // 2 :], key=lambda row: -abs(row.before))
    worst = [*after[: MAX_COVARIATES // 2], *before[: MAX_COVARIATES // 2]]
    return [row for row in comparison.balance if row in worst]


def balance_table(comparison: Comparison) -> TextTable:
    shown = shown_balance(comparison)
    count = len(comparison.balance)
    lines = [
        [
            row.covariate,
            *(f"{round(difference, 2) + 0.0:.2f}" for difference in (row.before, row.after)),
            *(" / ".join(map(_mean, means)) for means in (row.means_before, row.means_after)),
        ]
        for row in shown
    ]
    notes = (
        [f"the {len(shown)} least balanced of {count:,}; diagnose --json gives them all"] if count > len(shown) else []
    )
    return TextTable.of(["covariate", "before", "after", "arms' means before", "means after"], lines, notes)


def estimates_table(comparison: Comparison) -> TextTable:
    number = numbers_of([Result({}, comparison.value, comparison.interval)])
    lines = [
        [
            estimate.estimator,
            number(estimate.value),
            show_interval(estimate.interval, number),
            "the answer" if estimate.is_answer else "",
        ]
        for estimate in comparison.estimates
    ]
    return TextTable.of(["estimator", "value", "interval", ""], lines)


def sensitivity_line(result: Sensitivity) -> str:
    if share := result.robustness_of_interval:
        of_interval = f"at {_share(share)} the interval reaches {result.no_effect:g}"
    else:
        of_interval = f"the interval holds {result.no_effect:g} already"
    return (
        f"to erase the effect, a hidden confounder must explain {_share(result.robustness)} of the residual variance "
        f"of both treatment and outcome; {of_interval}"
    )


def benchmarks_table(result: Sensitivity) -> TextTable:
    lines = [
        [
            row.covariate,
            *(f"{share:.1%}" for share in (row.cause_share, row.outcome_share)),
            "any value" if row.adjusted is None else show_number(row.adjusted),
            "never" if row.times is None else f"{show_number(row.times)}×",
        ]
        for row in result.benchmarks[:MAX_BENCHMARKS]
    ]
    shares = ["partial R²: treatment", "outcome"]
    return TextTable.of(["benchmark", *shares, "effect if a confounder is as strong", "strength to erase it"], lines)


def show_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _mean(mean: float) -> str:
    """A date is shown to the day, and a time with no date to the second."""
    return str(mean).partition(" ")[0] if isinstance(mean, Date) else show_number(mean)


def _share(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"
