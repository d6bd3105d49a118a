"""The conditioners that add columns to a linear fit: splines, indices and networks. Each learns its own columns."""
