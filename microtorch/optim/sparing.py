"""Stepping only the elements that a sparse gradient stores, so that a step's cost does not grow with a table."""

from microtorch.core.attributes import layout
from microtorch.core.stepping import update_in_place
from microtorch.core.tensor import Tensor
from microtorch.optim.optimizer import Batch


class Touched:
    """A row of a parameter, its COO gradient and its state, cut down to copies at the stored entries."""

    def __init__(self, row: list[Tensor]) -> None:
        parameter, grad, *state = (x.detach() for x in row)
        grad = grad.coalesce()
        self.index, self.wholes = tuple(grad._indices()), [parameter, *state]
        self.parts = [x[self.index] if x.ndim else x for x in self.wholes]  # a count of steps has no dimensions
        self.row = [self.parts[0], grad._values(), *self.parts[1:]]

    def write_back(self) -> None:
        for whole, part in zip(self.wholes, self.parts):
            if part is not whole:
                whole[self.index] = part


def update_sparingly(rule: str, batches: list[Batch], spared: list[Batch]) -> None:
    """`update_in_place`, where the `spared` batches are those in which a zero gradient changes nothing."""
    cut = []
    for _, width, rows in spared:
        for i in range(0, len(rows), width):
            if rows[i + 1].layout is layout.sparse_coo and rows[i].layout is layout.strided and rows[i].ndim:
                cut.append(Touched(rows[i : i + width]))
                rows[i : i + width] = cut[-1].row
    update_in_place(rule, batches)
    for touched in cut:
        touched.write_back()
