"""Integrates missing cells out, by putting several weighted imputations in the place of each record that has any.

This is fractional imputation (Kim 2011). What learns from the records needs to know nothing of it.

- Which cells to impute: `graph`, with `labels`. `identities` and `weighting` deal with the others.
- A node's model: `conditional`, with `distributions` and `transforms`.
- Choosing the models: `specification`, with `forward_selection` and `score_tests`.
- Checking them: `lack_of_fit`, which may turn to `weighting` after all.
- Fitting them: `stochastic_em`, within a `budget`. `imputations` draws the cells, and `information` measures the loss.

The tuning constants here are local heuristics, set by judgement, unless their docstrings give a source.
"""
