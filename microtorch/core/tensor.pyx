"""Tensor's state (array, version, history, gradient) and the nodes of its history. `ops` adds the methods.

`Pending` and `Recorder` are here too, since a tensor's array may be the one, and reading it may need the other.
"""

import weakref

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t

from microtorch.core.attributes import Size, device, layout
from microtorch.core.dtypes import _BY_NUMPY, float32, of_array

from microtorch.core.caching cimport note_write
from microtorch.core.debts cimport pay_debts_on

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    tuple PyArray_IntTupleFromIntp(int length, const cnp.npy_intp* values)


cdef extern from *:
    """
    static __thread ThreadState this_thread;
    #define instantiate(kind, arguments) ((PyTypeObject *)kind)->tp_base->tp_new((PyTypeObject *)kind, arguments, NULL)
    """
    ThreadState this_thread
    object instantiate(object kind, tuple arguments)  # the `__new__` of its base, without looking it up

cdef enum:
    KNOWN_SHAPES = 256
    MOST_KNOWN_AXES = 4

cdef object STRIDED = layout.strided
cdef dict DTYPES = _BY_NUMPY
cdef object FLOAT32_NUMPY = np.dtype("float32"), FLOAT32 = float32
cdef int FLOATING = float32._category
cdef int64_t changes = 0
cdef Recorder recorder = None
cdef list known_shapes = [()] * KNOWN_SHAPES
cdef cnp.npy_intp known_extents[KNOWN_SHAPES][MOST_KNOWN_AXES]


cdef ThreadState* thread_state() noexcept:
    return &this_thread


cdef int64_t clock() noexcept:
    """How many in-place changes there have been, to any tensor."""
    return changes


cdef tuple shape_of(cnp.ndarray array):
    """A training step meets the same shapes again and again. Sharing their tuples spares making and comparing them."""
    cdef size_t slot = array.ndim
    cdef int d
    if array.ndim > MOST_KNOWN_AXES:
        return PyArray_IntTupleFromIntp(array.ndim, array.shape)
    for d in range(array.ndim):
        slot = (slot + <size_t>array.shape[d]) * 2654435761u
    slot = (slot >> 16) % KNOWN_SHAPES
    cdef tuple shape = <tuple>PyList_GET_ITEM(known_shapes, slot)
    cdef bint known = len(shape) == array.ndim
    for d in range(array.ndim):
        known &= known_extents[slot][d] == array.shape[d]
    if not known:
        known_shapes[slot] = shape = PyArray_IntTupleFromIntp(array.ndim, array.shape)
        for d in range(len(shape)):
            known_extents[slot][d] = shape[d]
    return shape


@cython.final
@cython.freelist(64)
cdef class Version:
    """Counts in-place changes. Tensors that share memory share one."""

    cdef void advance(self) noexcept:
        global changes
        changes += 1
        self.count, self.changed_at = self.count + 1, changes


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Pending:
    """Stands in a tensor for the array that a deferred call will give."""


cdef class Recorder:
    """Takes the place of computing, for `compile` and `capture`. A process has one at work at a time.

    It lies under the seam, so it sees the arrays and calls that are left once every transform has had its say.
    """

    cpdef bint start(self) except -1:
        """Return False if there is one at work already."""
        global recorder
        if recorder is not None:
            return False
        recorder, self.thread = self, PyThread_get_thread_ident()
        return True

    cpdef stop(self):
        global recorder
        if recorder is self:
            recorder = None

    cpdef bint is_watching(self) except -1:
        """Whether this thread's calls are its business."""
        return self.thread == PyThread_get_thread_ident()

    def run_aside(self, function, tuple arguments not None, str kind):
        """See aside.py."""
        return function(*arguments)

    cpdef compute(self, primitive, tuple arguments, tuple arrays, backend, tuple written):
        """Return what `primitive.compute` would, where a `Pending` may stand for an array. Any thread may call."""
        return primitive.compute(arguments, arrays, backend, written)

    cpdef settle(self):
        """Do the work that has been put off."""

    cpdef TensorBase note(self, TensorBase tensor, str use):
        """`use` is "memory", "storage", "read grad", "set grad" or, from the engine, "add to grad"."""
        return tensor


def current_recorder():
    return recorder


