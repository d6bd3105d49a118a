"""Fitting: from a model and its table to the modules of `dcgl.nn`. `store.FactorStore` is the way in.

    dataset                 the rows as tensors, their folds and their bootstrap weights
    factors                 fits conditional distributions: `families` selects each one's, `learners` fits and stacks
                            its regressions, and `crossfit` keeps the fits without each fold
    mestimator, glm, adam   Newton's method, influence values and one-step bootstrap replicates; GLMs; gradient descent
    leverage_correction     replicates for estimates that a few rows or clusters decide
    missing, latent         imputation; marginal likelihood
    parameters, instruments `param`s; two-stage least squares
    targeting               the fluctuation of a fit, for answers that have no influence function
    hazards, panel          regressions of censored times; difference in differences and synthetic control
    policies                learners of treatment rules
    variants, outline       a store for each set of options; the summary of the table that a saved fit keeps

A *factor* is a fitted conditional distribution. A *record* stands for the equal rows of one fold. A *member* is one fit
of the ensemble over the folds, or one bootstrap replicate of it (`dcgl.nn.members`). A *raw* output is on the scale of
the link. The one-step estimator and the intervals are in `dcgl.engine`.
"""
