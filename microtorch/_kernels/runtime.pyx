"""The instruction set and the threads that every kernel runs on."""

import math
import os

from cython.parallel cimport prange
from libc.stdint cimport uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from "simd/cpu.h" nogil:
    const char* BASELINE_NAME
    const uint64_t FLUSH_DENORMALS
    int count_instruction_sets()
    long level2_cache_bytes()
    uint64_t get_float_control()
    void set_float_control(uint64_t bits)

cdef extern from "instruction_sets.h" nogil:
    const char* BUILT_FOR

cdef extern from "simd/openmp.h" nogil:
    const int OPENMP_VERSION
    int bound_cores()
    bint can_lead(int size)


cdef extern from * nogil:
    void* on_stack "__builtin_alloca"(size_t size)
    const int RELAXED "__ATOMIC_RELAXED"
    Py_ssize_t peek "__atomic_load_n"(Py_ssize_t* place, int order)
    Py_ssize_t fetch_and_add "__atomic_fetch_add"(Py_ssize_t* place, Py_ssize_t amount, int order)

cdef enum:
    MOST_THREADS = 1024
    WORTH_THREADS = 10000  # nanoseconds of work: a few times the cost of starting and joining a team

cdef struct Share:
    Py_ssize_t next, end
    char apart[48]  # each on a cache line of its own

cdef struct Team:
    Task task
    void* state
    Share* shares
    int size
    uint64_t control  # the caller's floating-point mode
    double caller_worked  # seconds

cdef tuple SET_NAMES = (BASELINE_NAME.decode(), "avx2", "avx512")
cdef str only_built = BUILT_FOR.decode()  # empty unless the build left the others out
INSTRUCTION_SETS = tuple([name for name in SET_NAMES[:count_instruction_sets()] if only_built in ("", name)])
OPENMP = OPENMP_VERSION

cdef int chosen_set = 0
cdef int thread_count = 1, core_count = 1
cdef Py_ssize_t level2 = level2_cache_bytes()
cdef bint serial_only = OPENMP_VERSION == 0
cdef double lost = 0, lost_at = 0  # seconds recently spent on stalled threads, and when that was counted


cdef int instruction_set() noexcept nogil:
    return chosen_set


cdef Py_ssize_t cache_bytes() noexcept nogil:
    return level2


cdef int threads_for(double nanoseconds) noexcept nogil:
    """How many threads to use for work that takes one thread about this long.

    The answer is one or all, because libgomp ends and restarts threads whenever a team changes size.
    """
    return 1 if serial_only or nanoseconds < WORTH_THREADS else thread_count


cdef bint is_brief(int threads) noexcept nogil:
    """Whether this answer of `threads_for` shows that the work is not worth giving up the GIL for."""
    return threads == 1 and thread_count > 1 and not serial_only


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef void count_stall(double started, double worked, double joined) noexcept nogil:
    """Stop using threads for a while if they keep us waiting, as they do when another program has their cores.

    A thread that has lost its core stalls the team for a whole time slice, which is many times a kernel's own time.
    Stalls may take a fifth of the time, and 20 ms beyond that. Past it, `lost_at` moves into the future.
    """
    global lost, lost_at
    cdef double stall = joined - started - worked  # a team waits for its members as it starts, and as it ends
    if stall > 5e-4 and stall > 2 * worked:
        lost = max(0.0, lost - max(0.0, joined - lost_at) / 5) + stall
        lost_at = joined + (min(0.25, 25 * stall) if lost > 0.02 else 0)
        lost = min(lost, 0.025)


cdef void work(Team* team, int worker) noexcept nogil:
    """Do this worker's share, then whatever is left of the others'.

    A share of its own keeps the same part of an array in the same core's cache from one kernel to the next.
    """
    cdef int turn
    cdef Py_ssize_t index
    cdef Share* share
    cdef double started = now() if worker == 0 else 0
    if get_float_control() != team.control:
        set_float_control(team.control)
    for turn in range(team.size):
        share = &team.shares[(worker + turn) % team.size]
        while peek(&share.next, RELAXED) < share.end:
            index = fetch_and_add(&share.next, 1, RELAXED)
            if index < share.end:
                team.task(team.state, index, worker)
    if worker == 0:
        team.caller_worked = now() - started


