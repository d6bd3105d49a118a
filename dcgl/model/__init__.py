"""From a tree to a checked graph, with queries as terms over worlds."""
