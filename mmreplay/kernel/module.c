/* The module, and the way from Python's objects to memory. It uses the buffer protocol, and none of numpy's headers. */

#include "kernel.h"

PyTypeObject *ndarray_type, *numpy_scalar_type;
PyObject *detach_name, *numpy_name;

char kind_of_format(const char *format) {
    if (!format[0] || format[1]) /* a longer one has a byte order, or is for complex numbers or records */
        return 0;
    switch (format[0]) {
    case '?':
        return 'b';
    case 'b': case 'h': case 'i': case 'l': case 'q':
        return 'i';
    case 'B': case 'H': case 'I': case 'L': case 'Q':
        return 'u';
    case 'e': case 'f': case 'd':
        return 'f';
    default:
        return 0;
    }
}

bool view_of(PyObject *object, char kind, Py_ssize_t itemsize, bool writable, View *view) {
    if (!kind && !writable && PyBytes_CheckExact(object)) {
        *view = (View){PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object), PyBytes_GET_SIZE(object)};
        return true;
    }
    /* The memory of these types stays where it is for as long as they exist, so the buffer can be released at once. */
    if (!Py_IS_TYPE(object, ndarray_type) && !PyMemoryView_Check(object))
        return false;
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_ND | PyBUF_FORMAT | (writable ? PyBUF_WRITABLE : 0)) < 0) {
        PyErr_Clear();
        return false;
    }
    bool fits;
    if (kind)
        fits = kind_of_format(buffer.format) == kind && buffer.itemsize == itemsize &&
               ((uintptr_t)buffer.buf & (uintptr_t)(itemsize - 1)) == 0;
    else
        fits = !strchr(buffer.format, 'O');
    *view = (View){buffer.buf, buffer.itemsize > 1 ? buffer.len / buffer.itemsize : buffer.len, buffer.len};
    PyBuffer_Release(&buffer);
    return fits;
}

static void free_state(PyObject *bound) {
    PyMem_Free(STATE_OF(bound));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(bound));
}

PyObject *bind_state(PyMethodDef *function, void *state, PyObject *owner) {
    PyObject *bound = PyCapsule_New(state, NULL, free_state);
    if (!bound) {
        PyMem_Free(state);
        return NULL;
    }
    PyCapsule_SetContext(bound, Py_NewRef(owner));
    Py_SETREF(bound, PyCFunction_New(function, bound));
    return bound;
}

#define ENTRY(name) {#name, kernel_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    ENTRY(packer),  ENTRY(link),   ENTRY(putter),      ENTRY(bounds), ENTRY(gather),  ENTRY(gather_ragged),
    ENTRY(scatter), ENTRY(follow), ENTRY(sum_rewards), ENTRY(resum),  ENTRY(descend), ENTRY(choose),
    ENTRY(moments), {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "compiled", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit_compiled(void) {
    detach_name = PyUnicode_InternFromString("detach");
    numpy_name = detach_name ? PyUnicode_InternFromString("numpy") : NULL;
    PyObject *numpy = numpy_name ? PyImport_Import(numpy_name) : NULL;
    if (!numpy)
        return NULL;
    ndarray_type = (PyTypeObject *)PyObject_GetAttrString(numpy, "ndarray");
    numpy_scalar_type = ndarray_type ? (PyTypeObject *)PyObject_GetAttrString(numpy, "generic") : NULL;
    Py_DECREF(numpy);
    return numpy_scalar_type ? PyModule_Create(&definition) : NULL;
}
