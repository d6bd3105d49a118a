"""From a query to an estimand, a plan for each of its measures, and the type of its answer.

`resolver` finds the estimand: by `assumptions`, `bounds` or `attribution` where identification alone gives none, and
over the `orientations` of open edges. `planner` turns each measure into a `plan`, which `builder` lays out and
`scheduling` decides how to run. `influence` derives a measure's influence function, for its debiased estimate.
`answer` is what the engine fills in. The limits on sizes here are set by judgement, for time and memory.
"""
