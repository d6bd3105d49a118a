"""From a syntax tree to a checked graph, with queries as terms over worlds.

`build` is the way in. `graph` and `terms` define what it makes, and all later packages read. `scope` resolves names,
`expressions` and `questions` turn syntax into terms, and `typecheck` gives each term its `domains` of values.
"""