cdef object values_of(array):
    """What a tensor holds, with the values in it."""
    if type(array) is not Pending:
        return array
    cdef Pending pending = <Pending>array
    if pending.array is None and pending.debt is None and recorder is not None:
        recorder.settle()
    debt = pending.debt  # held here, since another thread may pay it and let it go meanwhile
    if debt is not None:
        pending.array, pending.debt = debt.pay(), None
    if pending.array is None:
        raise RuntimeError("compile: this tensor has no values, since an error cut short the work that gives them")
    return pending.array


@cython.trashcan(True)
cdef class Node:
    """One step of a tensor's history, as `tensor.grad_fn` gives it."""

    def __cinit__(self):
        self.outputs = 1

    def name(self):
        return type(self).__name__

    def __repr__(self):
        return f"<{self.name()}>"

    @property
    def next_functions(self):
        """For each input, the node that its gradient goes to and which of that node's outputs it is."""
        cdef Edge edge
        return tuple([(None, 0) if edge is None else (edge.node, edge.output) for edge in self.edges or ()])

    @property
    def _input_shapes(self):
        cdef Edge edge
        return tuple([None if edge is None else edge.shape for edge in self.edges or ()])

    @property
    def metadata(self):
        if self._metadata is None:
            self._metadata = {}
        return self._metadata

    cdef int check(self) except -1:
        """Raise if what the node saved has been freed or changed."""
        return 0

    cdef list run(self, list grads, list needs):
        """Return a gradient or None for each edge, given one for each output."""
        raise NotImplementedError(f"{self.name()}: has no gradient")

    cdef int release(self) except -1:
        return 0


@cython.final
cdef class AccumulateGrad(Node):
    """The end of a path: adds to a leaf's `grad`. It does not keep the leaf alive."""

    @property
    def variable(self):
        return self.leaf() if self.leaf is not None else None


@cython.final
@cython.freelist(64)
cdef class Edge:
    """One output of a node, with the form that its gradient must have."""


