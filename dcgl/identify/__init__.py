"""From a graph, a schema and a query to a verdict."""
