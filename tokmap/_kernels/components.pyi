import numpy as np
from numpy.typing import NDArray

def join(roots: NDArray[np.int64], left: NDArray[np.int64], right: NDArray[np.int64]) -> None: ...
