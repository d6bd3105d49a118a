"""Designs that need an estimator of their own. Each restates the measures that it settles as a `DesignTerm`.

`registry` lists them for the resolver, `question` is what they are asked, and `summary` is what they show on an answer.
"""
