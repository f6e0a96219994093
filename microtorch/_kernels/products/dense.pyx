"""Dense products of NumPy arrays: each entry point checks its operands and describes them to the driver."""

from microtorch._kernels.elementwise.chains import Chain

cimport numpy as cnp
from cython cimport floating

from microtorch._kernels.arrays cimport (
    F32, F64, I32, I64, MOST_AXES, Axes, Axis, add_axis, extent_from_end, new_array, real_type,
    stride_from_end,
)
from microtorch._kernels.jobs cimport Job
from microtorch._kernels.products.batches cimport plan_if_many
from microtorch._kernels.products.driver cimport (
    ADDEND, A, B, C, Product, Scalar, new_product, plan_product, product_of,
)
from microtorch._kernels.products.micro cimport BFLOAT16, FLOAT16, NATIVE, GemmKernels
from microtorch._kernels.products.thin cimport THIN_BYTES, plan_if_thin
from microtorch._kernels.runtime cimport instruction_set

cnp.import_array()


cdef extern from "products/gemm.h":
    const GemmKernels* gemm_kernels[3][4]
    const GemmKernels* pair_kernels[3][4]
    bint has_quick_pairs()

cdef enum:
    AVX512 = 2  # as `instruction_set` numbers it
    # A product with a shorter side than this does little work for each element that it packs, so pairs would not pay.
    FEWEST_FOR_PAIRS = 16

cdef bint quick_pairs = has_quick_pairs(), emulates_pairs = False
cdef object ONE = 1, COPY = Chain(1, (), [], False)
cdef double WORTH_SHRINKING = 1 << 17  # multiply-adds, which take as long as making a few views and a second job
cdef double SMALL = 1 << 22  # multiply-adds below which acquiring memoryviews shows in the time


cdef const GemmKernels* kernels_for(int accumulator) noexcept nogil:
    """The sum-of-products kernels for F32, F64, I32 or I64, so that other modules need not compile them again."""
    return gemm_kernels[instruction_set()][accumulator]


def emulate_pairs(bint mode, /):
    """For tests: act as if the processor had the instruction of products/pairs.h, and emulate it slowly."""
    global emulates_pairs
    emulates_pairs = mode


cpdef bint has_pairs() noexcept:
    """Whether two steps of a bfloat16 product can be taken at once."""
    return emulates_pairs or (quick_pairs and instruction_set() == AVX512)


cdef void take_pairs(Product* p) noexcept:
    """Round a product's factors to bfloat16, and take them in pairs. It needs `has_pairs`, and sums of float32."""
    p.kernels, p.in_pairs = &pair_kernels[instruction_set()][<int>F32][0 if emulates_pairs else 1], True


cdef void consider_pairs(Product* p, bint may_round) noexcept:
    """`take_pairs`, where that is possible and pays, and the factors either are bfloat16 or may be rounded to it."""
    if (p.storage == BFLOAT16 or (may_round and p.accumulator == F32)) and has_pairs():
        if min(p.m.size, p.n.size, p.k.size) >= FEWEST_FOR_PAIRS:
            take_pairs(p)


cdef int set_scalar(Scalar* scalar, int accumulator, value) except -1:
    if accumulator == F32:
        scalar.f32 = <float><double>value
    elif accumulator == F64:
        scalar.f64 = value
    elif accumulator == I32:
        scalar.i32 = <unsigned int><long long>value
    else:
        scalar.i64 = <unsigned long long><long long>value
    return 0


cdef inline bint same_dtype(cnp.ndarray a, cnp.ndarray b) noexcept:
    return a.descr is b.descr or cnp.PyArray_EquivArrTypes(a, b)


