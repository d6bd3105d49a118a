"""Fits the latents and the nodes that read them, by marginal likelihood. `fitting` has the procedure.

The tuning constants here are local heuristics, set by judgement, unless their docstrings give a source.
"""
