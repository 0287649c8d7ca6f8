/* SciPy's BLAS and LAPACK. OpenBLAS's idle threads spin, so it is held to one thread and called from the pool's.
   So is NumPy's, which may be another copy. */

#define ROUTINES(X) \
    X(dgemm) X(sgemm) X(dtrsv) X(strsv) X(dgesv) X(dgetrf) X(sgetrf) \
    X(dgbsv) X(sgbsv) X(dsyevr) X(ssyevr)

static struct {
#define DECLARE_ROUTINE(name) void *name;
    ROUTINES(DECLARE_ROUTINE)
    struct {
        int (*get)(void);
        void (*set)(long); /* BLIS takes a long, and the others read an int from the same register */
        int usual;
    } threads[2]; /* SciPy's, then NumPy's */
    int holders;
    pthread_mutex_t lock;
} blas = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Fortran takes everything by address. */
#define P void *
#define ARGUMENTS_5 P, P, P, P, P
#define ARGUMENTS_6 ARGUMENTS_5, P
#define ARGUMENTS_8 ARGUMENTS_5, P, P, P
#define ARGUMENTS_10 ARGUMENTS_8, P, P
#define ARGUMENTS_13 ARGUMENTS_8, ARGUMENTS_5
#define ARGUMENTS_21 ARGUMENTS_13, ARGUMENTS_8
#define BLAS(name, count) ((void (*)(ARGUMENTS_##count))blas.name)
#define INT(value) &(int){(int)(value)}

static void hold_blas(int change) {
    pthread_mutex_lock(&blas.lock);
    for (int i = 0; i < 2 && !blas.holders; i++)
        if ((blas.threads[i].usual = blas.threads[i].set ? blas.threads[i].get() : 0) > 1) blas.threads[i].set(1);
    blas.holders += change;
    for (int i = 0; i < 2 && !blas.holders; i++) if (blas.threads[i].usual > 1) blas.threads[i].set(blas.threads[i].usual);
    pthread_mutex_unlock(&blas.lock);
}

static void forget_blas_holders(void) {
    pthread_mutex_init(&blas.lock, NULL);
    if (blas.holders) hold_blas(-blas.holders);
}

/* A capsule's name is its routine's signature. Each parameter must point to a char, an int, or SciPy's `s` or `d`. */
static int takes_ints(const char *signature) {
    const char *start = strchr(signature, '('), *end;
    for (; start && (end = strstr(start, " *")); start = end + 3) {
        start++; /* past the bracket, or the space after a comma */
        int is_float = end - start > 2 && end[-2] == '_' && strchr("sd", end[-1]);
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

/* control_blas(which, get, set): the addresses of the functions that get and set a BLAS's threads, or zeros. */
static PyObject *control_blas(PyObject *module, PyObject *args) {
    int which;
    unsigned long long get, set;
    if (!PyArg_ParseTuple(args, "pKK", &which, &get, &set)) return NULL;
    pthread_mutex_lock(&blas.lock);
    blas.threads[which].get = (int (*)(void))(uintptr_t)get, blas.threads[which].set = (void (*)(long))(uintptr_t)set;
    pthread_mutex_unlock(&blas.lock);
    Py_RETURN_NONE;
}

/* link_blas(capsules): take all the routines from SciPy's table of them, or none. */
static PyObject *link_blas(PyObject *module, PyObject *args) {
    PyObject *capsules;
    if (!PyArg_ParseTuple(args, "O!", &PyDict_Type, &capsules)) return NULL;
#define CHECK_ROUTINE(name) if (!find_routine(capsules, #name)) return NULL;
#define TAKE_ROUTINE(name) blas.name = find_routine(capsules, #name);
    ROUTINES(CHECK_ROUTINE)
    ROUTINES(TAKE_ROUTINE)
    Py_RETURN_NONE;
}

static PyObject *has_blas(PyObject *module, PyObject *unused) { return PyBool_FromLong(blas.dgemm != NULL); }