cdef void run_tasks(Task task, void* state, Py_ssize_t count, int threads) noexcept nogil:
    """Call `task` for each index below `count`: our one parallel loop."""
    global lost_at
    cdef Py_ssize_t index
    cdef int size = 1 if serial_only or count <= 1 else min(threads, core_count)
    cdef double started = now() if size > 1 else 0
    if size > 1 and started >= lost_at and not can_lead(size):
        lost_at = started + 1  # the system is short of memory or of threads, so try again in a second
    if size == 1 or started < lost_at:
        for index in range(count):
            task(state, index, 0)
        return
    cdef int worker, busy = min(size, count)  # the rest stay idle, so they need no working space
    cdef Share* shares = <Share*>on_stack(busy * sizeof(Share))
    cdef Team team = Team(task, state, shares, busy, get_float_control(), 0)
    for worker in range(busy):
        shares[worker].next = (count * worker + busy - 1) // busy
        shares[worker].end = (count * (worker + 1) + busy - 1) // busy
    for worker in prange(size, schedule="static", num_threads=size):
        if worker < busy:
            work(&team, worker)
    count_stall(started, team.caller_worked, now())


def set_num_threads(int count, /):
    """Set how many threads the CPU kernels use. Results are the same, bit for bit, at any count.

    Work is divided that many ways, but no more threads run than the process has cores.
    """
    global thread_count, core_count
    if not 1 <= count <= MOST_THREADS:
        raise RuntimeError(f"set_num_threads: expected 1 to {<int>MOST_THREADS} threads, got {count}")
    thread_count, core_count = count, usable_cores()


def get_num_threads():
    """Return how many threads the CPU kernels use."""
    return 1 if serial_only else thread_count


def set_flush_denormal(bint mode, /):
    """Treat denormal numbers as zero in this thread and the kernels that it starts. Return whether that is possible."""
    cdef uint64_t control = get_float_control()
    set_float_control(control | FLUSH_DENORMALS if mode else control & ~FLUSH_DENORMALS)
    return FLUSH_DENORMALS != 0


def get_instruction_set():
    return SET_NAMES[chosen_set]


def set_instruction_set(name):
    global chosen_set
    if only_built and name not in INSTRUCTION_SETS:
        raise RuntimeError(
            f"microtorch was built for {only_built} alone, which this processor lacks or MICROTORCH_ISA rules out. "
            "`make build` adds the other instruction sets"
        )
    if name not in INSTRUCTION_SETS:
        raise RuntimeError(f"MICROTORCH_ISA: this processor runs {', '.join(INSTRUCTION_SETS)}, not {name!r}")
    chosen_set = SET_NAMES.index(name)


def _words(path):
    with open(path) as file:
        return file.read().split()


def cgroup_cores(root="/sys/fs/cgroup"):
    """The container's CPU quota in whole cores, under either version of cgroups; None if there is none."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if os.access(f"{root}/{files[0]}", os.R_OK):
            quota, period = [word for name in files for word in _words(f"{root}/{name}")]
            return math.ceil(int(quota) / int(period)) if quota.isdigit() else None
    return None


cdef int usable_cores() except -1:
    if bound_cores() and not serial_only:
        return bound_cores()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_thread_count():
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdigit() and int(asked) > 0:
        return min(int(asked), <int>MOST_THREADS)
    cores = usable_cores()
    return min(cores, cgroup_cores() or cores, <int>MOST_THREADS)


def _go_serial():
    # libgomp waits for ever on threads that a fork left behind, and any library in the parent may have started them.
    global serial_only
    serial_only = True


if not os.environ.get("OMP_NUM_THREADS", "").strip():
    os.unsetenv("OMP_NUM_THREADS")  # LLVM's OpenMP aborts the process if it is set but blank
set_instruction_set(os.environ.get("MICROTORCH_ISA") or only_built or SET_NAMES[count_instruction_sets() - 1])
set_num_threads(default_thread_count())
os.register_at_fork(after_in_child=_go_serial)
