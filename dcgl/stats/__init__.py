"""Statistical tests on a table."""
