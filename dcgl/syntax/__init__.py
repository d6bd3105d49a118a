"""From text to a tree with source positions. `parser` is the way in, and `formatter` writes the text back."""
