"""Values that `compile` has left uncomputed, since a backward pass can work them out again from other arrays.

Each is computed after all if it is asked for, or just before one of those arrays might change.
"""

import os
from _thread import RLock

cimport cython

from microtorch.core.caching cimport owner_of


cdef dict debts = {}  # by the id of a memory's owner: the addresses of the debts that rely on it
cdef object paying = RLock()


@cython.no_gc  # it holds only arrays, and must not be cleared while it is listed
cdef class Debt:
    def __dealloc__(self):
        for owner in self.owners if self.owners is not None and debts is not None else ():
            (<set>debts[owner]).discard(<size_t><void*>self)
            if not debts[owner]:
                del debts[owner]

    cdef int rely_on(self, array) except -1:
        """The subclass keeps the array alive."""
        owner, self.owners = id(owner_of(array)), self.owners or []
        if owner not in self.owners:
            self.owners.append(owner)
            debts.setdefault(owner, set()).add(<size_t><void*>self)
        return 0

    cdef object compute(self):
        raise NotImplementedError

    cdef object pay(self):
        with paying:
            if self.array is None:
                self.array = self.compute()
        return self.array


cdef int pay_debts_on(array) except -1:
    """Call it before an array's memory is written, or handed to code that might write to it."""
    cdef size_t address
    if debts:
        due = []
        for address in debts.get(id(owner_of(array)), ()):
            due.append(<Debt><void*>address)
        for debt in due:
            (<Debt>debt).pay()
    return 0


def _renew_lock():
    global paying
    paying = RLock()


os.register_at_fork(after_in_child=_renew_lock)
