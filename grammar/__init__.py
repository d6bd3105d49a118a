"""The grammar of the .dcg language."""