cdef Job new_product_like(cnp.ndarray like, size_t context_bytes):
    """`new_product`, for sums of products of operands with this array's dtype. Return None if it has no kernels."""
    cdef int accumulator = real_type(like), storage = NATIVE
    if cnp.PyArray_ITEMSIZE(like) == 2 and not cnp.PyArray_ISINTEGER(like):  # ml_dtypes has one type of this size
        storage = BFLOAT16 if cnp.PyArray_ISUSERDEF(like) else FLOAT16 if cnp.PyArray_ISFLOAT(like) else NATIVE
    if storage != NATIVE:
        accumulator = F32
    elif cnp.PyArray_ISSIGNED(like) and cnp.PyArray_ITEMSIZE(like) >= 4:
        accumulator = I32 if cnp.PyArray_ITEMSIZE(like) == 4 else I64
    elif accumulator < 0:
        return None
    cdef Job job = new_product(kernels_for(accumulator) + storage, accumulator, context_bytes)
    product_of(job).storage = storage
    return job


cdef inline Job start_product(cnp.ndarray a, cnp.ndarray b, cnp.ndarray addend, alpha, beta):
    """Fill in all but the axes and the result. Return None for a dtype that has no kernels."""
    if not same_dtype(a, b) or not (addend is None or same_dtype(a, addend)):
        raise ValueError("operands must have the same dtype")
    cdef Job job = new_product_like(a, THIN_BYTES)
    if job is None:
        return None
    cdef Product* p = product_of(job)
    if alpha is not ONE:
        set_scalar(&p.alpha, p.accumulator, alpha)
    if beta is not ONE:
        set_scalar(&p.beta, p.accumulator, beta)
    p.data[<int>A], p.data[<int>B] = a.data, b.data
    p.data[<int>ADDEND] = addend.data if addend is not None and (beta is ONE or beta != 0) else NULL
    return job


cdef inline void add(
    Axes* axes, Py_ssize_t extent, Py_ssize_t a, Py_ssize_t b, cnp.ndarray c, cnp.ndarray addend, int back
) noexcept:
    """Add an axis with these strides in A and B. It is axis `-back` of the result, or none of them for 0."""
    cdef Axis axis
    axis.extent, axis.stride[<int>A], axis.stride[<int>B] = extent, a, b
    axis.stride[<int>C] = stride_from_end(c, back) if back else 0
    axis.stride[<int>ADDEND] = stride_from_end(addend, back) if back and addend is not None else 0
    add_axis(axes, &axis)


cdef int add_broadcast_axis(
    Product* p, cnp.ndarray a, cnp.ndarray b, cnp.ndarray c, cnp.ndarray addend, int back, int c_back
) except -1:
    """Add axis `-back` to K if the result lacks it, to M or N if just one factor has it, and else to the batch."""
    cdef Py_ssize_t in_a = extent_from_end(a, back), in_b = extent_from_end(b, back), in_c = extent_from_end(c, c_back)
    cdef Py_ssize_t extent = in_a if in_a != 1 else in_b if in_b != 1 else in_c
    if (in_b != 1 and in_b != extent) or (in_c != 1 and in_c != extent):
        raise ValueError(f"sizes {in_a} and {in_b} do not broadcast at dimension {-back}")
    cdef Py_ssize_t a_stride = stride_from_end(a, back), b_stride = stride_from_end(b, back)
    cdef Axes* group = &p.k if in_c == 1 else &p.m if b_stride == 0 else &p.n if a_stride == 0 else &p.batch
    if group == &p.m and in_a == 1 and in_b != 1:  # B is expanded along an axis that A lacks
        group = &p.n
    add(group, extent, a_stride, b_stride, c, addend, c_back if in_c != 1 else 0)
    return 0


cdef inline int check_addend(cnp.ndarray addend, cnp.ndarray c) except -1:
    cdef int back
    if addend is not None:
        for back in range(1, addend.ndim + 1):
            if back > c.ndim or extent_from_end(addend, back) not in (1, extent_from_end(c, back)):
                raise ValueError(f"cannot broadcast {(<object>addend).shape} to the result, {(<object>c).shape}")
    return 0


