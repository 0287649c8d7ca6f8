/* A call, and its memory. Freed blocks are kept for later calls, which then need not fault their pages in. */

typedef struct Header { struct Header *next, *previous; size_t bytes; void *start; int idle_calls; } Header;
typedef struct Workspace { struct Workspace *next; Header *spare; } Workspace;

enum { DONE, MISMATCH, LEFT_TO_NUMPY, RAISED };
enum { MOST_IDLE_CALLS = 256, MOST_KEPT_BYTES = 1 << 29, HUGE_PAGE_BYTES = 1 << 21 };

struct Call {
    jmp_buf exit;
    PyThreadState *released; /* NULL while the call holds Python's lock */
    PyObject **leaves, *results, *constants, *callbacks, *copies, *handed, *returned;
    Py_ssize_t leaf_count, taken;
    Workspace *workspace;
    Header *used;
    f64 polled; /* when it last looked for a signal */
    int frugal, reuses, most_threads;
};

static Workspace *idle_workspaces; /* guarded by Python's lock */

static _Noreturn void stop(Call *call, int status) { _longjmp(call->exit, status); }
static void leave_to_numpy(Call *call) { stop(call, LEFT_TO_NUMPY); }

static void link_block(Header **list, Header *block) {
    block->previous = NULL, block->next = *list;
    if (*list) (*list)->previous = block;
    *list = block;
}

static void unlink_block(Header **list, Header *block) {
    *(block->previous ? &block->previous->next : list) = block->next;
    if (block->next) block->next->previous = block->previous;
}

static Header *new_block(size_t bytes) {
    char *start = PyMem_RawMalloc(bytes + 128); /* which tracemalloc sees */
    if (!start) return NULL;
    char *data = start + 128 - (uintptr_t)start % 64;
#ifdef MADV_HUGEPAGE
    if (bytes >= 2 * HUGE_PAGE_BYTES) madvise(data + (4096 - (uintptr_t)data % 4096), bytes - 4096, MADV_HUGEPAGE);
#endif
#ifdef __SANITIZE_ADDRESS__
    void __asan_poison_memory_region(const volatile void *, size_t);
    __asan_poison_memory_region(data + bytes, start + 128 - data);
#endif
    Header *block = (Header *)data - 1;
    block->bytes = bytes, block->start = start;
    return block;
}

static void *allocate(Call *call, f64 wanted) {
    if (!(wanted >= 0 && wanted < 0x1p48)) leave_to_numpy(call);
    Header **spare = &call->workspace->spare, *best = NULL, *largest = NULL;
    for (Header *block = call->reuses ? *spare : NULL; block; block = block->next) {
        if (block->bytes >= wanted && (!best || block->bytes < best->bytes)) best = block;
        if (!largest || block->bytes > largest->bytes) largest = block;
    }
    if (largest) unlink_block(spare, best ? best : largest);
    if (largest && !best) PyMem_RawFree(largest->start);
    if (!best && !(best = new_block((size_t)wanted))) leave_to_numpy(call);
    if (best->bytes <= 4 * wanted + HUGE_PAGE_BYTES) best->idle_calls = 0; /* else a small call would keep it for ever */
    link_block(&call->used, best);
    return best + 1;
}

static void release(Call *call, void *data) {
    Header *block = (Header *)data - 1;
    unlink_block(&call->used, block);
    if (!call->reuses || block->bytes > MOST_KEPT_BYTES) PyMem_RawFree(block->start);
    else link_block(&call->workspace->spare, block);
}

static Workspace *take_workspace(void) {
    Workspace *found = idle_workspaces;
    if (found) idle_workspaces = found->next;
    return found ? found : calloc(1, sizeof(Workspace));
}

static void return_workspace(Call *call) {
    while (call->used) release(call, call->used + 1);
    Workspace *workspace = call->workspace;
    for (Header *block = workspace->spare, *next; block; block = next) {
        next = block->next;
        if (++block->idle_calls > MOST_IDLE_CALLS) unlink_block(&workspace->spare, block), PyMem_RawFree(block->start);
    }
    workspace->next = idle_workspaces, idle_workspaces = workspace;
}

/* A loop under a memory budget keeps a stack of its carries. Generated code holds the top as an integer. */

typedef struct { i64 below, step, depth; } Checkpoint;

static i64 keep(Call *call, i64 checkpoints, i64 step, int count, const Span *spans) {
    i64 bytes = sizeof(Checkpoint);
    for (int i = 0; i < count; i++) bytes += spans[i].bytes;
    Checkpoint *below = (Checkpoint *)(intptr_t)checkpoints, *top = (Checkpoint *)allocate(call, bytes);
    if (!top) return 0;
    top->below = checkpoints, top->step = step, top->depth = below ? below->depth + 1 : 1;
    char *data = (char *)(top + 1);
    for (int i = 0; i < count; data += spans[i++].bytes) memcpy(data, spans[i].start, spans[i].bytes);
    return (intptr_t)top;
}

static i64 restore(i64 checkpoints, int count, const Span *spans) {
    Checkpoint *top = (Checkpoint *)(intptr_t)checkpoints;
    char *data = (char *)(top + 1);
    for (int i = 0; i < count; data += spans[i++].bytes) memcpy(spans[i].start, data, spans[i].bytes);
    return top->step;
}

static i64 drop(Call *call, i64 checkpoints) {
    Checkpoint *top = (Checkpoint *)(intptr_t)checkpoints;
    i64 below = top->below;
    release(call, top);
    return below;
}

/* The binomial schedule, as in the NumPy form's `_reach` and `_next_stop`. */
static f64 reach(i64 slots, i64 repeats, f64 ratio) {
    f64 total = 0, ways = 1;
    for (i64 used = 0; used <= slots && ways > 0; used++) {
        total += (1 + floor(ratio * (slots - used))) * ways;
        ways = rint(ways * (used + repeats) / (used + 1));
    }
    return total;
}

static i64 next_stop(i64 start, i64 end, i64 slots, f64 ratio, i64 checkpoints) {
    i64 free_slots = most(slots - ((Checkpoint *)(intptr_t)checkpoints)->depth, 0), steps = end - start, repeats = 1;
    if (steps <= reach(free_slots, 0, ratio)) return end;
    if (free_slots <= 1) return end - 1;
    while (reach(free_slots, repeats, ratio) < steps) repeats++;
    f64 advance = fmin(reach(free_slots, repeats - 1, ratio), steps - reach(free_slots - 1, repeats - 1, ratio));
    return start + (i64)fmax(1, advance);
}
