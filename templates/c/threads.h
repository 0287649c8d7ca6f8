/* One pool of threads for the process. How work is divided never depends on who does it, so neither do the bits. */

typedef void Task(void *job, i64 task, int thread);
enum { MOST_THREADS = 64, SPIN_NANOSECONDS = 300000 };

static struct {
    struct { _Alignas(64) atomic_llong next; i64 end; } shares[MOST_THREADS];
    _Alignas(64) atomic_uint round;
    atomic_int open, resting;
    Task *task;
    void *job;
    int sharing;
    _Alignas(64) atomic_int working;
    _Alignas(64) atomic_int busy, sleepers, size;
    int started;
    long quota; /* in cores, or 0 */
    pthread_mutex_t lock;
    pthread_cond_t wake;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

/* A forked child has none of its parent's threads. */
static void forget_threads(void) {
    pool.open = pool.working = pool.busy = pool.sleepers = pool.size = pool.started = 0;
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.wake, NULL);
}

static PyObject *set_quota(PyObject *module, PyObject *cores) {
    pool.quota = PyLong_AsLong(cores);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int thread_count(void) {
    if (pool.size) return pool.size;
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
#endif
    if (pool.quota > 0) cores = least(cores, pool.quota);
    const char *text = getenv("OMP_NUM_THREADS");
    long asked = text ? strtol(text, NULL, 10) : 0;
    pool.size = most(1, least(asked > 0 ? asked : cores, MOST_THREADS));
    return pool.size;
}

static void pause_briefly(unsigned turns) {
    if (turns % 256 == 255) sched_yield(); /* in case the cores are oversubscribed */
#if defined(__x86_64__)
    else __asm__ volatile("pause" ::: "memory");
#elif defined(__aarch64__)
    else __asm__ volatile("yield" ::: "memory");
#endif
}

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (i64)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* A thread does its own share, whose data it is likely to have in cache, and then helps with the others. */
static void work(int thread) {
    for (int i = 0; i < pool.sharing; i++) {
        int owner = (thread + i) % pool.sharing;
        for (i64 task; pool.shares[owner].next < pool.shares[owner].end;) {
            if ((task = pool.shares[owner].next++) < pool.shares[owner].end) pool.task(pool.job, task, thread);
        }
    }
}

static void await_round(unsigned seen) {
    i64 deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned turns = 0; pool.round == seen && !pool.resting; turns++) {
        pause_briefly(turns);
        if (turns % 256 == 255 && nanoseconds() > deadline) break;
    }
    if (pool.round != seen) return;
    pthread_mutex_lock(&pool.lock);
    pool.sleepers++;
    while (pool.round == seen) pthread_cond_wait(&pool.wake, &pool.lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.lock);
}

static void *worker(void *number) {
    for (int thread = (int)(intptr_t)number;;) {
        unsigned seen = pool.round;
        pool.working++;
        if (pool.open && thread < pool.sharing) work(thread);
        pool.working--;
        await_round(seen);
    }
    return NULL;
}

static void start_threads(int count) {
    sigset_t all, old;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old); /* signals are for Python's main thread */
    for (pthread_t id; pool.started + 1 < count; pool.started++) {
        if (pthread_create(&id, NULL, worker, (void *)(intptr_t)(pool.started + 1)) == 0) pthread_detach(id);
    }
    pthread_sigmask(SIG_SETMASK, &old, NULL);
}

/* Before someone else's threads need the cores. */
static void rest_threads(void) { pool.resting = 1; }

static void run_tasks(Task *task, void *job, i64 tasks, int threads) {
    if (threads < 2 || atomic_exchange(&pool.busy, 1)) { /* another call has the pool */
        for (i64 i = 0; i < tasks; i++) task(job, i, 0);
        return;
    }
    if (pool.started + 1 < threads) start_threads(threads);
    pool.task = task, pool.job = job, pool.sharing = threads;
    for (int i = 0; i < threads; i++) {
        atomic_store_explicit(&pool.shares[i].next, tasks * i / threads, memory_order_relaxed);
        pool.shares[i].end = tasks * (i + 1) / threads;
    }
    atomic_store_explicit(&pool.resting, 0, memory_order_relaxed);
    atomic_store_explicit(&pool.open, 1, memory_order_release);
    pool.round++;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    work(0);
    pool.open = 0;
    for (unsigned turns = 0; pool.working; turns++) pause_briefly(turns);
    atomic_store_explicit(&pool.busy, 0, memory_order_release);
}

typedef struct {
    Block *block;
    const Word *given;
    Blocks blocks;
    const Sum *sums;
    int sum_count, parity;
    i64 task_length, thread_bytes;
    char *scratch, *partial;
    atomic_int bad;
} Region;

