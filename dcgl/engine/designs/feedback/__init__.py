"""The g-formula over time, with a one-step correction of each mechanism.

The plug-in value comes from simulating histories forward through the fitted mechanisms (Robins 1986). To first order
its error is a sum over the mechanisms, each of which has one fit for all the periods that share it. So the correction
is too. A mechanism is tilted along many directions, a sieve, whose scores are s(value, parents):

    gradient   g = E[ influence of the history on the measure · Σ over its periods s ]      over simulated histories
    information I = Σ over the rows E[ s s' ]
    value        = plug-in + Σ over the mechanisms Σ over the rows g' I⁻¹ s(row)

The gradient is the likelihood-ratio estimator (Glynn 1990), and g' I⁻¹ s is the influence function projected on the
sieve, as in automatic debiasing (Chernozhukov, Newey and Singh 2022). It weighs a row by how much likelier its parents
are under the assignment than in the data, and not by a product of propensities over its whole history. So the weights
do not degenerate as periods are added (Kallus and Uehara 2020), any rule or dose is treated alike, and the work is
linear in the periods.

`cohort` has the units that histories start from, `dynamics` the mechanisms, and `simulation` draws from them. `targets`
reads the measures off the draws, `sieve` has the scores, which are `components` times a `parent_basis`, and
`correction` puts these together. `estimator` and `tables` are the entry points, for numbers and for draws. `overlap`
checks the assignments against the data, `missingness` and `stationarity` test two assumptions, and `curves` traces an
answer over time.
"""
