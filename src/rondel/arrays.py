"""Short names for NumPy's arrays, by what they hold."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]  # as data holds numbers
Floats32 = NDArray[np.float32]  # as networks do
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
Hashes = NDArray[np.uint64]