enum { RUN_OF_BLOCKS = 16, SMALL_SUM = 64 };

#define DEFINE_SUMS(T)                                                                                    \
    static void add_##T(T *total, const T *x, i64 count) {                                                \
        i64 i = 0;                                                                                        \
        for (; i + WIDTH_##T <= count; i += WIDTH_##T)                                                    \
            store_##T(total + i, WIDTH_##T, load_##T(total + i, WIDTH_##T) + load_##T(x + i, WIDTH_##T)); \
        for (; i < count; i++) total[i] += x[i];                                                          \
    }                                                                                                     \
    /* Moves a run's sum into the total, and leaves what rounding took for the next run to start from. */ \
    static void bank_##T(T *total, T *run, i64 count, int last) {                                         \
        for (i64 i = 0; i < count; i++) {                                                                 \
            T sum = total[i] + run[i], taken = sum - total[i];                                            \
            T error = (total[i] - (sum - taken)) + (run[i] - taken);                                      \
            total[i] = sum, run[i] = last ? sum : error - error == 0 ? error : 0;                         \
        }                                                                                                 \
    }
DEFINE_SUMS(f64)
DEFINE_SUMS(f32)

static void add_sum(const Sum *sum, void *total, const void *x) {
    if (sum->item_bytes == 8) add_f64(total, x, sum->count);
    else add_f32(total, x, sum->count);
}

/* So that a sum over many blocks is as accurate as a pairwise one. NumPy does not add long rows pairwise either. */
static void bank_sums(const Region *region, f64 (*totals)[SMALL_SUM], char *partial, int last) {
    for (const Sum *sum = region->sums; sum < region->sums + region->sum_count; sum++, totals++) {
        void *run = partial + sum->offset;
        if (sum->count <= SMALL_SUM && sum->item_bytes == 8) bank_f64(*totals, run, sum->count, last);
        else if (sum->count <= SMALL_SUM) bank_f32((f32 *)*totals, run, sum->count, last);
    }
}

static void region_task(void *job, i64 task, int thread) {
    Region *region = job;
    if (region->blocks.alternates) task = 2 * task + region->parity;
    char *scratch = region->scratch + thread * region->thread_bytes;
    char *partial = memset(region->partial + task * region->blocks.sums_bytes, 0, region->blocks.sums_bytes);
    i64 step = region->blocks.step, end = least((task + 1) * region->task_length, region->blocks.size), done = 0;
    int banks = region->sum_count && region->task_length > RUN_OF_BLOCKS * step;
    f64 totals[banks ? region->sum_count : 1][SMALL_SUM];
    if (banks) memset(totals, 0, sizeof totals);
    for (i64 first = task * region->task_length; first < end; first += step) {
        if (region->block(region->given, first, least(first + step, end), scratch, partial)) region->bad = 1;
        if (banks && ++done % RUN_OF_BLOCKS == 0) bank_sums(region, totals, partial, 0);
    }
    if (banks) bank_sums(region, totals, partial, 1);
}

static void in_blocks(Call *call, Block *block, const Word *given, Blocks blocks, int sum_count, const Sum *sums) {
    i64 count = (most(blocks.size, 0) + blocks.step - 1) / blocks.step;
    i64 wanted = least(least(count / blocks.grain, most(count / blocks.sums_grain, 2)), blocks.most_tasks);
    wanted = wanted < 2 ? 1 : wanted - wanted % 2;
    i64 each = most((count + wanted - 1) / wanted, 1);
    i64 tasks = most((count + each - 1) / each, 1), scratch_bytes = in_lines(blocks.scratch_bytes);
    int threads = least(least(thread_count(), call->most_threads), tasks);
    char *memory = allocate(call, (f64)threads * scratch_bytes + (f64)tasks * blocks.sums_bytes);
    Region region = {block, given, blocks, sums, sum_count, 0, each * blocks.step, scratch_bytes, memory, memory + threads * scratch_bytes};
    run_tasks(region_task, &region, blocks.alternates ? (tasks + 1) / 2 : tasks, threads);
    if (blocks.alternates) region.parity = 1, run_tasks(region_task, &region, tasks / 2, threads);
    if (region.bad) leave_to_numpy(call);
    for (const Sum *sum = sums; sum_count--; sum++) {
        char *own = region.partial + sum->offset;
        for (i64 gap = 1; gap < tasks; gap *= 2) {
            for (i64 i = 0; i + gap < tasks; i += 2 * gap)
                add_sum(sum, own + i * blocks.sums_bytes, own + (i + gap) * blocks.sums_bytes);
        }
        if (sum->adding) add_sum(sum, sum->target, own);
        else memcpy(sum->target, own, sum->count * sum->item_bytes);
    }
    release(call, memory);
}
