"""From a plan and a module to an answer."""