cdef class TensorBase:
    def __cinit__(self):
        self.version = Version.__new__(Version)
        self.layout = STRIDED

    cdef int hold(self, array, backend) except -1:
        form = (<Pending>array).form if type(array) is Pending else array
        if type(form) is not cnp.ndarray and isinstance(array, np.generic):
            form = array = np.asarray(array)
        if type(form) is cnp.ndarray:
            stored_as, shape, stored_layout = (<cnp.ndarray>form).descr, shape_of(<cnp.ndarray>form), STRIDED
        else:
            stored_as, shape, stored_layout = array.dtype, array.shape, getattr(array, "layout", STRIDED)
        dtype = FLOAT32 if stored_as is FLOAT32_NUMPY else DTYPES.get(stored_as) or of_array(stored_as)
        self.category = FLOATING if dtype is FLOAT32 else dtype._category
        self.category_is_float = self.category >= FLOATING
        self._array, self._backend, self.dtype, self._shape, self.size_object = array, backend, dtype, shape, None
        self.layout, self.ndim = stored_layout, len(shape)
        return 0

    cdef bint needs_grad(self) except -1:
        if self._base is not None and self.history_version != self.version.count and not self.untracked_view:
            self.history_version = self.version.count
            if self._base.tracked:
                self._replay_view()
        return self.tracked

    cdef Edge gradient_edge(self):
        """Where this tensor's gradient goes. Call it only where `needs_grad` holds."""
        cdef AccumulateGrad sink
        if self.edge is None:
            sink = AccumulateGrad.__new__(AccumulateGrad)
            sink.leaf = weakref.ref(self)
            self.attach(sink, 0)
        elif (
            self.untracked_view and self.history_version != self.version.count and self._base is not None
            and not self.is_leaf
        ):
            raise RuntimeError(
                f"{self.edge.node.name()}: its result, {describe(self)}, is a view of a tensor that has since been "
                "modified by an inplace operation, so its gradient is unknown. Return a clone from forward"
            )
        return self.edge

    cdef int attach(self, Node node, int output) except -1:
        cdef Edge edge = Edge.__new__(Edge)
        edge.node, edge.output = node, output
        edge.shape, edge.dtype, edge.backend = self._shape, self.dtype, self._backend
        self.edge, self.tracked = edge, True
        return 0

    cdef TensorBase alias(self):
        """The same memory, version, batch and tangents, with no history."""
        cdef TensorBase twin = <TensorBase>instantiate(TENSOR, ())
        twin._array, twin._backend, twin.dtype, twin._shape = self._array, self._backend, self.dtype, self._shape
        twin.layout, twin.category_is_float, twin.version = self.layout, self.category_is_float, self.version
        twin.category, twin.ndim = self.category, self.ndim
        twin._batch, twin._level, twin._tangents = self._batch, self._level, self._tangents
        return twin

    cdef int count_change(self) except -1:
        self.version.advance()
        return note_write(self._array)

    @property
    def _array(self):
        if self._batch is not None and self._batch._shape[0]:  # what a sample holds may be only a form
            return (<object>self._batch)._array[0, ...]
        if recorder is not None:
            recorder.settle()
        noted(self, "memory")  # another thread's recorder may have stopped by now
        self._array = values_of(self._array)
        pay_debts_on(self._array)
        return self._array

    @property
    def _form(self):
        return form_of(self)

    def _note_replacement(self):
        self._replacements += 1

    def __hash__(self):
        return <Py_ssize_t><void*>self >> 4

    @property
    def shape(self):
        if self.size_object is None:
            self.size_object = Size(self._shape)
        return self.size_object

    @property
    def device(self):
        return device(self._backend.kind, self._backend.index)

    @property
    def _version(self):
        return self.version.count

    @property
    def is_leaf(self):
        return not self.needs_grad() or self.edge is None or type(self.edge.node) is AccumulateGrad

    @property
    def grad_fn(self):
        return None if self.is_leaf else self.edge.node

    @property
    def requires_grad(self):
        return self.needs_grad()

    @requires_grad.setter
    def requires_grad(self, bint wanted):
        if not self.is_leaf:
            if wanted:
                return
            raise RuntimeError("requires_grad: only a leaf's flag can be changed; use detach() on a computed tensor")
        if wanted and not self.category_is_float:
            raise RuntimeError(f"requires_grad: expected a floating-point or complex tensor, got {self.dtype}")
        noted(self, "memory")
        self.tracked = wanted

    @property
    def grad(self):
        return noted(self, "read grad").gradient

    @grad.setter
    def grad(self, TensorBase value):
        if value is not None and (
            value._shape != self._shape or value.dtype is not self.dtype or value._backend is not self._backend
        ):
            raise RuntimeError(f"grad: cannot give {describe(self)} a gradient that is {describe(value)}")
        noted(self, "set grad").gradient = value

    @grad.deleter
    def grad(self):
        noted(self, "set grad").gradient = None

    @property
    def data(self):
        """The same memory, outside autograd: changes made through it are not counted."""
        noted(self, "memory")
        cdef TensorBase twin = self.alias()
        twin.version, twin._tangents = Version.__new__(Version), None
        twin._batch = None if self._batch is None else self._batch.data
        return twin

    @data.setter
    def data(self, TensorBase value not None):
        if self.tracked and not value.category_is_float:
            raise RuntimeError(f"data: a tensor that requires grad cannot hold {value.dtype}")
        if value._array is self._array:
            return
        if value._level is not self._level:
            raise RuntimeError("data: under vmap, either both tensors must be batched or neither")
        noted(self, "memory")
        self.hold(value._array, value._backend)
        self._base, self._batch = None, value._batch
        if self.edge is not None and type(self.edge.node) is AccumulateGrad:
            tracked = self.tracked
            self.attach(self.edge.node, 0)
            self.tracked = tracked

    def detach(self):
        """Return a tensor with the same memory and no history."""
        noted(self, "memory")
        cdef TensorBase twin = self.alias()
        twin._tangents, twin._batch = None, None if self._batch is None else self._batch.detach()
        return twin

    def _alias(self, TensorBase batch=None):
        """`detach`, but the tangents stay, and so does the batch with its history, unless another is given."""
        cdef TensorBase twin = self.alias()
        if batch is not None and self._batch is not None:
            twin._batch = batch
        return twin

    def _each(self, level not None):
        """The tensor that stands for each of this one's slices, under that call of vmap. It has no history yet."""
        if self.layout is not STRIDED or not self._shape:
            raise RuntimeError(f"vmap: cannot map over {describe(self)}")
        whole = form_of(self)
        array = whole[0, ...] if self._shape[0] else self._backend.xp.empty(self._shape[1:], whole.dtype)
        cdef TensorBase each = wrap(array, self._backend)
        each._batch, each._level, each.version = self, level, self.version
        return each

    def detach_(self):
        """Drop this tensor's history, making it a leaf that does not require grad."""
        if self._base is not None:
            raise RuntimeError("detach_: a view cannot be detached in place; use detach()")
        self.edge, self.tracked, self._tangents = None, False, None
        self._batch = None if self._batch is None else self._batch.detach()
        return self

    def retain_grad(self):
        """Make `backward` fill in `grad` for this tensor, though it is not a leaf."""
        if not self.needs_grad():
            raise RuntimeError("retain_grad: the tensor does not require grad")
        if not self.is_leaf:
            self.edge.node.retained = {**(self.edge.node.retained or {}), self.edge.output: weakref.ref(self)}

    @property
    def retains_grad(self):
        return self.edge is not None and self.edge.output in (self.edge.node.retained or ())

    def _hooks(self, bint after_accumulating):
        """The dictionary whose values the engine calls with this tensor's gradient, or with the leaf afterwards."""
        if not self.needs_grad() or (after_accumulating and not self.is_leaf):
            raise RuntimeError(f"cannot register a hook: expected a {'leaf' if after_accumulating else 'tensor'} "
                               "that requires grad")
        cdef Node node = self.gradient_edge().node
        if after_accumulating:
            if (<AccumulateGrad>node).after_hooks is None:
                (<AccumulateGrad>node).after_hooks = {}
            return (<AccumulateGrad>node).after_hooks
        if node.hooks is None:
            node.hooks = {}
        return node.hooks.setdefault(self.edge.output, {})

    def _share(self, TensorBase source not None):
        """Take another tensor's memory and version. This is how a new tensor of a subclass gets its contents."""
        self.hold(source._array, source._backend)
        self.version, self._batch, self._level = source.version, source._batch, source._level

    def _take_history(self, TensorBase source not None):
        """Become, as far as autograd knows, the result of the op that made `source`."""
        retains = self.retains_grad
        if retains:
            del self.edge.node.retained[self.edge.output]
        self.edge, self.tracked = source.edge if source.needs_grad() else None, source.tracked
        if retains and self.tracked:
            self.retain_grad()

    def _count_change(self):
        self.count_change()

    @property
    def _is_untracked_view(self):
        return self.untracked_view


