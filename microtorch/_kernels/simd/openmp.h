/* What the OpenMP runtime may use, and whether it can have the threads that it will ask for. */
#ifdef _OPENMP
#include <ctype.h>
#include <omp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#define OPENMP_VERSION _OPENMP

/* The cores that OMP_PROC_BIND or OMP_PLACES gives a team, or 0 if threads are not bound. Binding pins the calling
 * thread to the first place, so its own affinity no longer tells how many there are. */
static int bound_cores(void) {
    int places = omp_get_proc_bind() == omp_proc_bind_false ? 0 : omp_get_num_places(), cores = 0;
    if (omp_get_proc_bind() == 2 && places) places = 1; /* "primary", which older headers call "master" */
    for (int place = 0; place < places; place++) cores += omp_get_place_num_procs(place);
    return cores < omp_get_num_procs() ? cores : omp_get_num_procs(); /* places may overlap */
}

/* OMP_STACKSIZE in bytes, or 0. It is a number and a unit, which is K unless given. */
static size_t asked_stack_bytes(void) {
    const char *text = getenv("OMP_STACKSIZE") ? getenv("OMP_STACKSIZE") : getenv("GOMP_STACKSIZE"), *units = "bkmg";
    if (!text) return 0;
    char *unit;
    size_t size = strtoull(text, &unit, 10);
    while (isspace(*unit)) unit++;
    const char *found = strchr(units, *unit ? tolower(*unit) : 'k');
    return found ? size << 10 * (found - units) : 0;
}

static void *pass_gate(void *gate) {
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

/* Whether the calling thread can lead a team of this size. OpenMP ends the process when it cannot start a thread,
 * so before a team grows, the extra threads are tried here. Each thread that leads has a team of its own. */
static int can_lead(int size) {
    static __thread int led = 1;
    if (size > led) {
        pthread_t threads[size - led];
        pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER; /* keeps them all alive at once */
        pthread_attr_t options;
        int started = 0;
        pthread_attr_init(&options);
        if (asked_stack_bytes()) pthread_attr_setstacksize(&options, asked_stack_bytes());
        pthread_mutex_lock(&gate);
        while (led + started < size && !pthread_create(threads + started, &options, pass_gate, &gate)) started++;
        pthread_mutex_unlock(&gate);
        for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);
        pthread_attr_destroy(&options);
        if (led + started < size) return 0;
    }
    led = size;
    return 1;
}

#else
#define OPENMP_VERSION 0
static int bound_cores(void) { return 0; }
static int can_lead(int size) { return size == 1; }
#endif
