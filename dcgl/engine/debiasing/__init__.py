"""Cross-fitted one-step estimators of the measures of a population.

`dcgl.planner.influence` derives a measure's influence function as stages. Here `execution` runs each stage on every
row, with the out-of-fold fits of `nuisances` and the weights of `kernels`. `one_step` turns the sums into a value and
influence values, `functionals` does so for each kind of measure, and `estimator` is what the rest of the engine calls.
`smoothing` chooses the kernels' width. `support`, `small_samples`, `small_levels` and `remainder` look for what the
theory leaves out, and `beside_model` brings in the fitted model.
"""
