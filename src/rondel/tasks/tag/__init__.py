"""A label for every step: of words, or of numeric frames."""
