"""From a graph, a schema and a measure to a verdict.

`judge` is the way in. `events` lays the measure out on the parallel `worlds`, `factorisation` groups it by district,
and `tian` identifies each group in the latent `projection`. Where that fails, `response_types` bounds it.

`adjustment` finds the back-door sets and instruments that `reasons` names to the user.

A *step* is a vertex of the parallel-worlds graph, and an *instance* is a step that is a random node in one world.
"""
