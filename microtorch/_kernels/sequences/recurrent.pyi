from typing import Any

import numpy as np

from microtorch._kernels.jobs import Job

Optional = np.ndarray | None

def run_steps(
    run: Any, weight: np.ndarray, bias: Optional, gates: np.ndarray, hidden: Optional, cell: Optional
) -> Job | None: ...
def run_steps_backward(
    run: Any,
    weight: np.ndarray,
    gates: np.ndarray,
    previous: np.ndarray,
    extra: Optional,
    grad: Optional,
    hidden: Optional,
    cell: Optional,
) -> Job | None: ...
