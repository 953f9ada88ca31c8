"""The error for mistakes that a user can put right."""


class RondelError(ValueError):
    """Bad data, a bad option or a damaged model. The message names the cause and the remedy."""
