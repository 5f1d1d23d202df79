/* From a caller's dict of values to the bytes of its rows. The twin is in `pack.py`. */

#include "kernel.h"

#include <math.h>

#define MAX_DEPTH 64

/* Which rows to take of each value. */
typedef struct {
    Py_ssize_t given;      /* the length of the values' leading axis, or -1 for a single step, which has none */
    const int64_t *picked; /* the rows to take, or NULL for all */
    Py_ssize_t count;      /* how many that is */
} Rows;

/* The type of an element, and the memory of one or more. */
typedef struct {
    char kind;
    Py_ssize_t itemsize;
    char *data;
} Elements;

/* Put each value of nested dicts into `leaves`, at the place that `places` gives for its key.
 * Returns how many there were, or -1 if a key is unknown or a field comes twice. It runs no Python code. */
static Py_ssize_t find_leaves(PyObject *step, PyObject *places, PyObject *leaves, int depth) {
    if (!(PyDict_CheckExact(step) || PyODict_CheckExact(step)) || depth > MAX_DEPTH)
        return -1;
    PyObject *key, *value;
    Py_ssize_t cursor = 0, found = 0;
    while (PyDict_Next(step, &cursor, &key, &value)) {
        PyObject *place = PyUnicode_CheckExact(key) ? PyDict_GetItem(places, key) : NULL;
        if (place && PyDict_CheckExact(place)) {
            Py_ssize_t inside = find_leaves(value, place, leaves, depth + 1);
            if (inside < 0)
                return -1;
            found += inside;
        } else if (place) {
            Py_ssize_t at = PyLong_CheckExact(place) ? PyNumber_AsSsize_t(place, NULL) : -1;
            if (at < 0 || at >= PyList_GET_SIZE(leaves) || PyList_GET_ITEM(leaves, at))
                return -1;
            PyList_SET_ITEM(leaves, at, Py_NewRef(value));
            found++;
        } else if (!PyDict_CheckExact(value) || PyDict_GET_SIZE(value)) { /* an empty dict has no leaves */
            return -1;
        }
    }
    return found;
}

#define STORE(type, value) (*(type *)target.data = (type)(value), true)

/* These two store one number. They return false if the target cannot hold it, or if that takes more care to tell. */
static bool store_float(double value, Elements target) {
    if (target.kind == 'f' && target.itemsize == 4)
        return isinf((float)value) && !isinf(value) ? false : STORE(float, value);
    if (target.kind == 'f' && target.itemsize == 8)
        return STORE(double, value);
    return target.kind == 'b' && (value == 0 || value == 1) && STORE(uint8_t, value != 0);
}

static bool store_integer(int64_t value, Elements target) {
    if (target.kind == 'f')
        return target.itemsize == 4 ? STORE(float, value) : target.itemsize == 8 && STORE(double, value);
    if (target.kind == 'b')
        return (value == 0 || value == 1) && STORE(uint8_t, value);
    if (target.kind != 'i' && (target.kind != 'u' || value < 0))
        return false;
    if (target.itemsize == 8)
        return STORE(int64_t, value);
    int64_t limit = INT64_C(1) << (8 * target.itemsize - (target.kind == 'i'));
    if (value < -limit || value >= limit)
        return false;
    if (target.itemsize == 4)
        return STORE(uint32_t, value);
    return target.itemsize == 2 ? STORE(uint16_t, value) : STORE(uint8_t, value);
}

static bool store_python_number(PyObject *number, Elements target) {
    if (PyFloat_CheckExact(number))
        return store_float(PyFloat_AS_DOUBLE(number), target);
    if (!PyLong_CheckExact(number) && !PyBool_Check(number))
        return false;
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
    return !overflow && store_integer(value, target);
}

static bool store_elements(Elements source, Elements target, Py_ssize_t count) {
    if (source.kind == target.kind && source.itemsize == target.itemsize) {
        memcpy(target.data, source.data, (size_t)(count * target.itemsize));
        return true;
    }
    for (; count; count--, source.data += source.itemsize, target.data += target.itemsize) {
        bool stored = false;
        if (source.kind == 'f' && source.itemsize >= 4)
            stored = store_float(source.itemsize == 8 ? *(double *)source.data : *(float *)source.data, target);
        else if (source.kind == 'i' && source.itemsize >= 4)
            stored = store_integer(source.itemsize == 8 ? *(int64_t *)source.data : *(int32_t *)source.data, target);
        else if (source.kind == 'b')
            stored = store_integer(*source.data != 0, target);
        if (!stored)
            return false;
    }
    return true;
}

