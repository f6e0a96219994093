"""A bounded caching allocator, for scratch space and for the arrays that ops make.

A training step asks for the same sizes again and again, and fresh pages cost more than most kernels do.
Blocks are aligned to cache lines. The GIL guards the lists. Idle blocks go back to the system when it refuses a new
one, and when they have not been used for a few seconds.
"""

import _thread
import os
import time

from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport PyObject
from libc.stdint cimport uint8_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset
from posix.stdlib cimport posix_memalign

cimport numpy as cnp

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* (*malloc)(void*, size_t) noexcept nogil
        void* (*calloc)(void*, size_t, size_t) noexcept nogil
        void* (*realloc)(void*, void*, size_t) noexcept nogil
        void (*free)(void*, void*, size_t) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        uint8_t version
        PyDataMemAllocator allocator

    object PyDataMem_SetHandler(object handler)


cdef extern from * nogil:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define prefer_huge_pages(start, size) madvise(start, size, MADV_HUGEPAGE)
    #else
    #define prefer_huge_pages(start, size)
    #endif
    #ifdef __GLIBC__  /* which keeps small blocks that are freed, until it is told not to */
    #include <malloc.h>
    #else
    #define malloc_trim(pad)
    #endif
    #ifdef __SANITIZE_ADDRESS__  /* so that rounding up and caching hide no overrun from `make sanitize` */
    #include <sanitizer/asan_interface.h>
    #else
    #define ASAN_POISON_MEMORY_REGION(start, size)
    #define ASAN_UNPOISON_MEMORY_REGION(start, size)
    #endif
    """
    void prefer_huge_pages(void* start, size_t size)
    void malloc_trim(size_t pad)
    void forbid "ASAN_POISON_MEMORY_REGION"(void* start, size_t size)
    void permit "ASAN_UNPOISON_MEMORY_REGION"(void* start, size_t size)
    int leading_zeros "__builtin_clzll"(unsigned long long value)

cdef enum:
    LINE = 64
    HUGE_PAGE = 1 << 21
    SIZE_CLASSES = 8 * 64
    UNCACHED = -1  # the class of a block that has exactly the size asked for
    CACHE_FLOOR = 16 << 20  # so little that it may stay for good
    CACHE_CEILING = 1 << 30
    IDLE_SECONDS = 3  # longer than a training step, and long enough that refilling the cache costs a tenth of it

cdef struct Header:  # sits in the cache line before a block's data
    Header* next_free
    size_t size
    int size_class
    long freed_at  # by `seconds`

cdef Header* free_blocks[SIZE_CLASSES]
cdef size_t in_use = 0, most_in_use = 0, cached = 0
cdef long seconds = 0  # counted by the sweeper
cdef bint sweeping = False


cdef void trim(size_t allowed) noexcept:
    """Give cached blocks back to the system, largest first, until no more than `allowed` bytes remain."""
    global cached
    cdef Header* block
    cdef int size_class = SIZE_CLASSES - 1
    while cached > allowed:
        block = free_blocks[size_class]
        if block == NULL:
            size_class -= 1
            continue
        free_blocks[size_class] = block.next_free
        cached -= block.size
        free(block)


cdef void free_idle_blocks() noexcept:
    global cached
    cdef Header** link
    cdef Header* block
    cdef size_t before = cached
    cdef int size_class
    for size_class in range(SIZE_CLASSES):
        link = &free_blocks[size_class]
        while link[0] != NULL and seconds - link[0].freed_at < IDLE_SECONDS:  # the latest come first
            link = &link[0].next_free
        while link[0] != NULL:
            block, link[0] = link[0], link[0].next_free
            cached -= block.size
            free(block)
    if cached < before:
        malloc_trim(0)


def _sweep():
    """Runs in a thread for as long as the cache is large, since a program may never call us again."""
    global seconds, sweeping
    while cached > CACHE_FLOOR:
        time.sleep(1)
        seconds += 1
        free_idle_blocks()
    sweeping = False


cdef void start_sweeping() noexcept:
    global sweeping
    cdef PyObject* kind
    cdef PyObject* error
    cdef PyObject* traceback
    sweeping = True
    PyErr_Fetch(&kind, &error, &traceback)  # arrays are also freed while an exception is on its way
    try:
        _thread.start_new_thread(_sweep, ())  # `threading` would run Python code in the midst of freeing an array
    except Exception:  # the system is short of memory or of threads, or Python is shutting down
        trim(CACHE_FLOOR)
        sweeping = False
    PyErr_Restore(kind, error, traceback)


def _forget_the_sweeper():
    global sweeping
    sweeping = False


os.register_at_fork(after_in_child=_forget_the_sweeper)


cdef Header* new_block(size_t size, int size_class) noexcept:
    cdef Header* block
    cdef bint huge = size >= 2 * HUGE_PAGE and size_class != UNCACHED
    if posix_memalign(<void**>&block, HUGE_PAGE if huge else LINE, size + LINE):
        return NULL
    if huge:
        prefer_huge_pages(block, size)
    block.size, block.size_class = size, size_class
    return block


cdef char* take(size_t asked) noexcept:
    global in_use, most_in_use, cached
    if asked >> 62:
        return NULL
    # Eight classes to each doubling, so that rounding up wastes an eighth at most.
    cdef size_t size = max(asked, <size_t>LINE) - 1
    cdef int shift = 60 - leading_zeros(size)
    cdef int size_class = 8 * shift + ((size >> shift) & 7)
    size = ((size >> shift) + 1) << shift
    cdef Header* block = free_blocks[size_class]
    if block != NULL:
        free_blocks[size_class] = block.next_free
        cached -= size
    else:
        # Growing may take the total a quarter past the most that was ever needed at once, and no further.
        trim(max(most_in_use, in_use + size) // 4 * 5 + CACHE_FLOOR - in_use - size)
        block = new_block(size, size_class)
        if block == NULL:
            trim(0)
            block = new_block(asked, UNCACHED)
        if block == NULL:
            return NULL
    in_use += block.size
    most_in_use = max(most_in_use, in_use)
    forbid(block + 1, LINE - sizeof(Header) + block.size)
    permit(<char*>block + LINE, asked)
    return <char*>block + LINE


cdef char* allocate(size_t size) except NULL:
    cdef char* data = take(size)
    if data == NULL:
        raise MemoryError(f"unable to allocate {size} bytes of working space")
    return data


cdef void release(void* data) noexcept:
    global in_use, cached
    if data == NULL:
        return
    cdef Header* block = <Header*>(<char*>data - LINE)
    forbid(data, block.size)
    in_use -= block.size
    if block.size_class == UNCACHED or cached + block.size > CACHE_CEILING:
        free(block)
        return
    block.next_free, block.freed_at = free_blocks[block.size_class], seconds
    free_blocks[block.size_class] = block
    cached += block.size
    if cached > CACHE_FLOOR and not sweeping:
        start_sweeping()


cdef void* array_malloc(void* _context, size_t size) noexcept with gil:
    return take(size)


cdef void* array_calloc(void* _context, size_t count, size_t itemsize) noexcept with gil:
    cdef char* data = take(count * itemsize)
    if data != NULL:
        memset(data, 0, count * itemsize)
    return data


cdef void* array_realloc(void* _context, void* old, size_t size) noexcept with gil:
    cdef char* data = take(size)
    if data != NULL and old != NULL:
        size = min(size, (<Header*>(<char*>old - LINE)).size)
        permit(old, size)
        memcpy(data, old, size)
        release(old)
    return data


cdef void array_free(void* _context, void* data, size_t _size) noexcept with gil:
    release(data)


cdef PyDataMem_Handler handler
memcpy(handler.name, b"microtorch", 10)
handler.version = 1
handler.allocator.malloc = array_malloc
handler.allocator.calloc = array_calloc
handler.allocator.realloc = array_realloc
handler.allocator.free = array_free


def use_for_arrays():
    """Make NumPy allocate from the cache, in the current `contextvars` context only."""
    PyDataMem_SetHandler(PyCapsule_New(&handler, "mem_handler", NULL))


def usage():
    """Return the bytes in use, the most in use since the last call, and the bytes cached."""
    global most_in_use
    figures = in_use, most_in_use, cached
    most_in_use = in_use
    trim(in_use // 4 + CACHE_FLOOR)
    return figures
