"""What rondel raises and warns of."""

import errno

_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "std::bad_alloc")


class RondelError(ValueError):
    """Bad data, a bad option or a damaged model. The message names the cause and the remedy."""


class FormatError(ValueError):
    """A file's content is not what its format allows. The loader that catches it names the file."""


class RondelWarning(UserWarning):
    """Something in the data that a result rests on, and that its reader should know."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has errors of its own for that, and a CPU's is a plain RuntimeError."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)
    return said or isinstance(error, MemoryError) or type(error).__name__.startswith("OutOfMemory")
