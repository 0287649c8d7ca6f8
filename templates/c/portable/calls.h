/* A call takes its memory as a stack of blocks: from the caller's workspace, or from malloc if there is none. */
typedef struct Header { struct Header *below, *next_free; size_t bytes; int is_free; } Header;
typedef struct { char *next; size_t left; Header *top, *free; int is_full; } Call;

/* With its header */
static f64 block_bytes(f64 bytes) { return 32 * (1 + ceil(fmax(bytes, 0) / 32)); }

static void *allocate(Call *call, f64 wanted) {
    const size_t bytes = block_bytes(wanted) < (f64)(SIZE_MAX / 4) ? (size_t)block_bytes(wanted) : 0;
    Header **link = &call->free, *block;
    while (*link && (*link)->bytes != bytes) link = &(*link)->next_free;
    if (*link) {
        block = *link, *link = block->next_free;
    } else {
        block = (Header *)(!bytes ? NULL : !call->next ? malloc(bytes) : bytes <= call->left ? call->next : NULL);
        if (!block) return call->is_full = 1, (void *)NULL;
        if (call->next) call->next += bytes, call->left -= bytes;
        block->below = call->top, block->bytes = bytes, call->top = block;
    }
    block->is_free = 0;
    return (char *)block + 32;
}

static void pop_block(Call *call) {
    Header *block = call->top;
    call->top = block->below;
    if (call->next) call->next -= block->bytes, call->left += block->bytes;
    else free(block);
}

static void release(Call *call, void *data) {
    Header *block = (Header *)(void *)((char *)data - 32);
    block->is_free = 1, block->next_free = call->free, call->free = block;
    while (call->top && call->top->is_free) {
        Header **link = &call->free;
        while (*link != call->top) link = &(*link)->next_free;
        *link = call->top->next_free;
        pop_block(call);
    }
}

static Call begin_call(void *workspace, size_t bytes) {
    const size_t gap = (32 - (uintptr_t)workspace % 32) % 32, skipped = gap < bytes ? gap : bytes;
    Call call = {workspace ? (char *)workspace + skipped : NULL, bytes - skipped, NULL, NULL, 0};
    return call;
}

static int end_call(Call *call, int status) {
    while (call->top) pop_block(call);
    return status;
}

static size_t whole_bytes(f64 bytes) { return bytes < (f64)(SIZE_MAX / 4) ? (size_t)bytes + 32 : SIZE_MAX; }

#if !defined(MODEL__THREADS)
#define THREADS 1
#elif !defined(_OPENMP)
#error "MODEL__THREADS needs OpenMP: add -fopenmp"
#else
#define THREADS (MODEL__THREADS)
#endif

/* A loop of `size` in blocks of `step`, which tasks share. With `alternates`, neighbouring tasks must take turns. */
typedef struct { i64 size, step, grain, sums_grain, most_tasks, alternates, scratch_bytes, sums_bytes; } Blocks;

static i64 task_count(const Blocks *blocks) {
    const i64 count = (most(blocks->size, 0) + blocks->step - 1) / blocks->step;
    return most(least(least(count / blocks->grain, most(count / blocks->sums_grain, 2)), blocks->most_tasks), 1);
}

static f64 region_bytes(const Blocks *blocks) {
    return (f64)THREADS * (f64)in_lines((f64)blocks->scratch_bytes) + (f64)task_count(blocks) * (f64)blocks->sums_bytes;
}

/* Each task has sums of its own, which are added in order. So the bits do not depend on the number of threads. */
static int in_blocks(Call *call, Block *block, const Word *given, const Blocks *blocks, int sum_count, const Sum *sums) {
    const i64 tasks = task_count(blocks), step = blocks->step, room = in_lines((f64)blocks->scratch_bytes);
    const i64 length = (most(blocks->size, 0) + tasks * step - 1) / (tasks * step) * step, turns = 1 + blocks->alternates;
    char *scratch = (char *)allocate(call, region_bytes(blocks));
    if (!scratch) return MODEL__NO_ROOM;
    char *partial = (char *)memset(scratch + THREADS * room, 0, (size_t)(tasks * blocks->sums_bytes));
    int bad = 0;
    for (i64 turn = 0; turn < turns; turn++) {
#ifdef MODEL__THREADS
#pragma omp parallel for num_threads(THREADS) reduction(| : bad) if (tasks > 1)
#endif
        for (i64 thread = 0; thread < THREADS; thread++) for (i64 task = turn + thread * turns; task < tasks; task += THREADS * turns) {
            const i64 end = least((task + 1) * length, blocks->size);
            for (i64 first = task * length; first < end; first += step)
                bad |= block(given, first, least(first + step, end), scratch + thread * room, partial + task * blocks->sums_bytes);
        }
    }
    for (int s = 0; s < sum_count; s++) for (i64 i = 0; i < sums[s].count; i++) {
        const int single = sums[s].item_bytes == 4;
        f64 total = !sums[s].adding ? 0 : single ? ((f32 *)sums[s].target)[i] : ((f64 *)sums[s].target)[i];
        for (i64 task = 0; task < tasks; task++) {
            const void *own = partial + task * blocks->sums_bytes + sums[s].offset;
            total += single ? ((const f32 *)own)[i] : ((const f64 *)own)[i];
        }
        if (single) ((f32 *)sums[s].target)[i] = (f32)total;
        else ((f64 *)sums[s].target)[i] = total;
    }
    release(call, scratch);
    return bad ? MODEL__BAD_INDEX : MODEL__OK;
}