/* A single number may come with or without an axis of length 1. Any other shape must be exact. */
static bool has_shape(const Py_buffer *array, PyObject *shape, Py_ssize_t width, Rows rows) {
    int leading = rows.given >= 0, axes = array->ndim - leading;
    if (axes < 0 || (leading && array->shape[0] != rows.given))
        return false;
    if (array->len != (leading ? rows.given : 1) * width * array->itemsize)
        return false;
    if (width == 1 && axes <= 1 && PyTuple_GET_SIZE(shape) <= 1)
        return true;
    if (axes != PyTuple_GET_SIZE(shape))
        return false;
    for (int axis = 0; axis < axes; axis++) {
        PyObject *length = PyTuple_GET_ITEM(shape, axis);
        if (!PyLong_CheckExact(length) || PyNumber_AsSsize_t(length, NULL) != array->shape[leading + axis])
            return false;
    }
    return true;
}

static bool store_array(PyObject *value, PyObject *shape, Py_ssize_t width, Rows rows, Elements target) {
    Py_buffer array;
    if (PyObject_GetBuffer(value, &array, PyBUF_ND | PyBUF_FORMAT) < 0) { /* it is not contiguous */
        PyErr_Clear();
        return false;
    }
    Elements source = {kind_of_format(array.format), array.itemsize, array.buf};
    /* numpy shows a scalar such as a date as an array of its bytes. */
    bool stored = source.kind && (Py_IS_TYPE(value, ndarray_type) || array.ndim == 0) &&
                  ((uintptr_t)array.buf & (uintptr_t)(array.itemsize - 1)) == 0 && has_shape(&array, shape, width, rows);
    if (stored && !rows.picked)
        stored = store_elements(source, target, rows.count * width);
    for (Py_ssize_t at = 0; stored && rows.picked && at < rows.count; at++) {
        source.data = (char *)array.buf + rows.picked[at] * width * source.itemsize;
        stored = store_elements(source, target, width);
        target.data += width * target.itemsize;
    }
    PyBuffer_Release(&array);
    return stored;
}

/* A list with a Python number for each row. numpy gives a list one dtype first, so they must all have one type. */
static bool store_list(PyObject *list, Rows rows, Elements target) {
    if (PyList_GET_SIZE(list) != rows.given)
        return false;
    for (Py_ssize_t at = 0; at < rows.count; at++, target.data += target.itemsize) {
        PyObject *number = PyList_GET_ITEM(list, rows.picked ? rows.picked[at] : at);
        if (Py_TYPE(number) != Py_TYPE(PyList_GET_ITEM(list, 0)) || !store_python_number(number, target))
            return false;
    }
    return true;
}

/* The bytes of a value's rows, or None if it is not one of the usual ones. `form` is `pack.Form`. */
static PyObject *pack_value(PyObject *value, PyObject *form, Rows rows) {
    if (!PyTuple_Check(form) || PyTuple_GET_SIZE(form) != 4 || !PyTuple_Check(PyTuple_GET_ITEM(form, 3)))
        DECLINE;
    Py_ssize_t numbers[3];
    for (int at = 0; at < 3; at++) {
        if (!PyLong_CheckExact(PyTuple_GET_ITEM(form, at)))
            DECLINE;
        numbers[at] = PyNumber_AsSsize_t(PyTuple_GET_ITEM(form, at), NULL);
    }
    Py_ssize_t itemsize = numbers[1], width = numbers[2];
    bool is_number = itemsize == 1 || itemsize == 2 || itemsize == 4 || itemsize == 8;
    if (!is_number || width < 1 || width > INT32_MAX)
        DECLINE;
    PyObject *shape = PyTuple_GET_ITEM(form, 3), *bytes = PyBytes_FromStringAndSize(NULL, rows.count * width * itemsize);
    if (!bytes)
        return NULL;
    Elements target = {(char)numbers[0], itemsize, PyBytes_AS_STRING(bytes)};
    bool stored = false;
    if (Py_IS_TYPE(value, ndarray_type) || PyObject_TypeCheck(value, numpy_scalar_type))
        stored = store_array(value, shape, width, rows, target);
    else if (width == 1 && PyTuple_GET_SIZE(shape) <= 1 && rows.given < 0)
        stored = store_python_number(value, target);
    else if (width == 1 && PyTuple_GET_SIZE(shape) <= 1 && PyList_CheckExact(value))
        stored = store_list(value, rows, target);
    if (stored)
        return bytes;
    Py_DECREF(bytes);
    DECLINE;
}

