"""From a model and its table to a torch module."""
