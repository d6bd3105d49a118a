"""Derives a measure's influence function from its plan, as plans to run on the rows of the data.

A plan draws instances of nodes from fitted factors. To first order, its error is a sum over those instances: how much
the measure changes if the instance takes a row's own value in place of a draw, weighted by how much likelier the plan
is than the data to reach that row's parents (the von Mises expansion; Kennedy 2022). The weight is the Riesz
representer (Chernozhukov, Newey and Singh 2022). Instances with the same weight are taken together, as one stage:

    value = mean over rows of   plan(first stage at the row)
                                + Σ over later stages   weight · (plan(stage at the row) − plan(stage drawn))

One assigned node gives augmented inverse-probability weighting, several in turn the sequentially doubly robust
estimator (Díaz et al. 2023), and nested worlds that of Tchetgen Tchetgen and Shpitser (2012). Nothing here reads how a
query is spelt.

`instances` says what each instance reads, `stages` groups them, `plans` writes each stage's plan, and `derivation`
decides whether the measure has an influence function at all. `dcgl.engine.debiasing` runs the result.
"""