cdef void add_matrices(
    Product* p, const floating[:, :] a, const floating[:, :] b, cnp.ndarray c, cnp.ndarray addend
) noexcept:
    add(&p.m, a.shape[0], a.strides[0], 0, c, addend, 2)
    add(&p.n, b.shape[1], 0, b.strides[1], c, addend, 1)
    add(&p.k, a.shape[1], a.strides[1], b.strides[0], c, addend, 0)


cdef inline Job planned(Job job):
    if (product_of(job).batch.size > 1 and plan_if_many(job)) or plan_if_thin(job):
        return job
    consider_pairs(product_of(job), False)
    return plan_product(job)


cdef inline bint has_idle_axis(const Axes* axes) noexcept:
    cdef int d
    for d in range(axes.rank):
        if axes.axis[d].stride[<int>A] == 0 and axes.axis[d].stride[<int>B] == 0:
            return True
    return False


cdef inline bint repeats(const Product* p) noexcept:
    """Whether a sizeable product's results are all the same along some axis, as in the gradient of a sum."""
    cdef double work = <double>p.batch.size * p.m.size * p.n.size * p.k.size
    return work >= WORTH_SHRINKING and p.data[<int>ADDEND] == NULL and (has_idle_axis(&p.m) or has_idle_axis(&p.n))


cdef cnp.ndarray first_along(cnp.ndarray array, int back):
    return array if back > array.ndim else array[(..., slice(1), *[slice(None)] * (back - 1))]


cdef Job contract_once(cnp.ndarray a, cnp.ndarray b, cnp.ndarray out, alpha):
    """`contract`, by computing each result that repeats only once, and copying it."""
    cdef cnp.ndarray once = out
    cdef int back
    for back in range(1, out.ndim + 1):
        if extent_from_end(out, back) > 1 and stride_from_end(a, back) == 0 and stride_from_end(b, back) == 0:
            a, b, once = first_along(a, back), first_along(b, back), first_along(once, back)
    once = new_array(once.ndim, <Py_ssize_t*>once.shape, once)
    return (<Job>contract(a, b, once, None, alpha)).then(COPY(once, out=out))


