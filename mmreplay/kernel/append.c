/* Linking new steps to their streams, and writing them to the maps of the open chunk. The twins are in `append.py`. */

#include "kernel.h"

/* The steps of one append, which all lie in one chunk. */
typedef struct {
    int64_t base, first;   /* the id of the chunk's first step, and that of the first new one */
    int64_t mark;          /* what the column "next" has for the newest step of a stream */
    Py_ssize_t count;
    const char *ended;
    const int64_t *owners; /* the stream of each step, or NULL if step `i` is of stream `i` */
    Links *streams;
    int64_t *next;         /* the chunk's column "next" */
} Append;

static Links *stream_of(const Append *append, Py_ssize_t step) {
    return &append->streams[append->owners ? append->owners[step] : step];
}

/* Complete `append`, which has its numbers and `next` already. Returns false if any index is out of bounds. */
static bool check(Append *append, Py_ssize_t split, PyObject *streams, PyObject *owners, PyObject *ended) {
    View streams_view, owners_view = {NULL, 0, 0};
    if (!view_of(streams, INT64, WRITE, &streams_view) || !PyBytes_CheckExact(ended) ||
        (owners != Py_None && !view_of(owners, INT64, READ, &owners_view)))
        return false;
    append->streams = streams_view.data;
    append->owners = owners_view.data;
    append->ended = PyBytes_AS_STRING(ended);
    append->count = PyBytes_GET_SIZE(ended);

    Py_ssize_t num_streams = streams_view.count / 3;
    if (append->base < 0 || append->first < append->base || append->first >= ID_LIMIT ||
        append->first - append->base + append->count > split ||
        append->count != (append->owners ? owners_view.count : num_streams))
        return false;
    for (Py_ssize_t step = 0; step < append->count; step++) {
        if (append->owners && (append->owners[step] < 0 || append->owners[step] >= num_streams))
            return false;
        if (stream_of(append, step)->prev >= append->first)
            return false;
    }
    return true;
}

/* Advance the streams, and fill in the new steps' rows of "links" and "next", and "next" of the steps before them.
 * Returns how many of those earlier steps it had to leave, because they lie in other chunks. */
static Py_ssize_t link_steps(const Append *append, Links *links, int64_t *new_next) {
    Py_ssize_t left = 0;
    for (Py_ssize_t step = 0; step < append->count; step++) {
        Links *stream = stream_of(append, step);
        int64_t id = append->first + step, prev = stream->prev;
        if (stream->position == 0 || prev < 0)
            stream->episode = id;
        links[step] = *stream;
        stream->position = append->ended[step] ? 0 : (int64_t)((uint64_t)stream->position + 1);
        stream->prev = id;

        new_next[step] = append->mark;
        if (prev >= append->first)
            new_next[prev - append->first] = id;
        else if (prev >= append->base)
            append->next[prev - append->base] = id;
        else if (prev >= 0)
            left++;
    }
    return left;
}

FUNCTION(link) {
    Append append;
    PyObject *next, *streams, *owners, *ended;
    if (!PyArg_ParseTuple(args, "OLLOOOL", &next, &append.base, &append.mark, &streams, &owners, &ended, &append.first))
        return NULL;
    View next_view;
    if (!view_of(next, INT64, WRITE, &next_view) || !check(&append, next_view.count, streams, owners, ended))
        DECLINE;
    append.next = next_view.data;
    PyObject *links = PyBytes_FromStringAndSize(NULL, append.count * (Py_ssize_t)sizeof(Links));
    PyObject *new_next = links ? PyBytes_FromStringAndSize(NULL, append.count * 8) : NULL;
    if (!new_next) {
        Py_XDECREF(links);
        return NULL;
    }
    Py_ssize_t left = link_steps(&append, (Links *)PyBytes_AS_STRING(links), (int64_t *)PyBytes_AS_STRING(new_next));
    return Py_BuildValue("NNn", links, new_next, left);
}

/* The places of the bookkeeping columns in `columns`. The fields' columns come after them. */
enum { LINKS, CHECK, NEXT, PRIORITY, FIELDS };

/* The open chunk. */
typedef struct {
    long long base, mark;
    Py_ssize_t split, checked_fields, most_steps, num_fields;
    struct {
        char *data;
        Py_ssize_t row_size;
    } columns[];
} Chunk;

