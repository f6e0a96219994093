cdef enum:
    TASKS_A_THREAD = 4  # so that a quick thread can relieve a slow one
    SHORT_TASKS_A_THREAD = 8  # for passes over memory, where one task's arrays may then fit the level 2 cache

# `worker` is below the `threads` and the `count` given to run_tasks, and no two tasks that run at once share it.
ctypedef void (*Task)(void* state, Py_ssize_t index, int worker) noexcept nogil

cdef int instruction_set() noexcept nogil
cdef Py_ssize_t cache_bytes() noexcept nogil
cdef int threads_for(double nanoseconds) noexcept nogil
cdef bint is_brief(int threads) noexcept nogil
cdef void run_tasks(Task task, void* state, Py_ssize_t count, int threads) noexcept nogil
