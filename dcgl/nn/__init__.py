"""Fitted modules alone. Nothing here reads a table, plans a query or trains.

A `graph.DeepCausalGraph` has a `factor.Factor` for each learned node: its conditional distribution. A factor has a
`predictor.Predictor`, which is a regression on `bases`, for its mean and for its spread, and may have a
`shape.ShapeModel` for its other parameters. `assembly` makes a unit of `dcgl.units` from their outputs.

A *unit* is a distribution object, and a *conditioner* is what gives its parameters from the parents. A parameter is
*written* if the model's text gives it. The leading axis of every fitted number runs over `members`: the folds, and then
the bootstrap replicates.
"""
