/* The boundary with Python: arguments, results, and the ops that NumPy runs. */

static const int NUMPY_TYPES[] = {
    NPY_FLOAT64, NPY_FLOAT32, NPY_INT64, NPY_INT32, NPY_INT16, NPY_INT8,
    NPY_UINT64, NPY_UINT32, NPY_UINT16, NPY_UINT8, NPY_BOOL, NPY_COMPLEX128, NPY_COMPLEX64,
};

static void take_lock(Call *call) {
    if (call->released) PyEval_RestoreThread(call->released);
    call->released = NULL;
}

static void release_lock(Call *call) {
    Py_CLEAR(call->returned);
    call->released = PyEval_SaveThread();
}

static void begin(Call *call, int most_threads) {
    call->most_threads = most_threads;
    release_lock(call);
}

static PyObject *made(Call *call, PyObject *object) {
    if (!object) stop(call, RAISED);
    return object;
}

/* Gives a list the caller's reference to an object. */
static void hold(Call *call, PyObject **list, PyObject *object) {
    int failed = (!*list && !(*list = PyList_New(0))) || PyList_Append(*list, object) < 0;
    Py_DECREF(object);
    if (failed) stop(call, RAISED);
}

static PyObject *leaf(Call *call, int position) {
    if (position >= call->leaf_count) stop(call, MISMATCH);
    return call->leaves[position];
}

static i64 size(Call *call, int position, int axis, i64 bound) {
    PyObject *object = leaf(call, position);
    i64 found = -1;
    if (axis < 0 && PyLong_CheckExact(object)) found = PyLong_AsLongLong(object), PyErr_Clear();
    if (axis >= 0 && PyArray_CheckExact(object) && axis < PyArray_NDIM((PyArrayObject *)object))
        found = PyArray_DIM((PyArrayObject *)object, axis);
    if (found < 0 || found > bound) stop(call, MISMATCH);
    return found;
}

static const void *argument(Call *call, int position, int type, int ndim, const i64 *shape) {
    PyObject *object = leaf(call, position);
    if (!ndim && type == F64 && (PyFloat_CheckExact(object) || Py_IS_TYPE(object, &PyDoubleArrType_Type)))
        return &((PyFloatObject *)object)->ob_fval;
    if (!ndim && type == F32 && Py_IS_TYPE(object, &PyFloatArrType_Type)) return &PyArrayScalar_VAL(object, Float);
    PyArrayObject *array = (PyArrayObject *)object;
    if (!ndim && PyArray_IsScalar(object, Generic)) {
        hold(call, &call->copies, object = made(call, PyArray_FromScalar(object, NULL)));
        array = (PyArrayObject *)object;
    }
    if (!PyArray_CheckExact(object) || PyArray_NDIM(array) != ndim || !PyArray_ISNOTSWAPPED(array)) stop(call, MISMATCH);
    int found = PyArray_TYPE(array), wanted = NUMPY_TYPES[type];
    if (found != wanted && !(PyTypeNum_ISINTEGER(found) && PyArray_EquivTypenums(found, wanted))) stop(call, MISMATCH);
    for (int axis = 0; axis < ndim; axis++) if (PyArray_DIM(array, axis) != shape[axis]) stop(call, MISMATCH);
    if (PyArray_ISCARRAY_RO(array)) return PyArray_DATA(array);
    if (call->frugal) leave_to_numpy(call); /* the budget has no room for a copy */
    hold(call, &call->copies, object = made(call, PyArray_NewCopy(array, NPY_CORDER)));
    return PyArray_DATA((PyArrayObject *)object);
}

static const void *constant(Call *call, int position) {
    return PyArray_DATA((PyArrayObject *)PyTuple_GET_ITEM(call->constants, position));
}

static void *result(Call *call, int position, int type, int ndim, const i64 *shape) {
    int released = call->released != NULL;
    take_lock(call);
    for (int axis = 0; axis < ndim; axis++) if (shape[axis] < 0) leave_to_numpy(call);
    PyObject *object;
    void *data;
    if (!ndim && type == F64) object = made(call, PyArrayScalar_New(Double)), data = &PyArrayScalar_VAL(object, Double);
    else if (!ndim && type == F32) object = made(call, PyArrayScalar_New(Float)), data = &PyArrayScalar_VAL(object, Float);
    else data = PyArray_DATA((PyArrayObject *)(object = made(call, PyArray_SimpleNew(ndim, (npy_intp *)shape, NUMPY_TYPES[type]))));
    PyTuple_SET_ITEM(call->results, position, object);
    if (released) release_lock(call);
    return data;
}

/* NumPy gets copies, since a traceback could keep what it is given for longer than the call's memory lasts. */
static void hand_over(Call *call, const void *data, int type, int ndim, const i64 *shape) {
    take_lock(call);
    PyArrayObject *copy = (PyArrayObject *)made(call, PyArray_SimpleNew(ndim, (npy_intp *)shape, NUMPY_TYPES[type]));
    memcpy(PyArray_DATA(copy), data, PyArray_NBYTES(copy));
    hold(call, &call->handed, made(call, PyArray_Return(copy)));
}

static void hand_size(Call *call, i64 value) {
    take_lock(call);
    hold(call, &call->handed, made(call, PyLong_FromLongLong(value)));
}

static void run_numpy(Call *call, int number) {
    take_lock(call);
    rest_threads();
    PyObject **items = call->handed ? PySequence_Fast_ITEMS(call->handed) : NULL;
    Py_ssize_t count = call->handed ? PyList_GET_SIZE(call->handed) : 0;
    call->returned = made(call, PyObject_Vectorcall(PyTuple_GET_ITEM(call->callbacks, number), items, count, NULL));
    call->taken = 0;
    Py_CLEAR(call->handed);
}

static PyObject *next_returned(Call *call) { return made(call, PyTuple_GetItem(call->returned, call->taken++)); }

static i64 take_size(Call *call) {
    i64 found = PyLong_AsLongLong(next_returned(call));
    if (found < 0) stop(call, PyErr_Occurred() ? RAISED : LEFT_TO_NUMPY);
    return found;
}

static void take(Call *call, void *data, int type, f64 bytes) {
    PyObject *object = made(call, PyArray_FROM_OTF(next_returned(call), NUMPY_TYPES[type], NPY_ARRAY_IN_ARRAY));
    int fits = PyArray_NBYTES((PyArrayObject *)object) == bytes;
    if (fits) memcpy(data, PyArray_DATA((PyArrayObject *)object), (size_t)bytes);
    Py_DECREF(object);
    if (!fits) leave_to_numpy(call);
}
