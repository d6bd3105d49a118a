"""Cross-fitted one-step estimators of the measures of a population.

`dcgl.planner.influence` derives a measure's influence function as stages. Here `execution` runs each stage on every
row, with the out-of-fold fits of `nuisances` and the weights of `kernels`. `one_step` turns the sums into a value and
influence values, `functionals` does so for each kind of measure, and `estimator` is what the rest of the engine calls.
`smoothing` chooses the kernels' width, and `support` says where the rows can answer at all.

Influence values leave out three things. Few units or events make them too small, which `small_samples` mends. A bias
may remain, which `remainder`, `small_levels` and `jumps` look for. And some of the model's error may pass uncorrected,
which `beside_model` measures. `allowances` has the ways in which the last two enter an interval.
"""
