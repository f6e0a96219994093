"""What the tasks share: real data that needs no download, and one way to print numbers."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

# The files are read without importing scikit-learn, which would take longer than some of the tasks.
DATA = Path(importlib.util.find_spec("sklearn").origin).parent / "datasets"
PHOTOS = [DATA / "images" / "china.jpg", DATA / "images" / "flower.jpg"]


def digits() -> tuple[np.ndarray, np.ndarray]:
    """1,797 handwritten digits, each 64 pixels from 0 to 1, and their labels."""
    table = np.loadtxt(DATA / "data" / "digits.csv.gz", delimiter=",", dtype=np.float32)
    return table[:, :-1] / 16, table[:, -1].astype(np.int64)


def show(label: str, *values: Any) -> None:
    """Print every element of these numbers, lists and tensors."""
    lists = [x.tolist() if hasattr(x, "tolist") else x for x in values]
    print(f"{label}:", *(f"{number:.7g}" for each in lists for number in np.ravel(each)))
