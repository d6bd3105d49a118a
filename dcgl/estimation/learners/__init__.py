"""The regressions that give a node's mean and spread. `selection.regress` is the way in.

`base` has the interface of a learner, and `registry` lists the learners, which have a file each. `selection` runs them,
`stacking` combines their fits, and `fits.RegressionFit.cross_fit` gives the result with its out-of-fold models.

The chosen fit then gets periods and level effects from `refinement`, an allowance for its own choice from
`selection_uncertainty`, and fits for small arms from `arms`.
"""
