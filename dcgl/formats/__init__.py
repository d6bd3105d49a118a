"""Models from the formats of other tools, and their graphs in those formats."""
