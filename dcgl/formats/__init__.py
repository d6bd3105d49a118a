"""Models from the formats of other tools."""