/* Its arguments are those of `append.Put`. */
static PyObject *put(PyObject *bound, PyObject *const *args, Py_ssize_t num_args) {
    const Chunk *chunk = STATE_OF(bound);
    if (num_args != 6 || !PyList_CheckExact(args[2]) || !PyLong_CheckExact(args[4]) || !PyFloat_CheckExact(args[5]))
        DECLINE;
    PyObject *rows = args[2];
    int overflow; /* which gives -1 */
    Append append = {chunk->base, PyLong_AsLongLongAndOverflow(args[4], &overflow), chunk->mark,
                     .next = (int64_t *)chunk->columns[NEXT].data};
    if (!check(&append, chunk->split, args[0], args[1], args[3]) || append.count > chunk->most_steps ||
        PyList_GET_SIZE(rows) != chunk->num_fields)
        DECLINE;
    Py_ssize_t count = append.count, row = append.first - append.base;
    for (Py_ssize_t step = 0; step < count; step++)
        if (stream_of(&append, step)->prev >= 0 && stream_of(&append, step)->prev < append.base)
            DECLINE; /* the link from that step would have to be written to another file */
    Py_ssize_t links_size = count * (Py_ssize_t)sizeof(Links), checked_size = links_size;
    for (Py_ssize_t at = 0; at < chunk->num_fields; at++) {
        Py_ssize_t size = count * chunk->columns[FIELDS + at].row_size;
        if (!PyBytes_CheckExact(PyList_GET_ITEM(rows, at)) || PyBytes_GET_SIZE(PyList_GET_ITEM(rows, at)) != size)
            DECLINE;
        checked_size += at < chunk->checked_fields ? size : 0;
    }
    PyObject *checked = PyBytes_FromStringAndSize(NULL, checked_size);
    if (!checked)
        return NULL;

#define PLACE_IN(column) (chunk->columns[column].data + row * chunk->columns[column].row_size)
    char *end = PyBytes_AS_STRING(checked);
    link_steps(&append, (Links *)end, append.next + row);
    memcpy(PLACE_IN(LINKS), end, (size_t)links_size);
    end += links_size;
    for (Py_ssize_t at = 0; at < chunk->num_fields; at++) {
        const char *bytes = PyBytes_AS_STRING(PyList_GET_ITEM(rows, at));
        size_t size = (size_t)PyBytes_GET_SIZE(PyList_GET_ITEM(rows, at));
        memcpy(PLACE_IN(FIELDS + at), bytes, size);
        if (at < chunk->checked_fields)
            end = (char *)memcpy(end, bytes, size) + size;
    }
    memset(PLACE_IN(CHECK), 0, (size_t)count * 8);
    float priority = (float)PyFloat_AS_DOUBLE(args[5]);
    for (Py_ssize_t step = 0; step < count; step++)
        memcpy(PLACE_IN(PRIORITY) + 4 * step, &priority, 4);
    return checked;
}

FUNCTION(putter) {
    static PyMethodDef function = BOUND(put);
    static const Py_ssize_t row_sizes[FIELDS] = {[LINKS] = sizeof(Links), [CHECK] = 8, [NEXT] = 8, [PRIORITY] = 4};
    PyObject *columns;
    Chunk head;
    if (!PyArg_ParseTuple(args, "O!LLnnn", &PyTuple_Type, &columns, &head.base, &head.mark, &head.split,
                          &head.checked_fields, &head.most_steps))
        return NULL;
    head.num_fields = PyTuple_GET_SIZE(columns) - FIELDS;
    if (head.num_fields < 0 || head.split < 1)
        DECLINE;
    Chunk *chunk = PyMem_Malloc(sizeof(Chunk) + (size_t)PyTuple_GET_SIZE(columns) * sizeof(chunk->columns[0]));
    if (!chunk)
        return PyErr_NoMemory();
    *chunk = head;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(columns); at++) {
        View view;
        if (!view_of(PyTuple_GET_ITEM(columns, at), ANY, WRITE, &view) || view.size % head.split ||
            (at < FIELDS && (view.size / head.split != row_sizes[at] || (uintptr_t)view.data % 8))) {
            PyMem_Free(chunk);
            DECLINE;
        }
        chunk->columns[at].data = view.data;
        chunk->columns[at].row_size = view.size / head.split;
    }
    return bind_state(&function, chunk, columns);
}
