"""From a table to a proposed model."""
