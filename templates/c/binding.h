/* A generated function as a Python callable. It returns a tuple of results, or None to leave the call to NumPy. */

#define OFFERED(T) \
    product_##T, cholesky_##T, cholesky_gradient_##T, solve_triangular_##T, solve_##T, decompose_##T, \
    lu_factor_##T, solve_banded_##T, scipy_eigh_##T
static const Runtime runtime = {
    size, argument, constant, result, begin, leave_to_numpy, allocate, release, in_blocks,
    hand_over, hand_size, run_numpy, take_size, take, release_lock, keep, restore, drop, next_stop,
    OFFERED(f64), OFFERED(f32), poll_signals, has_room, enlarge, more_pile,
    eigh, svd, qr, eig, slogdet, row_order_i32, argsort_f64, argsort_f32, argsort_i64, argsort_i32,
};

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    void (*entry)(Call *), *library;
    PyObject *pattern, *check, *constants, *callbacks;
    Py_ssize_t leaves, results;
    int frugal;
} Function;

/* Takes a nesting apart as its pattern says: `...` is a leaf, a set is a leaf of one of those types, and what is not a
   container must be there itself. */
static int flatten(PyObject *value, PyObject *pattern, PyObject **leaves, Py_ssize_t *count, Py_ssize_t most_leaves) {
    if (pattern == Py_Ellipsis || (PySet_CheckExact(pattern) && PySet_Contains(pattern, (PyObject *)Py_TYPE(value)) == 1))
        return *count < most_leaves && (leaves[(*count)++] = Py_NewRef(value), 1);
    if (!Py_IS_TYPE(value, Py_TYPE(pattern))) return 0;
    if (PyTuple_CheckExact(pattern) || PyList_CheckExact(pattern)) {
        if (Py_SIZE(value) != Py_SIZE(pattern)) return 0;
        for (Py_ssize_t i = 0; i < Py_SIZE(pattern); i++) {
            PyObject *item = i < Py_SIZE(value) ? PySequence_Fast_GET_ITEM(value, i) : NULL;
            if (!item || !flatten(item, PySequence_Fast_GET_ITEM(pattern, i), leaves, count, most_leaves)) return 0;
        }
        return 1;
    }
    if (!PyDict_CheckExact(pattern)) return PyObject_RichCompareBool(value, pattern, Py_EQ) == 1;
    if (PyDict_GET_SIZE(value) != PyDict_GET_SIZE(pattern)) return 0;
    PyObject *key, *inner, *found, *item;
    for (Py_ssize_t at = 0, there = 0; PyDict_Next(pattern, &at, &key, &inner);) {
        if (!PyDict_Next(value, &there, &found, &item) || !Py_IS_TYPE(found, Py_TYPE(key))) return 0;
        if (PyObject_RichCompareBool(found, key, Py_EQ) != 1 || !flatten(item, inner, leaves, count, most_leaves)) return 0;
    }
    return 1;
}

static __attribute__((noinline)) int attempt(Function *self, Call *call) {
    switch (_setjmp(call->exit)) {
    case DONE: self->entry(call); return DONE;
    case MISMATCH: return MISMATCH;
    case LEFT_TO_NUMPY: return LEFT_TO_NUMPY;
    default: return RAISED;
    }
}

static int run(Function *self, PyObject **leaves, Py_ssize_t count, PyObject **results) {
    Call call;
    memset(&call.released, 0, sizeof call - offsetof(Call, released));
    call.leaves = leaves, call.leaf_count = count, call.frugal = self->frugal;
    call.reuses = !self->frugal && PyTraceMalloc_Untrack(0, 0) == -2; /* while tracemalloc is on, it sees every block */
    call.constants = self->constants, call.callbacks = self->callbacks;
    if (!(call.workspace = take_workspace())) return PyErr_NoMemory(), RAISED;
    call.results = PyTuple_New(self->results);
    if (call.results && self->results) PyObject_GC_UnTrack(call.results); /* it has gaps until the end */
    int status = call.results ? attempt(self, &call) : RAISED;
    take_lock(&call);
    if (status != RAISED && PyErr_Occurred()) PyErr_Clear(), status = LEFT_TO_NUMPY; /* from a ufunc's loop */
    return_workspace(&call);
    Py_XDECREF(call.copies), Py_XDECREF(call.handed), Py_XDECREF(call.returned);
    for (Py_ssize_t i = 0; status == DONE && i < self->results; i++) {
        PyObject **item = &PyTuple_GET_ITEM(call.results, i);
        if (PyArray_CheckExact(*item) && !(*item = PyArray_Return((PyArrayObject *)*item))) status = RAISED;
    }
    if (status == DONE) *results = call.results;
    else Py_XDECREF(call.results);
    return status;
}

