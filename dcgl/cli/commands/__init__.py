"""A module for each command, which defines it under the module's own name."""
