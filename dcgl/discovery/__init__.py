"""Causal discovery: from a table to a proposed model.

`proposal` runs it: `problem` reads the table and the knowledge, `methods` picks the search, and `writing` makes the
model's text. Searches are score-based (`boss`, `greedy`, `notears`, `networks`) or constraint-based (`pc`, `fci`).
The tuning constants here are set by judgement, unless their docstrings give a source.
"""
