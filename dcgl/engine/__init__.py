"""From a query's estimand and the fitted factors to its answer.

A *measure* is one expectation, probability or quantile, and a *term* is arithmetic on measures. A *sweep* repeats a
query at several *points*. A *plan* is the simulation that gives a measure. Each class here calls the next:

    answering.Answering      a query    its sweep in chunks; the results, flags and verdict
    inference.inferred       a chunk    intervals and bands from replicates, with `intervals` and `post_selection`
    monte_carlo.MonteCarlo   a term     more draws until the Monte Carlo error is small; the value and its replicates
    evaluation.Evaluation    a pass     arithmetic, reductions and measures, with one scramble of the random numbers

Each measure then takes one of three ways:

    debiasing   the cross-fitted one-step estimator, if the measure has an influence function, as an `ate` does. Its
                replicates are a multiplier bootstrap of the influence values
    designs     an estimator of its own, such as difference in differences
    plug_in     its value under the fitted model, whose replicates are those of the fits. `runner.Runner` splits the
                plan's particles into chunks, and `execution.Execution` runs its steps on each

A value is a tensor of [members, points]: a member for each fold, then the bootstrap replicates. *Moves* are replicates
less the value. A *known* term is one that a plan reads but does not draw, such as the 1 in `do(t = 1)`. A dataset's
*units* are its independent rows or clusters. `check_table` lists what can flag an answer; its *guards* check that the
data supports a measure. Tensors lie on the store's device, and random numbers are made on the CPU.
"""
