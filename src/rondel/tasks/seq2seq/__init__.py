"""A text for each input: translate and caption."""
