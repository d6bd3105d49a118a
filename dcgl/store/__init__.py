"""Saved fits and the cache."""