class Tensor(TensorBase):
    """An n-dimensional array that can record its history, for gradients."""

    __module__ = "microtorch"
    __array_priority__ = 1000  # so that NumPy's scalars and arrays leave `np.float64(2) * t` to us


cdef object TENSOR = Tensor


cdef extern from *:
    """
    #include <structmember.h>
    #define FIELD(tensor, name) {#name, T_OBJECT_EX, offsetof(__typeof__(*tensor), name), READONLY}
    #define show_fields(kind, t) ({ \\
            static PyMemberDef fields[] = { \\
                FIELD(t, _backend), FIELD(t, _shape), FIELD(t, dtype), FIELD(t, layout), FIELD(t, ndim)}; \\
            int failed = 0; \\
            for (size_t i = 0; i < sizeof fields / sizeof *fields && !failed; i++) { \\
                PyObject *field = PyDescr_NewMember((PyTypeObject *)kind, fields + i); \\
                failed = !field || PyObject_SetAttrString(kind, fields[i].name, field); \\
                Py_XDECREF(field); \\
            } \\
            -failed; \\
        })
    """
    int show_fields(object kind, TensorBase example) except -1

# Ops read these all the time. As slots they take the interpreter a tenth of the time that Cython's properties do.
show_fields(Tensor, TensorBase())


cpdef TensorBase wrap(array, backend):
    """A new tensor that holds this array."""
    cdef TensorBase tensor = <TensorBase>instantiate(TENSOR, ())
    tensor.hold(array, backend)
    return tensor


def describe(TensorBase tensor not None):
    """A tensor's dtype, shape and device, for error messages."""
    where = "" if tensor._backend.kind == "cpu" else f" on {tensor.device}"
    how = "" if tensor.layout is STRIDED else f"{tensor.layout.name} "
    return f"{how}{tensor.dtype._name} {tensor._shape}{where}"


def is_pytorchs(value):
    return any([str(base.__module__).partition(".")[0] == "torch" for base in type(value).__mro__])


def type_name(value):
    """A wrong argument's type, for error messages. PyTorch's have the same names as ours."""
    name = type(value).__name__
    return f"PyTorch's {name}; import microtorch in place of torch everywhere" if is_pytorchs(value) else name


def is_grad_enabled():
    """Return whether ops in this thread record their history."""
    return not this_thread.no_grad


def set_grad_mode(bint enabled):
    this_thread.no_grad = not enabled
