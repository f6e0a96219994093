import numpy as np

from table.row import COMPLEX, FLOATS, NUMBERS, Row, call, x


def refused(match, *args, kind=RuntimeError, **kwargs):
    return call(*args, **kwargs), kind, match


ROWS = [
    Row(
        "einsum",
        np.einsum,
        [
            call("ij,jk->ik", x(2, 3), x(3, 4)),
            call("bqhd, bkhd -> bhqk", x(2, 2, 2, 2), x(2, 3, 2, 2)),
            call("aebf,dfce->abcd", x(2, 2, 1, 3), x(2, 3, 2, 2)),
            call("...ij,...jk", x(2, 1, 2, 3), x(2, 3, 2)),
            call("ij,jk,kl->li", x(2, 3), x(3, 2), x(2, 4)),
            call("iij,jk->ki", x(2, 2, 3), x(1, 2)),
            call("ib,bj->ijb", x(2, 3), x(3, 2)),
            call("i,j", x(2), x(3)),
            call("ij,ij->j", x(2, 3), x(2, 3)),
            call(",i->i", x(), x(3)),
            call("ij,jk", x(2, 0), x(0, 3)),
            call("ii->i", x(3, 3)),
            call("bA", x(2, 3)),
            call(x(2, 3), [0, 1], x(3, 2), [1, 30], [30, 0]),
            call(x(2, 2, 3), [..., 1], x(3), [1]),
        ],
        (*FLOATS, *COMPLEX, "int64"),  # PyTorch widens int32 for some specs only
        [
            refused("label 'j' has size 4 in operand 1", "ij,jk", x(2, 3), x(4, 2)),
            refused("under '...' has size 4 in operand 1", "...,...", x(3), x(4)),
            refused("label 'i' is repeated in operand 0", "ii", x(1, 3)),
            refused("operand 1 has '2'", "ij,j2", x(2, 3), x(3, 2)),
            refused(r"operand 0 has '\.'", "...i...", x(2, 3)),
            refused("operand 0 has '-'", "i-i", x(2)),
            refused("the output has ','", "i->i,", x(2)),
            refused("'ijk' do not fit operand 0", "ijk", x(2, 3)),
            refused("'i' do not fit operand 0", "i", x(2, 3)),
            refused("label 'k' is in no operand", "ij->k", x(2, 3)),
            refused("label 'i' more than once", "ij->ii", x(2, 3)),
            refused("2 operands, but 1", "i,i", x(2)),
            refused("label 52", x(2), [52], kind=ValueError),
            refused("at least one operand", "i", kind=ValueError),
            refused("operand 1 must be a Tensor", "i,i", x(2), 3.0, kind=TypeError),
        ],
        large=[
            call("bqhd,bkhd->bhqk", x(8, 90, 6, 32), x(8, 90, 6, 32)),
            call("bhqk,bkhd->bqhd", x(8, 6, 90, 90), x(8, 90, 6, 32)),
            call("bi,bj->bij", x(200, 50), x(200, 60)),
            call("bd,bd->b", x(8000, 64), x(8000, 64)),
            call("bnd,bd->bn", x(128, 50, 64), x(128, 64)),
            call("bchw,oc->bohw", x(8, 48, 30, 30), x(64, 48)),
            call("bi,oij,bj->bo", x(128, 40), x(30, 40, 50), x(128, 50)),
            call("bii->b", x(500, 32, 32)),
        ],
    ),
    Row(
        "tensordot",
        lambda a, b, dims=2: np.tensordot(a, b, dims),
        [
            call(x(2, 3, 2), x(3, 2, 2)),
            call(x(2), x(3), dims=0),
            call(x(2, 3), x(3), dims=1),
            call(x(2, 3, 4), x(3, 2, 2), dims=([1, 0], [0, -1])),
        ],
        NUMBERS,
        [
            refused(r"dimension 1 of .*\(2, 3\).* 0 of .*\(4, 2\)", x(2, 3), x(4, 2), dims=1),
            refused("-1 dimensions", x(2), x(2), dims=-1),
            refused("3 dimensions", x(2, 2), x(2, 2), dims=3),
            refused("distinct", x(2, 2), x(2, 2), dims=([0, 0], [0, 1])),
            refused("distinct", x(2, 2), x(2, 2), dims=([0], [0, 1])),
            refused("out of range", x(2, 2), x(2, 2), dims=([2], [0]), kind=IndexError),
        ],
        large=[call(x(60, 30, 40), x(30, 40, 200)), call(x(30, 50, 40), x(40, 70, 30), dims=([0, 2], [2, 0]))],
    ),
]
