/* SciPy's BLAS and LAPACK. OpenBLAS's idle threads spin, so it is held to one thread and called from the pool's. */

#define ROUTINES(X) \
    X(dgemm) X(sgemm) X(dsymm) X(ssymm) X(dtrsm) X(strsm) X(dtrsv) X(strsv) X(dpotrf) X(dgesv)

static struct {
#define DECLARE_ROUTINE(name) void *name;
    ROUTINES(DECLARE_ROUTINE)
    int (*get_threads)(void);
    void (*set_threads)(int);
    int holders, threads;
    pthread_mutex_t lock;
} blas = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Fortran takes everything by address. */
#define P void *
#define ARGUMENTS_5 P, P, P, P, P
#define ARGUMENTS_8 ARGUMENTS_5, P, P, P
#define ARGUMENTS_11 ARGUMENTS_8, P, P, P
#define ARGUMENTS_12 ARGUMENTS_11, P
#define ARGUMENTS_13 ARGUMENTS_12, P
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

static void forget_blas_holders(void) {
    pthread_mutex_init(&blas.lock, NULL);
    if (blas.holders) hold_blas(-blas.holders);
}

/* link_blas(capsules): take the routines from SciPy's table of them. */
static PyObject *link_blas(PyObject *module, PyObject *capsules) {
#define FIND_ROUTINE(name) {                                                                               \
        PyObject *capsule = PyMapping_GetItemString(capsules, #name);                                      \
        if (!capsule) return NULL;                                                                         \
        blas.name = PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule));                             \
        Py_DECREF(capsule);                                                                                \
        if (!blas.name) return NULL;                                                                       \
    }
    ROUTINES(FIND_ROUTINE)
    Dl_info where;
    void *library = dladdr(blas.dgemm, &where) ? dlopen(where.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    const char *names[][2] = {
        {"scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"},
        {"openblas_get_num_threads", "openblas_set_num_threads"},
        {"MKL_Get_Max_Threads", "MKL_Set_Num_Threads"},
    };
    for (int i = 0; library && !blas.set_threads && i < 3; i++) {
        if ((blas.get_threads = dlsym(library, names[i][0]))) blas.set_threads = dlsym(library, names[i][1]);
    }
    Py_RETURN_NONE;
}
