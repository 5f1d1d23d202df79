/* From a caller's dict of values to the bytes of its rows. The twin is in `pack.py`. */

#include "kernel.h"

#include <float.h>
#include <math.h>

#define MAX_DEPTH 64
#define MAX_ROWS (1 << 24) /* so that no size can overflow */

/* Which rows to take of each value. */
typedef struct {
    Py_ssize_t given;      /* the length of the values' leading axis, or -1 for a single step, which has none */
    const int64_t *picked; /* the rows to take, or NULL for all. They are checked where they are used */
    Py_ssize_t count;      /* how many that is */
} Rows;

/* What a field's rows are like. */
typedef struct {
    char kind;
    Py_ssize_t itemsize, width; /* the width is the number of elements, and is 0 if they are not of a usual type */
    PyObject *shape;
    const char *clear, *set;    /* for a field that ends episodes, as in `pack.Flag`; otherwise NULL */
} Form;

/* As `pack.Plan`. */
typedef struct {
    PyObject *places, *convert, *ask_flags;
    Py_ssize_t num_fields;
    bool flags_are_usual;
    Form forms[];
} Plan;

/* The type of an element, and the memory of one or more. */
typedef struct {
    char kind;
    Py_ssize_t itemsize;
    char *data;
} Elements;

/* The value of an int, or -1. */
static Py_ssize_t number_of(PyObject *object) {
    int overflow;
    return PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : -1;
}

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
            Py_ssize_t at = number_of(place);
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
    if (source.kind == 'f' && source.itemsize == 8 && target.kind == 'f' && target.itemsize == 4) {
        int overflows = 0; /* this is the usual cast, and has a loop of its own that the compiler can vectorize */
        for (Py_ssize_t at = 0; at < count; at++)
            overflows += fabsf(((float *)target.data)[at] = (float)((double *)source.data)[at]) > FLT_MAX;
        if (!overflows)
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
static bool is_single_number(const Form *form) {
    return form->width == 1 && PyTuple_GET_SIZE(form->shape) <= 1;
}

static bool has_shape(const Py_buffer *array, const Form *form, Rows rows) {
    int leading = rows.given >= 0, axes = array->ndim - leading;
    if (axes < 0 || (leading && array->shape[0] != rows.given))
        return false;
    if (array->len != (leading ? rows.given : 1) * form->width * array->itemsize)
        return false;
    if (axes <= 1 && is_single_number(form))
        return true;
    if (axes != PyTuple_GET_SIZE(form->shape))
        return false;
    for (int axis = 0; axis < axes; axis++)
        if (number_of(PyTuple_GET_ITEM(form->shape, axis)) != array->shape[leading + axis])
            return false;
    return true;
}

static bool is_given(Py_ssize_t row, Rows rows) {
    return row >= 0 && row < rows.given;
}

static bool store_array(PyObject *value, const Form *form, Rows rows, Elements target) {
    Py_buffer array;
    if (PyObject_GetBuffer(value, &array, PyBUF_ND | PyBUF_FORMAT) < 0) { /* it is not contiguous */
        PyErr_Clear();
        return false;
    }
    Elements source = {kind_of_format(array.format), array.itemsize, array.buf};
    /* numpy shows a scalar such as a date as an array of its bytes. */
    bool stored = source.kind && (Py_IS_TYPE(value, ndarray_type) || array.ndim == 0) &&
                  ((uintptr_t)array.buf & (uintptr_t)(array.itemsize - 1)) == 0 && has_shape(&array, form, rows);
    if (stored && !rows.picked)
        stored = store_elements(source, target, rows.count * form->width);
    for (Py_ssize_t at = 0; stored && rows.picked && at < rows.count; at++) {
        if (!(stored = is_given(rows.picked[at], rows)))
            break;
        source.data = (char *)array.buf + rows.picked[at] * form->width * source.itemsize;
        stored = store_elements(source, target, form->width);
        target.data += form->width * target.itemsize;
    }
    PyBuffer_Release(&array);
    return stored;
}

/* A list with a Python number for each row. numpy gives a list one dtype first, so they must all have one type. */
static bool store_list(PyObject *list, Rows rows, Elements target) {
    if (PyList_GET_SIZE(list) != rows.given)
        return false;
    for (Py_ssize_t at = 0; at < rows.count; at++, target.data += target.itemsize) {
        Py_ssize_t row = rows.picked ? rows.picked[at] : at;
        if (!is_given(row, rows) || Py_TYPE(PyList_GET_ITEM(list, row)) != Py_TYPE(PyList_GET_ITEM(list, 0)) ||
            !store_python_number(PyList_GET_ITEM(list, row), target))
            return false;
    }
    return true;
}

/* If this fails, `convert` meets the same error, and knows what to do. Only one such as Ctrl-C's is left set. */
static bool store_tensor(PyObject *tensor, const Form *form, Rows rows, Elements target) {
    PyObject *detach = PyObject_GetAttr(tensor, detach_name);
    PyObject *array = detach ? PyObject_CallMethodNoArgs(tensor, numpy_name) : NULL;
    bool stored = array && Py_IS_TYPE(array, ndarray_type) && store_array(array, form, rows, target);
    if (!array && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    Py_XDECREF(detach);
    Py_XDECREF(array);
    return stored;
}

/* The bytes of a value's rows, or None if it is not one of the usual ones. */
static PyObject *pack_value(PyObject *value, const Form *form, Rows rows) {
    if (!form->width)
        DECLINE;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, rows.count * form->width * form->itemsize);
    if (!bytes)
        return NULL;
    Elements target = {form->kind, form->itemsize, PyBytes_AS_STRING(bytes)};
    bool stored;
    if (PyFloat_CheckExact(value) || PyLong_Check(value))
        stored = rows.given < 0 && is_single_number(form) && store_python_number(value, target);
    else if (Py_IS_TYPE(value, ndarray_type) || PyObject_TypeCheck(value, numpy_scalar_type))
        stored = store_array(value, form, rows, target);
    else if (PyList_CheckExact(value))
        stored = is_single_number(form) && store_list(value, rows, target);
    else
        stored = store_tensor(value, form, rows, target);
    if (stored)
        return bytes;
    Py_DECREF(bytes);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Set a byte for each step that ends its episode. Returns false unless every flag is plainly set or clear. */
static bool find_ends(const Plan *plan, PyObject *packed, char *ended, Py_ssize_t count) {
    memset(ended, 0, (size_t)count);
    for (Py_ssize_t place = 0; place < plan->num_fields; place++) {
        const Form *form = &plan->forms[place];
        if (!form->clear)
            continue;
        size_t size = (size_t)(form->width * form->itemsize);
        View rows;
        if (!view_of(PyList_GET_ITEM(packed, place), ANY, READ, &rows) || rows.size != count * (Py_ssize_t)size)
            return false;
        const char *row = rows.data;
        for (Py_ssize_t at = 0; at < count; at++, row += size) {
            if (size == 1 ? *row == *form->clear : memcmp(row, form->clear, size) == 0)
                continue;
            if (!form->set || memcmp(row, form->set, size) != 0)
                return false;
            ended[at] = 1;
        }
    }
    return plan->flags_are_usual;
}

/* Replace each value in `packed` by its bytes, and return that and the ends. `picked` holds `rows.picked`. */
static PyObject *pack_leaves(const Plan *plan, PyObject *packed, Rows rows, PyObject *picked) {
    for (Py_ssize_t at = 0; at < plan->num_fields; at++) {
        PyObject *value = PyList_GET_ITEM(packed, at), *bytes = pack_value(value, &plan->forms[at], rows);
        if (bytes == Py_None)
            Py_SETREF(bytes, PyObject_CallFunction(plan->convert, "nOnO", at, value, rows.given, picked));
        if (!bytes || bytes == Py_None)
            return bytes;
        PyList_SetItem(packed, at, bytes);
    }
    PyObject *ended = PyBytes_FromStringAndSize(NULL, rows.count);
    if (ended && !find_ends(plan, packed, PyBytes_AS_STRING(ended), rows.count))
        Py_SETREF(ended, PyObject_CallFunction(plan->ask_flags, "On", packed, rows.count));
    if (ended)
        Py_SETREF(ended, PyTuple_Pack(2, packed, ended));
    return ended;
}

/* Its arguments are `(step)`, or `(steps, count, picked)`. */
static PyObject *pack(PyObject *bound, PyObject *const *args, Py_ssize_t num_args) {
    const Plan *plan = STATE_OF(bound);
    Rows rows = {-1, NULL, 1};
    PyObject *picked = num_args == 3 ? args[2] : Py_None;
    if (num_args == 3)
        rows.given = rows.count = number_of(args[1]);
    if ((num_args != 1 && num_args != 3) || rows.count < 1 || rows.count > MAX_ROWS)
        DECLINE;
    if (picked != Py_None) {
        View view;
        if (!view_of(picked, INT64, READ, &view) || view.count > rows.given)
            DECLINE;
        rows = (Rows){rows.given, view.data, view.count};
    }
    PyObject *packed = PyList_New(plan->num_fields);
    if (!packed)
        return NULL;
    bool is_whole = find_leaves(args[0], plan->places, packed, 0) == plan->num_fields;
    PyObject *result = is_whole ? pack_leaves(plan, packed, rows, picked) : Py_NewRef(Py_None);
    Py_DECREF(packed);
    return result;
}

/* `parts` is an item of `packer`'s argument `forms`. */
static bool read_form(PyObject *parts, Form *form, bool *flags_are_usual) {
    Py_ssize_t clear_size, set_size;
    if (!PyArg_Parse(parts, "(cnnO!z#z#)", &form->kind, &form->itemsize, &form->width, &PyTuple_Type, &form->shape,
                     &form->clear, &clear_size, &form->set, &set_size))
        return false;
    Py_ssize_t size = form->itemsize;
    if ((size != 1 && size != 2 && size != 4 && size != 8) || form->width < 1 || form->width > INT32_MAX)
        form->width = 0;
    size = form->width ? form->width * size : -1;
    if (form->clear && clear_size != size) {
        form->clear = NULL;
        *flags_are_usual = false;
    }
    if (set_size != size)
        form->set = NULL;
    return true;
}

FUNCTION(packer) {
    static PyMethodDef function = BOUND(pack);
    PyObject *forms;
    Plan head = {.flags_are_usual = true};
    if (!PyArg_ParseTuple(args, "O!O!OO", &PyDict_Type, &head.places, &PyTuple_Type, &forms, &head.convert,
                          &head.ask_flags))
        return NULL;
    head.num_fields = PyTuple_GET_SIZE(forms);
    Plan *plan = PyMem_Malloc(sizeof(Plan) + (size_t)head.num_fields * sizeof(Form));
    if (!plan)
        return PyErr_NoMemory();
    *plan = head;
    for (Py_ssize_t at = 0; at < plan->num_fields; at++) {
        PyObject *parts = PyTuple_GET_ITEM(forms, at);
        if (!PyTuple_CheckExact(parts) || !read_form(parts, &plan->forms[at], &plan->flags_are_usual)) {
            PyMem_Free(plan);
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
        }
    }
    return bind_state(&function, plan, args);
}
