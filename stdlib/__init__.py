"""The standard library, written in .dcg and always in scope."""
