/* What the files of the kernel share. `compiled.pyi` says what each function does.
 *
 * A function that is given anything it cannot handle, such as another dtype, a strided array or an id whose file is not
 * mapped, *declines*: it returns None, and the caller runs the function's twin.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define DECLINE Py_RETURN_NONE
#define ID_LIMIT (INT64_C(1) << 52) /* so that an id is exact as a double, and sums of ids cannot overflow */

/* Memory is asked for this many rows at a time, before any of them is read, so that the cache misses overlap. */
#define BLOCK 256

extern PyTypeObject *ndarray_type, *numpy_scalar_type;
extern PyObject *detach_name, *numpy_name;

/* The memory of a C-contiguous array. It is valid while the caller has a reference to the array. */
typedef struct {
    void *data;
    Py_ssize_t count; /* of elements */
    Py_ssize_t size;  /* in bytes */
} View;

/* numpy's letter for the kind of a buffer's elements: 'b', 'i', 'u' or 'f'. It is 0 unless they are native numbers. */
char kind_of_format(const char *format);

/* Look at an ndarray, a memoryview or bytes. Returns false unless its elements are of this kind and size. */
bool view_of(PyObject *object, char kind, Py_ssize_t itemsize, bool writable, View *view);

#define ANY 0, 0 /* as kind and itemsize: all that is plain bytes */
#define INT64 'i', 8
#define FLOAT32 'f', 4
#define FLOAT64 'f', 8
enum { READ, WRITE };

/* A row of the column "links". It is also the state of a stream: the row that its next step will get. */
typedef struct {
    int64_t episode, position, prev;
} Links;

/* `packer` and `putter` check once what stays the same, and return a function that is bound to the result, its `state`.
 * That comes from `PyMem_Malloc`, and may point into `owner`. It is freed with the function, or if this fails. */
PyObject *bind_state(PyMethodDef *function, void *state, PyObject *owner);
#define STATE_OF(bound) PyCapsule_GetPointer(bound, NULL)
#define BOUND(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

#define FUNCTION(name) PyObject *kernel_##name(PyObject *Py_UNUSED(module), PyObject *args)
FUNCTION(packer);
FUNCTION(link);
FUNCTION(putter);
FUNCTION(bounds);
FUNCTION(gather);
FUNCTION(gather_ragged);
FUNCTION(scatter);
FUNCTION(follow);
FUNCTION(sum_rewards);
FUNCTION(resum);
FUNCTION(descend);
FUNCTION(choose);
FUNCTION(moments);