/* A byte for each step that says whether it ends its episode, or None unless every flag is plainly set or clear. */
static PyObject *find_ends(PyObject *packed, PyObject *flags, Py_ssize_t count) {
    PyObject *ended = PyBytes_FromStringAndSize(NULL, count);
    if (!ended)
        return NULL;
    memset(PyBytes_AS_STRING(ended), 0, (size_t)count);
    for (Py_ssize_t number = 0; number < PyTuple_GET_SIZE(flags); number++) {
        PyObject *flag = PyTuple_GET_ITEM(flags, number); /* a `pack.Flag` */
        View rows, clear, set;
        if (!PyTuple_Check(flag) || PyTuple_GET_SIZE(flag) != 3 || !PyLong_CheckExact(PyTuple_GET_ITEM(flag, 0)))
            goto unclear;
        Py_ssize_t place = PyNumber_AsSsize_t(PyTuple_GET_ITEM(flag, 0), NULL);
        if (place < 0 || place >= PyList_GET_SIZE(packed) ||
            !view_of(PyList_GET_ITEM(packed, place), ANY, READ, &rows) ||
            !view_of(PyTuple_GET_ITEM(flag, 1), ANY, READ, &clear) ||
            !view_of(PyTuple_GET_ITEM(flag, 2), ANY, READ, &set) || rows.size != count * clear.size)
            goto unclear;
        for (Py_ssize_t at = 0; at < count; at++) {
            const char *row = (char *)rows.data + at * clear.size;
            if (clear.size == 1 ? *row == *(char *)clear.data : memcmp(row, clear.data, (size_t)clear.size) == 0)
                continue;
            if (set.size != clear.size || memcmp(row, set.data, (size_t)set.size) != 0)
                goto unclear;
            PyBytes_AS_STRING(ended)[at] = 1;
        }
    }
    return ended;
unclear:
    Py_DECREF(ended);
    DECLINE;
}

static bool find_rows(Py_ssize_t given, PyObject *picked, Rows *rows) {
    *rows = (Rows){given, NULL, given < 0 ? 1 : given};
    if (picked == Py_None)
        return given < 1 << 24;
    View view;
    if (!view_of(picked, INT64, READ, &view) || given >= 1 << 24 || view.count > given)
        return false;
    *rows = (Rows){given, view.data, view.count};
    for (Py_ssize_t at = 0; at < rows->count; at++)
        if (rows->picked[at] < 0 || rows->picked[at] >= given)
            return false;
    return true;
}

FUNCTION(pack) {
    PyObject *places, *forms, *flags, *convert, *ask_flags, *step, *picked = Py_None;
    Py_ssize_t given = -1;
    if (!PyArg_ParseTuple(args, "O!O!O!OOO|nO", &PyDict_Type, &places, &PyTuple_Type, &forms, &PyTuple_Type, &flags,
                          &convert, &ask_flags, &step, &given, &picked))
        return NULL;
    PyObject *packed = PyList_New(PyTuple_GET_SIZE(forms)), *ended = NULL, *result = NULL;
    if (!packed)
        return NULL;
    Rows rows;
    if (find_leaves(step, places, packed, 0) != PyList_GET_SIZE(packed) || !find_rows(given, picked, &rows))
        goto decline;

    /* Each value in `packed` is replaced by its bytes. */
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(forms); at++) {
        PyObject *value = PyList_GET_ITEM(packed, at), *bytes = pack_value(value, PyTuple_GET_ITEM(forms, at), rows);
        bool is_unusual = bytes == Py_None;
        if (is_unusual)
            Py_SETREF(bytes, PyObject_CallFunction(convert, "nOnO", at, value, given, picked));
        if (!bytes)
            goto done;
        PyList_SetItem(packed, at, bytes);
        if (is_unusual && (bytes == Py_None || !find_rows(given, picked, &rows))) /* Python may have changed them */
            goto decline;
    }

    ended = find_ends(packed, flags, rows.count);
    if (ended == Py_None)
        Py_SETREF(ended, PyObject_CallFunction(ask_flags, "On", packed, rows.count));
    if (ended)
        result = PyTuple_Pack(2, packed, ended);
    goto done;
decline:
    result = Py_NewRef(Py_None);
done:
    Py_DECREF(packed);
    Py_XDECREF(ended);
    return result;
}
