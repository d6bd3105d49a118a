"""From answers to text, JSON, plots and a page. It computes no estimate.

`summary.Report` holds all that a command has to show, and `tables` lays its numbers out for `printing` (the terminal),
`page` (HTML) and `publication` (Markdown and LaTeX). `answer.Answer` is what Python users get.
"""
