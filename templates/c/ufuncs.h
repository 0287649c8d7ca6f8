/* The loops of NumPy's and SciPy's ufuncs, which need neither Python nor its lock. */

static int takes_types(const PyUFuncObject *ufunc, int loop, const char *types) {
    for (int i = 0; i < ufunc->nargs; i++, types++) {
        if (*types == '-') types += 2;
        PyArray_Descr *type = PyArray_DescrFromType(ufunc->types[loop * ufunc->nargs + i]);
        int same = type && type->type == *types;
        Py_XDECREF(type);
        if (!same) return PyErr_Clear(), 0;
    }
    return !*types;
}

/* Python never unloads an extension, so the addresses stay good. */
static int find_loop(Ufunc *wanted, PyObject *find) {
    if (wanted->loop) return 1;
    PyObject *object = PyObject_CallFunction(find, "ss", wanted->module, wanted->name);
    if (!object) return 0;
    const PyUFuncObject *ufunc = PyObject_TypeCheck(object, &PyUFunc_Type) ? (PyUFuncObject *)object : NULL;
    for (int i = 0; ufunc && ufunc->functions && !wanted->loop && i < ufunc->ntypes; i++) {
        if (takes_types(ufunc, i, wanted->types))
            wanted->data = ufunc->data ? ufunc->data[i] : NULL, wanted->loop = (void *)ufunc->functions[i];
    }
    Py_DECREF(object);
    if (!wanted->loop) PyErr_Format(PyExc_ImportError, "%s.%s has no loop for %s", wanted->module, wanted->name, wanted->types);
    return wanted->loop != NULL;
}
