"""From a query and its verdict to a plan."""