static PyObject *call_function(PyObject *object, PyObject *const *args, size_t flags, PyObject *keywords) {
    Function *self = (Function *)object;
    PyObject *results = NULL, *leaves[self->leaves + 1];
    Py_ssize_t given = PyVectorcall_NARGS(flags), count = 0;
    int fits = PyTuple_Check(self->pattern) && given == PyTuple_GET_SIZE(self->pattern);
    for (Py_ssize_t i = 0; fits && i < given; i++)
        fits = flatten(args[i], PyTuple_GET_ITEM(self->pattern, i), leaves, &count, self->leaves);
    int status = PyErr_Occurred() ? RAISED : fits ? run(self, leaves, count, &results) : MISMATCH;
    while (count) Py_DECREF(leaves[--count]);
    if (status == MISMATCH && self->check != Py_None) { /* it raises, or else gives the leaves in their plain form */
        PyObject *checked = PyObject_Vectorcall(self->check, args, given, NULL);
        if (!checked) return NULL;
        if (PyTuple_Check(checked)) status = run(self, PySequence_Fast_ITEMS(checked), Py_SIZE(checked), &results);
        Py_DECREF(checked);
    }
    return status == DONE ? results : status == RAISED ? NULL : Py_NewRef(Py_None);
}

static int visit_function(Function *self, visitproc visit, void *arg) {
    Py_VISIT(self->check);
    Py_VISIT(self->callbacks);
    return 0;
}

static void free_function(Function *self) {
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->pattern), Py_DECREF(self->check), Py_DECREF(self->constants), Py_DECREF(self->callbacks);
    dlclose(self->library);
    PyObject_GC_Del(self);
}

static PyTypeObject FunctionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gradfuse_runtime.Function",
    .tp_basicsize = sizeof(Function),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Function, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_traverse = (traverseproc)visit_function,
    .tp_dealloc = (destructor)free_function,
};

/* function(path, name, pattern, check, constants, callbacks, find_ufunc) */
static PyObject *new_function(PyObject *module, PyObject *args) {
    PyObject *path, *pattern, *check, *constants, *callbacks, *find;
    const char *name;
    if (!PyArg_ParseTuple(args, "O&sOOO!O!O", PyUnicode_FSConverter, &path, &name, &pattern, &check,
                          &PyTuple_Type, &constants, &PyTuple_Type, &callbacks, &find)) return NULL;
    void *library = dlopen(PyBytes_AS_STRING(path), RTLD_NOW | RTLD_LOCAL);
    Py_DECREF(path);
    const Entry *entry = library ? dlsym(library, name) : NULL;
    if (!entry) PyErr_Format(PyExc_OSError, "%s cannot be loaded: %s", name, dlerror());
    for (Ufunc **ufunc = entry ? entry->ufuncs : NULL; entry && ufunc && *ufunc; ufunc++)
        if (!find_loop(*ufunc, find)) entry = NULL;
    Function *self = entry ? PyObject_GC_New(Function, &FunctionType) : NULL;
    if (!self && library) dlclose(library);
    if (!self) return NULL;
    *entry->runtime = &runtime;
    self->vectorcall = call_function, self->entry = entry->function, self->library = library;
    self->leaves = entry->leaves, self->results = entry->results, self->frugal = entry->frugal;
    self->pattern = Py_NewRef(pattern), self->check = Py_NewRef(check);
    self->constants = Py_NewRef(constants), self->callbacks = Py_NewRef(callbacks);
    PyObject_GC_Track(self);
    return (PyObject *)self;
}

static void after_fork(void) { forget_threads(), forget_blas_holders(); }

static PyMethodDef methods[] = {
    {"function", new_function, METH_VARARGS}, {"set_quota", set_quota, METH_O},
    {"link_blas", link_blas, METH_VARARGS}, {"has_blas", has_blas, METH_NOARGS}, {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gradfuse_runtime", NULL, 0, methods};

EXPORTED PyObject *PyInit_gradfuse_runtime(void) {
    static int ready;
    if (!ready) {
        import_array();
        import_umath();
        find_sorts();
        if (PyType_Ready(&FunctionType) < 0) return NULL;
        pthread_atfork(NULL, NULL, after_fork);
        ready = 1;
    }
    return PyModuleDef_Init(&definition);
}
