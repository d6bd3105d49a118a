"""Everything that an answer is checked for, with the warning, the flag and the verdict that follow from a failure.

The keys of `CHECKS` are internal labels, which saved fits hold too. Search for one to find where its check is made.
Users see only each check's `code`, which several checks may share.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """In its texts, `{node}` is the node that is checked and `{share}` the share of the population that fails.

    The thresholds are judgements, not estimates. A check that simply passes or fails has a share of 0 or 1.
    """

    code: str
    """The warning's code, and the flag."""
    threshold: float
    """The share above which there is a warning."""
    message: str
    hint: str
    is_flag: bool = True
    """Whether the results that fail are flagged too."""
    assumption: str | None = None
    """If given, a share above `assumed_above` lowers the verdict to `assumed`, and this is what is assumed."""
    assumed_above: float = 0.2


_EXTRAPOLATES = "there the answer rests on the conditioner's shape, not on data; ask about values that occur"
CHECKS = {
    "unusual": Check(
        "poor-overlap",
        0.05,
        "the value given to {node} is very unlikely for {share} of the population asked about",
        "for them the answer is extrapolated; ask about a narrower population, or a smaller change",
        assumption="extrapolation: the fit holds for values of {node} that the data hardly shows",
    ),
    "scarce": Check(
        "poor-overlap",
        0,
        "the value given to {node} is very unlikely for {share} of the population, enough to matter at this precision",
        "for them the answer is extrapolated; ask about a narrower population",
    ),
    "strained": Check(
        "poor-overlap",
        0.05,
        "for {share} of the population, the formula needs values of {node} that hardly occur with those parents",
        "{node} follows its parents too closely for their effects to be told apart; there the answer is extrapolated",
        assumption="extrapolation: the fit holds for values of {node} with other parents than the data shows them with",
    ),
    "apart": Check(
        "poor-overlap",
        0.05,
        "in {share} of one period's rows, {node} has values that the other period never shows",
        "how the change is shared out rests on extrapolation there; compare periods that are more alike",
        assumption="extrapolation: each period's fit holds for the values that {node} takes only in the other",
    ),
    "unrecorded": Check(
        "poor-overlap",
        0.05,
        "{node} or a parent of it is nearly always missing in rows like {share} of the population asked about",
        "for them the answer is extrapolated; ask about a population in which they are recorded; "
        "or if a column does not apply to those rows, write a constant there",
        assumption="extrapolation: the fit of {node} holds where it is hardly ever recorded together with its parents",
    ),
    "unfollowed": Check(
        "poor-overlap",
        0,
        "for {share} of the population asked about, this reads {node} later than rows like them are followed",
        "for them the answer is extrapolated; ask about an earlier time, or a population that is followed for longer",
        assumption="extrapolation: the hazards of {node} hold for rows that are never followed so long",
        assumed_above=0.05,
    ),
    "outlasting": Check(
        "past-follow-up",
        0,
        "it depends on {node} past the last follow-up of the rows that count, or of a part of them, so it has no value",
        "ask about an earlier time, a lower quantile or those followed longer; to extrapolate, add `assuming model`",
    ),
    "drifts": Check(
        "poor-overlap",
        0.05,
        "in {share} of the histories, the assignments lead {node} to values that hardly any row has",
        "there the answer is extrapolated; ask about an earlier time, or a strategy that is nearer to what was done",
        assumption="extrapolation: the mechanisms hold for values of {node} that the data hardly shows",
    ),
    "beyond": Check(
        "extrapolation",
        0.001,
        "{node} is taken beyond its values in the data or into a gap, for {share} of the population asked about",
        _EXTRAPOLATES,
    ),
    "odd": Check("extrapolation", 0.5, "this value of {node} hardly occurs with those of its parents", _EXTRAPOLATES),
    "unseen": Check(
        "extrapolation",
        0.001,
        "{node} is needed for a combination of its parents that no row has",
        _EXTRAPOLATES,
        assumption="extrapolation: the fit of {node} holds for combinations that no row has",
    ),
    "unsupported": Check(
        "model-based",
        0,
        "too few rows are like those asked about, so the answer rests on the shape of the fitted model",
        "the interval leaves out that the shape may be wrong; ask about a wider group, or about values that occur",
    ),
    "stand-in": Check(
        "model-based",
        0,
        "without the fit's data this is the fitted model's own value, which has not been checked against the rows",
        "pass --data; or put the query in the model before `dcgl fit`, which then saves its debiased estimate",
    ),
    "solved": Check(
        "model-based",
        0,
        "the rows cannot correct for this exact value of an expression, or this formula, so the fitted model answers",
        "the interval leaves out that the shape may be wrong; give exact evidence on single nodes, or ranges",
    ),
    "exact": Check(
        "model-based",
        0,
        "{node} is censored and has an exact value here, so the answer rests on the shape of the fitted model",
        "the interval leaves out that the shape may be wrong; ask about a range of {node}",
    ),
    "long": Check(
        "model-based",
        0,
        "the sweep has too many points to check each against the rows, so the answer rests on the fitted model",
        "the interval leaves out that the model may be wrong; ask about at most 1,024 points",
    ),
    "optimistic": Check(
        "optimistic",
        0,
        "the policy {node} is valued by the fitted model, which has seen the rows that chose its rule",
        "that overstates it; ask about a population in one world, with the fit's data, and held-out rows will value it",
        assumption="no overfitting: the rule of {node} does as well as the fitted model says",
    ),
    "eventless": Check(
        "extrapolation",
        0,
        "no row that counts has this event, so its probability is given as 0",
        "the interval says how large it may be; to follow a tail beyond the data, declare the node's family",
    ),
    "outlier": Check(
        "extrapolation",
        0,
        "one row lies so far from the others that its fitted value decides the answer",
        "look for an error in the table; or ask about the population without its extremes, a quantile or a logarithm",
    ),
    "remainder": Check(
        "residual-bias",
        0,
        "the fits of {node} and of the treatment miss the same pattern in the covariates, even with more capacity",
        "confounding is left that the interval does not allow for; write the pattern as a node, or gather more rows",
        assumption="smoothness: what the fit of {node} misses does not bias the answer, although a test says it does",
    ),
    "determined": Check(
        "poor-overlap",
        0.05,
        "{node} is determined by its parents, so no rows that are alike show both of its values",
        "the answer is extrapolated across the rule that assigns it; if that rule is known, write it as a formula, "
        "and if it is a threshold, `assume continuous` of its score",
        assumption="extrapolation: the fit holds across the rule by which its parents determine {node}",
        assumed_above=0.05,
    ),
    "serial": Check(
        "serial-dependence",
        0,
        "the noise of {node} runs on from one row to the next, so the rows say less than the interval assumes",
        "if they are in the order of time, add `time COLUMN` to the data statement, with `panel COLUMN` for units",
        assumption="independent rows: the noise of {node} is not serially dependent, although a test says it is",
    ),
    "missingness": Check(
        "informative-missingness",
        0,
        "whether {node} is missing depends on what follows it in the period, so the rows that have it bias the answer",
        "fill it in, as by carrying its last value forward; or if an event can come before it is measured, "
        "make the event a parent of {node}, and lag({node}) a parent of the event",
    ),
    "unconverged": Check(
        "poor-imputation",
        0,
        "the imputation of {node} does not converge or fits poorly, since too few rows tell about it",
        "the answer may be further off than its interval allows; record {node} in more rows, or add what predicts it; "
        "or if it does not apply to those rows, write a constant there and add a column that marks them",
        assumption="convergence: the imputation of {node} is near the right distribution, although a check has failed",
    ),
    "stationarity": Check(
        "changes-over-time",
        0,
        "given its parents, {node} differs from one time to another, and the model has one mechanism for them all",
        "declare the time as a node, and make it a parent of {node}",
        assumption="stationarity: {node} follows one mechanism at all times, although a test says it does not",
    ),
    "clusters": Check(
        "few-clusters",
        0,
        "fewer than three clusters carry a part of the answer, so the rows cannot show how much clusters differ",
        "their own peculiarities pass for an effect; each arm needs more clusters, or in a series a longer time",
        assumption="few clusters: the one or two that carry a part of the answer are typical of their kind",
    ),
    "staggered": Check(
        "staggered-adoption",
        0,
        "units adopt {node} at different times, so effects of the unit and the period compare them with treated ones",
        "an effect that grows or differs is then biased; assume parallel({node} -> OUTCOME), and ask for att",
        assumption="constant effect: {node} does the same in every unit, however long it has lasted",
    ),
    "placebo": Check(
        "few-treated",
        1,
        "",
        "",
        assumption="like noise: the one or two treated units are no noisier than the untreated",
    ),
    "throughout": Check(
        "always-treated",
        0,
        "{node} treated throughout, with no earlier row to compare with, and left out",
        "the answer is about the units that are seen before their treatment",
        is_flag=False,
    ),
    "undated": Check(
        "unknown-start",
        0,
        "{node} first treated somewhere in a gap between rows, and left out of whatever reads `since`",
        "to keep them, add a row for each period, with the treatment filled in and the outcome empty",
        is_flag=False,
    ),
    "uncompared": Check(
        "no-comparison",
        0,
        "{share} of the rows asked about have no untreated rows to be compared with, and are left out",
        "a row needs an earlier outcome of its own unit, and units that are still untreated in its period",
    ),
    "unobserved": Check(
        "no-outcome",
        0,
        "{share} of the rows asked about have no outcome, nor has another of their cohort and period, and are left out",
        "the answer is about the other cohorts and periods; ask about those",
    ),
    "unknown": Check(
        "unknown-treatment",
        0,
        "{node} left out, since the treatment is missing in every row",
        "if they are never treated, say so in their rows; `year >= first` is missing wherever `first` is",
        is_flag=False,
    ),
    "after-gap": Check(
        "unknown-start",
        0,
        "{node} first treated after a gap between rows, and `since` counts from the first treated row",
        "if the treatment began in the gap, add a row for that period, with the treatment and an empty outcome",
        is_flag=False,
    ),
    "unmatched": Check(
        "no-rows",
        0,
        "no treated row has this evidence, an earlier row of its own and untreated rows to be compared with",
        "ask about periods and units that the table has",
    ),
    "unlike": Check(
        "poor-overlap",
        0.05,
        "for {share} of the rows asked about, no untreated row of their period has such covariates",
        "for them the trend is extrapolated; leave out a parent that only tells treated units from the others",
        assumption="extrapolation: the untreated trend holds for covariates that only treated units have",
    ),
    "group-label": Check(
        "group-label",
        0,
        "{node} says when or whether a unit is treated, so its groups get a level of their own and no trend",
        "that is what a difference in differences assumes; to silence this, leave {node} out of the outcome's parents",
        is_flag=False,
        assumption="common trend: the groups of {node} would change alike untreated",
    ),
    "impossible-mean": Check(
        "extrapolation",
        0,
        "carried over from the other units, the untreated outcome has a mean that is under 0, or a share over 1",
        "near such a limit, units cannot change by equal amounts; compare units at like levels, or assume it of a log",
    ),
    "disagrees": Check(
        "graph-disagrees",
        0,
        "the graph says that {node} has no direct bearing on this, and the rows disagree; the answer follows the rows",
        "an arrow or a confounder is missing; run `dcgl diagnose`",
        is_flag=False,
    ),
    "misfit": Check(
        "poor-fit",
        0,
        "the answer rests on the shape of the distribution of {node}, which fits held-out rows poorly",
        "leave its family out or try another, or look for a missing parent",
    ),
    "latent": Check(
        "poor-fit",
        0,
        "the latents behind {node} fit the data worse than a model without them, or their fit did not come to rest",
        "the confounding may be understated; try other families, or a model with another latent",
    ),
    "open": Check(
        "poor-fit",
        0,
        "other mechanisms for {node} and its latents fit the data just as well, and the interval leaves them out",
        "write out enough of the mechanisms, or add children of the latent, for the data to settle the rest",
    ),
    "weak": Check(
        "weak-instrument",
        0,
        "the instrument moves {node} too little for the value to be trusted",
        "the interval allows for that and may have no end; look for a stronger instrument or more rows",
    ),
    "weak-threshold": Check(
        "weak-instrument",
        0,
        "the threshold moves {node} too little for the ratio to be trusted",
        "the interval allows for that and may have no end; more rows near the threshold are needed",
    ),
    "threshold-rows": Check(
        "few-rows",
        0,
        "few rows lie near the threshold of {node} on one side",
        "the interval is wide to allow for that, and rests on their noise being near Normal; more rows are needed",
    ),
    "threshold-gap": Check(
        "extrapolation",
        0,
        "on one side, the nearest rows are far from the threshold of {node}",
        "the local fit is carried across the gap; check the threshold, and what `where` leaves out",
    ),
    "coarse": Check(
        "extrapolation",
        0,
        "the values of {node} are too few or too far apart to show how the outcome bends near the threshold",
        "the interval holds if it is a parabola over the nearest three on each side; a finer score would tell",
    ),
    "bunching": Check(
        "bunching",
        0,
        "the rows bunch on one side of the threshold of {node}, so units may have sorted themselves across it",
        "then those on the two sides are not alike; `dcgl diagnose` tests whether their covariates differ",
    ),
    "shared-scores": Check(
        "shared-scores",
        0,
        "rows with the same {node} are more alike than the curve explains, so the interval is too narrow",
        "if {node} belongs to a group, such as a school or a day, name that in the data statement: cluster COLUMN",
    ),
    "ties": Check(
        "misplaced-ties",
        0,
        "the rows whose {node} is exactly at the threshold look like those on the other side, in whole or in part",
        "check whether the rule has > or >=; if the score was rounded after the rule, leave them out with `where`",
    ),
    "draws": Check(
        "few-effective-draws",
        0,
        "the evidence is so unlikely that few draws carry nearly all the weight",
        "the value and its Monte Carlo error are unreliable; give looser evidence, fewer points, or more `draws`",
    ),
    "rows": Check(
        "few-effective-draws",
        0,
        "fewer than ten rows of the data fit the evidence",
        "the interval does not show how much other such rows would differ; give looser evidence",
    ),
}
