"""Whether the data agrees with the graph, and the fit with the data."""
