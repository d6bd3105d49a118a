"""From answers to text, JSON, plots and a page."""
