"""From answers to the terminal and to JSON."""
