/* What loops of unknown length need: to be interrupted, and memory for a tape that grows. */

enum { STEPS_BETWEEN_POLLS = 1 << 20 }; /* in rough nanoseconds */

static i64 poll_signals(Call *call) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    f64 now = time.tv_sec + 1e-9 * time.tv_nsec;
    if (!call->polled) call->polled = now;
    if (now - call->polled > 0.05) { /* taking Python's lock can mean waiting for another thread */
        call->polled = now;
        take_lock(call);
        if (PyErr_CheckSignals() < 0) stop(call, RAISED);
        release_lock(call);
    }
    return STEPS_BETWEEN_POLLS;
}

static int has_room(f64 bytes) { return bytes < 0x1p26 || bytes < 0.75 * sysconf(_SC_PAGE_SIZE) * sysconf(_SC_PHYS_PAGES); }

static void *enlarge(Call *call, void *data, f64 used, f64 wanted) {
    void *larger = allocate(call, wanted);
    if (larger) memcpy(larger, data, (size_t)used), release(call, data);
    return larger;
}

static char *more_pile(Call *call, Pile *pile, i64 bytes) {
    pile->total += pile->left = most(bytes, least(most(pile->total, 1 << 16), 1 << 26));
    if (!has_room(pile->total)) leave_to_numpy(call);
    return allocate(call, pile->left);
}