cdef Job multiply(
    cnp.ndarray a, cnp.ndarray b, bint trans_a, bint trans_b, tuple batch, cnp.ndarray addend, alpha, beta,
    cnp.ndarray out=None,
):
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError("both operands need at least one dimension")
    cdef Job job = start_product(a, b, addend, alpha, beta)
    if job is None:
        return None
    cdef Product* p = product_of(job)
    # Axes count from the end. A vector has only K, and the result lacks the axis that it would have given.
    cdef int a_rows = 1 if trans_a and a.ndim > 1 else 2, b_columns = 2 if trans_b or b.ndim == 1 else 1, back
    cdef int c_columns = b.ndim > 1, c_rows = c_columns + 1 if a.ndim > 1 else 0
    cdef int lacking = (a.ndim == 1) + (b.ndim == 1)
    cdef Py_ssize_t m = extent_from_end(a, a_rows), k = extent_from_end(a, 3 - a_rows)
    cdef Py_ssize_t n = extent_from_end(b, b_columns)
    if k != extent_from_end(b, 3 - b_columns):
        raise ValueError(f"the inner sizes differ, {k} and {extent_from_end(b, 3 - b_columns)}")

    cdef Py_ssize_t shape[MOST_AXES]
    cdef int rank = max(a.ndim, b.ndim, 2) if batch is None else len(batch) + 2
    if rank > MOST_AXES:
        raise ValueError(f"more than {<int>MOST_AXES} dimensions")
    for back in range(3, rank + 1):
        if batch is not None:
            shape[rank - back] = batch[rank - back]
        else:
            shape[rank - back] = extent_from_end(b if extent_from_end(a, back) == 1 else a, back)
    shape[rank - 2], shape[rank - 1] = m if a.ndim > 1 else n, n
    cdef cnp.ndarray c = new_array(rank - lacking, shape, a) if out is None else out
    if out is not None and not (
        cnp.PyArray_ISCARRAY(c) and same_dtype(a, c) and c.ndim == rank - lacking
        and cnp.PyArray_CompareLists(c.shape, <cnp.npy_intp*>shape, c.ndim)
    ):
        raise ValueError("the result must be writable and contiguous, and have the product's shape and dtype")
    check_addend(addend, c)
    p.data[<int>C], job.held, job.result = c.data, (a, b, c, addend), c

    for back in range(max(rank, a.ndim, b.ndim), 2, -1):
        add_broadcast_axis(p, a, b, c, addend, back, back - lacking)
    if a.ndim == 2 and b.ndim == 2 and <double>m * n * k >= SMALL and real_type(a) >= 0:
        if real_type(a) == F32:
            add_matrices[float](p, a.T if trans_a else a, b.T if trans_b else b, c, addend)
        else:
            add_matrices[double](p, a.T if trans_a else a, b.T if trans_b else b, c, addend)
    else:  # a memoryview's type fixes its rank, and has no name for 16-bit floats
        add(&p.m, m, stride_from_end(a, a_rows), 0, c, addend, c_rows)
        add(&p.n, n, 0, stride_from_end(b, b_columns), c, addend, c_columns)
        add(&p.k, k, stride_from_end(a, 3 - a_rows), stride_from_end(b, 3 - b_columns), c, addend, 0)
    if lacking or not repeats(p):
        return planned(job)
    a, b = a.mT if trans_a else a, b.mT if trans_b else b
    job = contract_once(a[..., None], b[..., None, :, :], c[..., None, :], alpha)
    if job is not None:
        job.result = c
    return job


def matmul(
    cnp.ndarray a not None, cnp.ndarray b not None, bint trans_a=False, bint trans_b=False, tuple batch=None,
    cnp.ndarray addend=None, alpha=1, beta=1,
):
    """Prepare `alpha * a' @ b' + beta * addend`. Decline a dtype that has no kernels.

    `batch` is the shape of the result's batch axes. The products are summed over those that it lacks.
    """
    return multiply(a, b, trans_a, trans_b, batch, addend, alpha, beta)


def gemm(
    cnp.ndarray a not None, cnp.ndarray b not None, cnp.ndarray c, alpha, beta, bint trans_a, bint trans_b,
    tuple batch, /, cnp.ndarray out=None,
):
    """`matmul`, with the arguments in the order of ONNX's Gemm. `out` must not overlap `a` or `b`, but may be `c`."""
    return multiply(a, b, trans_a, trans_b, batch, c, alpha, beta, out)


def contract(
    cnp.ndarray a not None, cnp.ndarray b not None, cnp.ndarray out not None, cnp.ndarray addend=None, alpha=1, beta=1
):
    """Prepare to set `out` to `alpha * (a * b) + beta * addend`, summed over the axes where `out` has size 1.

    This is the driver's whole generality: any strided views will do, overlapping windows included, and the
    broadcast product is never formed. `out` must not overlap `a` or `b`, but may be `addend` itself.
    A dtype that has no kernels is declined.
    """
    cdef Job job = start_product(a, b, addend, alpha, beta)
    if job is None:
        return None
    cdef Product* p = product_of(job)
    if not same_dtype(a, out) or not cnp.PyArray_ISWRITEABLE(out):
        raise ValueError("the result must be writable, and have the operands' dtype")
    check_addend(addend, out)
    p.data[<int>C], job.held, job.result = out.data, (a, b, out, addend), out
    cdef int back
    for back in range(max(a.ndim, b.ndim, out.ndim), 0, -1):
        add_broadcast_axis(p, a, b, out, addend, back, back)
    return contract_once(a, b, out, alpha) if repeats(p) else planned(job)
