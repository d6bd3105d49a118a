"""Statistics on a table, without torch: conditional independence tests, and what they are built from.

The tuning constants here are set by judgement, unless their docstrings give a source.
"""
