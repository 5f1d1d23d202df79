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

/* Complete `append`, which has its three numbers already. Returns false if any index is out of bounds. */
static bool check(Append *append, PyObject *next, PyObject *streams, PyObject *owners, PyObject *ended) {
    View next_view, streams_view, owners_view = {NULL, 0, 0}, ended_view;
    if (!view_of(next, INT64, WRITE, &next_view) || !view_of(streams, INT64, WRITE, &streams_view) ||
        !view_of(ended, ANY, READ, &ended_view) || (owners != Py_None && !view_of(owners, INT64, READ, &owners_view)))
        return false;
    append->next = next_view.data;
    append->streams = streams_view.data;
    append->owners = owners_view.data;
    append->ended = ended_view.data;
    append->count = ended_view.size;

    Py_ssize_t num_streams = streams_view.count / 3;
    if (append->base < 0 || append->first < append->base || append->first >= ID_LIMIT ||
        append->first - append->base + append->count > next_view.count ||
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
    if (!check(&append, next, streams, owners, ended))
        DECLINE;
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

/* Where the `size` bytes of the new steps go in a column of a chunk of `split` rows. NULL if they do not fit. */
static char *place_in(PyObject *column, const Append *append, Py_ssize_t split, Py_ssize_t size) {
    View view;
    Py_ssize_t row_size = append->count == 1 ? size : size / append->count;
    if (!view_of(column, ANY, WRITE, &view) || row_size > INT32_MAX || row_size * append->count != size ||
        view.size != split * row_size)
        return NULL;
    return (char *)view.data + (append->first - append->base) * row_size;
}

FUNCTION(put) {
    Append append;
    PyObject *columns, *streams, *owners, *rows, *ended;
    Py_ssize_t split, checked_fields, most_steps;
    float priority;
    if (!PyArg_ParseTuple(args, "O!LLnnnOOO!OLf", &PyTuple_Type, &columns, &append.base, &append.mark, &split,
                          &checked_fields, &most_steps, &streams, &owners, &PyList_Type, &rows, &ended, &append.first,
                          &priority))
        return NULL;
    Py_ssize_t num_fields = PyList_GET_SIZE(rows);
    if (PyTuple_GET_SIZE(columns) != FIELDS + num_fields ||
        !check(&append, PyTuple_GET_ITEM(columns, NEXT), streams, owners, ended))
        DECLINE;
    Py_ssize_t count = append.count, row = append.first - append.base;
    if (count < 1 || count > most_steps || split > INT32_MAX || row + count > split)
        DECLINE;
    for (Py_ssize_t step = 0; step < count; step++)
        if (stream_of(&append, step)->prev >= 0 && stream_of(&append, step)->prev < append.base)
            DECLINE; /* the link from that step would have to be written to another file */

    /* The fields are copied first. If this declines halfway, they are past the cursor, where nobody reads them. */
    Py_ssize_t links_size = count * (Py_ssize_t)sizeof(Links), checked_size = links_size;
    for (Py_ssize_t at = 0; at < num_fields; at++) {
        PyObject *bytes = PyList_GET_ITEM(rows, at);
        if (!PyBytes_CheckExact(bytes))
            DECLINE;
        char *place = place_in(PyTuple_GET_ITEM(columns, FIELDS + at), &append, split, PyBytes_GET_SIZE(bytes));
        if (!place)
            DECLINE;
        memcpy(place, PyBytes_AS_STRING(bytes), (size_t)PyBytes_GET_SIZE(bytes));
        if (at < checked_fields)
            checked_size += PyBytes_GET_SIZE(bytes);
    }
    char *links = place_in(PyTuple_GET_ITEM(columns, LINKS), &append, split, links_size);
    char *checksums = place_in(PyTuple_GET_ITEM(columns, CHECK), &append, split, count * 8);
    char *priorities = place_in(PyTuple_GET_ITEM(columns, PRIORITY), &append, split, count * 4);
    if (!links || !checksums || !priorities)
        DECLINE;

    PyObject *checked = PyBytes_FromStringAndSize(NULL, checked_size);
    if (!checked)
        return NULL;
    char *end = PyBytes_AS_STRING(checked);
    link_steps(&append, (Links *)end, append.next + row);
    memcpy(links, end, (size_t)links_size);
    end += links_size;
    for (Py_ssize_t at = 0; at < num_fields && at < checked_fields; at++) {
        PyObject *bytes = PyList_GET_ITEM(rows, at);
        memcpy(end, PyBytes_AS_STRING(bytes), (size_t)PyBytes_GET_SIZE(bytes));
        end += PyBytes_GET_SIZE(bytes);
    }
    memset(checksums, 0, (size_t)count * 8);
    for (Py_ssize_t step = 0; step < count; step++)
        memcpy(priorities + 4 * step, &priority, 4);
    return checked;
}
