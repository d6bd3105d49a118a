"""Integrates missing cells out, by putting several weighted imputations in the place of each record that has any.

This is fractional imputation (Kim 2011). What learns from the records needs to know nothing of it.
`stochastic_em` has the procedure. The tuning constants here are local heuristics, set by judgement.
"""
