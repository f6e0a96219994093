"""The one cache of packed weights, and what it needs to know: who may have changed an array's memory.

An entry is stale once its tensors hold other arrays, or their memory has been written. Our own writes are noted as they
happen, through whichever view or `data`. Writes by NumPy or another library cannot be, so memory that is shared with
one counts as on loan, and for as long as it is, the entry keeps a copy to compare it with.
"""

from functools import partial

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF, PyObject
from libc.string cimport memcmp

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    Py_ssize_t references "Py_REFCNT"(PyObject* value)
    # This takes over a reference to the dtype.
    cnp.ndarray PyArray_NewFromDescr(
        type kind, cnp.dtype dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides, void* data, int flags,
        void* parent,
    )


@cython.final
cdef class Ledger:
    """What has happened to one block of memory, kept for as long as something has a claim on it."""

    cdef Py_ssize_t claims, loans, events  # an event is a write, or the start of a loan


cdef object watcher = None
cdef dict ledgers = {}  # by the id of the memory's owner
cdef Py_ssize_t watchers = 0  # while there are none, a write need not look for its ledger


cdef inline object base_of(link):
    return cnp.get_array_base(<cnp.ndarray>link) if type(link) is cnp.ndarray else getattr(link, "base", None)


cpdef owner_of(array):
    """The object at the end of a chain of views."""
    while (base := base_of(array)) is not None:
        array = base
    return array


@cython.final
@cython.no_gc_clear
cdef class Claim:
    """Keeps a ledger open: for a cache's entry, or as the `base` of an array that has been lent."""

    cdef readonly object base
    cdef object owner
    cdef Ledger ledger
    cdef bint lends

    def __dealloc__(self):
        global watchers
        if self.ledger is not None:
            self.ledger.claims, self.ledger.loans = self.ledger.claims - 1, self.ledger.loans - self.lends
            watchers -= not self.lends
            if not self.ledger.claims and ledgers is not None:
                del ledgers[id(self.owner)]


cdef Claim claim(array, bint lends):
    global watchers
    cdef Claim made = Claim.__new__(Claim)
    made.base, made.owner, made.lends = array, owner_of(array), lends
    made.ledger = ledgers.setdefault(id(made.owner), Ledger.__new__(Ledger))
    made.ledger.claims += 1
    made.ledger.loans += lends
    made.ledger.events += lends
    watchers += not lends
    return made


cdef int note_write(array) except -1:
    cdef Ledger ledger = ledgers.get(id(owner_of(array))) if watchers else None
    if ledger is not None:
        ledger.events += 1
    return 0


cdef cnp.ndarray view_under(base, cnp.ndarray array):
    """NumPy makes a view of this view refer to it, and not to the owner, so `base` lives while any of them does."""
    Py_INCREF(array.descr)
    cdef cnp.ndarray view = PyArray_NewFromDescr(
        cnp.ndarray, array.descr, array.ndim, array.shape, array.strides, array.data,
        cnp.PyArray_FLAGS(array) & cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    cnp.set_array_base(view, base)
    return view


def lend(array):
    """A view of a tensor's array, to hand to code that may write to it unseen. A GPU's memory is not tracked."""
    return view_under(claim(array, True), array) if isinstance(array, cnp.ndarray) else array.view()


def borrow(cnp.ndarray array not None):
    """A view of a user's array, for a tensor to hold."""
    cdef Claim base = Claim.__new__(Claim)
    base.base = array
    return view_under(base, array)


cdef bint is_reachable(Claim borrowed) noexcept:
    """Whether anything else refers to a borrowed array, or to the memory behind it."""
    cdef PyObject* link = <PyObject*>borrowed.base
    while link != NULL:
        if references(link) > 1 or not cnp.PyArray_Check(<object>link):
            return True
        link = cnp.PyArray_BASE(<cnp.ndarray>link)
    return False


cpdef bint is_on_loan(array) except -1:
    """Whether code that we cannot see may write to this array's memory."""
    link = array
    while (base := base_of(link)) is not None:
        link = base
        if type(link) is Claim and (<Claim>link).ledger is None and is_reachable(<Claim>link):
            return True
    cdef Ledger ledger = ledgers.get(id(link)) if ledgers else None
    return ledger is not None and ledger.loans > 0


cdef bint same_bytes(cnp.ndarray array, cnp.ndarray copy) except -1:
    if cnp.PyArray_ISONESEGMENT(array):  # and so the copy is laid out alike
        return memcmp(array.data, copy.data, cnp.PyArray_NBYTES(copy)) == 0
    return array.tobytes() == copy.tobytes()


@cython.final
cdef class Source:
    """One tensor that an entry was made from, as it was then."""

    cdef object tensor
    cdef Claim watch
    cdef Py_ssize_t events
    cdef cnp.ndarray copy  # if its memory was on loan

    def __cinit__(self, tensor):
        self.tensor, self.watch = tensor, claim(tensor._array, False)
        self.events = self.watch.ledger.events
        if is_on_loan(self.watch.base):
            self.copy = tensor._array.copy("K")

    cdef bint is_unchanged(self, tensor) except -1:
        if tensor is not self.tensor or tensor._array is not self.watch.base or self.watch.ledger.events != self.events:
            return False
        if self.copy is None:
            return True
        still_on_loan = is_on_loan(self.watch.base)
        if not same_bytes(self.watch.base, self.copy):
            return False
        if not still_on_loan:
            self.copy = None
        return True


cpdef bint are_unchanged(list sources, tensors) except -1:
    if len(sources) != len(tensors):
        return False
    for source, tensor in zip(sources, tensors):
        if tensor is not None if source is None else not (<Source?>source).is_unchanged(tensor):
            return False
    return True


def watch_caches(function):
    """At each use of an entry, call `function(tensors, is_current)`. None ends that."""
    global watcher
    watcher = function


@cython.final
cdef class WeightCache:
    """Holds one thing that is made from tensors, such as their packed form, until they change. A copy starts empty."""

    cdef tuple entry  # the key, a Source or None for each tensor, and the value

    def get(self, key, tensors, make):
        """Return what `make()` gave for this key and these tensors, of which any may be None, or else call it."""
        cdef tuple entry = self.entry
        if entry is None or entry[0] != key or not are_unchanged(entry[1], tensors):
            self.entry = entry = None  # so that the old and the new are not in memory together
            sources = [None if tensor is None else Source(tensor) for tensor in tensors]
            self.entry = entry = key, sources, make()
        if watcher is not None:
            watcher(tensors, partial(are_unchanged, entry[1], tensors))
        return entry[2]

    def __reduce__(self):
        return WeightCache, ()
