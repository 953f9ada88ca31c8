"""What rondel raises and warns of."""


class RondelError(ValueError):
    """Bad data, a bad option or a damaged model. The message names the cause and the remedy."""


class RondelWarning(UserWarning):
    """Something in the data that a result rests on, and that its reader should know."""
