/* SciPy's BLAS and LAPACK. OpenBLAS's idle threads spin, so it is held to one thread and called from the pool's. */

#define ROUTINES(X) \
    X(dgemm) X(sgemm) X(dtrsv) X(strsv) X(dgesv) X(dgetrf) X(sgetrf) X(zgetrf) X(dgbsv) X(sgbsv) X(dsyevr) \
    X(ssyevr) X(dsyevd) X(zheevd) X(dgesdd) X(zgesdd) X(dgeqrf) X(zgeqrf) X(dorgqr) X(zungqr) X(dgeev) X(zgeev)

static struct {
#define DECLARE_ROUTINE(name) void *name;
    ROUTINES(DECLARE_ROUTINE)
    int (*get_threads)(void);
    void (*set_threads)(long); /* BLIS takes a long, and the others read an int from the same register */
    int holders, threads;
    pthread_mutex_t lock;
} blas = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Fortran takes everything by address. */
#define P void *
#define ARGUMENTS_6 P, P, P, P, P, P
#define ARGUMENTS_8 ARGUMENTS_6, P, P
#define ARGUMENTS_9 ARGUMENTS_8, P
#define ARGUMENTS_10 ARGUMENTS_9, P
#define ARGUMENTS_11 ARGUMENTS_10, P
#define ARGUMENTS_13 ARGUMENTS_11, P, P
#define ARGUMENTS_14 ARGUMENTS_13, P
#define ARGUMENTS_15 ARGUMENTS_14, P
#define ARGUMENTS_21 ARGUMENTS_15, ARGUMENTS_6
#define BLAS(name, count) ((void (*)(ARGUMENTS_##count))blas.name)
#define INT(value) &(int){(int)(value)}

static void hold_blas(int change) {
    if (!blas.set_threads) return;
    pthread_mutex_lock(&blas.lock);
    if (change > 0 && !blas.holders && (blas.threads = blas.get_threads()) > 1) blas.set_threads(1);
    blas.holders += change;
    if (!blas.holders && blas.threads > 1) blas.set_threads(blas.threads);
    pthread_mutex_unlock(&blas.lock);
}

#define SMALL_MATRIX 12 /* up to this size, LAPACK wakes no threads */
#define LARGE_MATRIX 768 /* from this size, it is left to use its own */

static void around_lapack(i64 n, i64 columns, int change) {
    if (n >= LARGE_MATRIX) rest_threads();
    else if (n > SMALL_MATRIX || columns > SMALL_MATRIX) hold_blas(change);
}

static void forget_blas_holders(void) {
    pthread_mutex_init(&blas.lock, NULL);
    if (blas.holders) hold_blas(-blas.holders);
}

/* A capsule's name is its routine's signature. Each parameter must point to a char, an int, or a float of SciPy's. */
static int takes_ints(const char *signature) {
    const char *start = strchr(signature, '('), *end;
    for (; start && (end = strstr(start, " *")); start = end + 3) {
        start++; /* past the bracket, or the space after a comma */
        int is_float = end - start > 2 && end[-2] == '_' && strchr("sd", end[-1]);
        is_float |= end - start > 7 && !strncmp(end - 7, "complex", 7);
        if (!is_float && strncmp(start, "int *", 5) && strncmp(start, "char *", 6)) return 0;
        if (end[2] != ',') return end[2] == ')';
    }
    return 0;
}

static void *find_routine(PyObject *capsules, const char *name) {
    PyObject *capsule = PyDict_GetItemString(capsules, name);
    const char *signature = capsule && PyCapsule_CheckExact(capsule) ? PyCapsule_GetName(capsule) : NULL;
    if (signature && takes_ints(signature)) return PyCapsule_GetPointer(capsule, signature);
    return PyErr_Format(PyExc_TypeError, "SciPy has no %s that takes 32-bit integers", name);
}

/* link_blas(capsules, get_threads, set_threads): take all the routines from SciPy's table of them, or none. */
static PyObject *link_blas(PyObject *module, PyObject *args) {
    PyObject *capsules;
    unsigned long long get_threads, set_threads;
    if (!PyArg_ParseTuple(args, "O!KK", &PyDict_Type, &capsules, &get_threads, &set_threads)) return NULL;
#define CHECK_ROUTINE(name) if (!find_routine(capsules, #name)) return NULL;
#define TAKE_ROUTINE(name) blas.name = find_routine(capsules, #name);
    ROUTINES(CHECK_ROUTINE)
    blas.get_threads = (int (*)(void))(uintptr_t)get_threads;
    blas.set_threads = (void (*)(long))(uintptr_t)set_threads;
    ROUTINES(TAKE_ROUTINE)
    Py_RETURN_NONE;
}

static PyObject *has_blas(PyObject *module, PyObject *unused) { return PyBool_FromLong(blas.dgemm != NULL); }
