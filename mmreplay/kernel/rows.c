/* Reading and writing the rows of mapped columns by id, and following the links between steps. */

#include "kernel.h"

#include <time.h>

/* Getting the GIL back can take 5 ms. So it is kept for short work, and released once for long work. Work is long if it
 * is about this many bytes, or if it turns out to be slow, as when pages have to come from the disk. */
#define LONG_WORK (1 << 20)
#define MISS_COST 64 /* what finding a row counts for, in those bytes */
#define SLOW_NANOSECONDS 1000000
#define ROWS_PER_LOOK 32 /* at the clock */

typedef struct {
    PyThreadState *released;
    int64_t deadline;
    unsigned rows;
} Gil;

static void look_at_clock(Gil *gil) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now = time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
    if (!gil->deadline)
        gil->deadline = now + SLOW_NANOSECONDS;
    else if (now > gil->deadline)
        gil->released = PyEval_SaveThread();
}

/* Call this before touching so many rows. */
static inline void count_rows(Gil *gil, Py_ssize_t rows) {
    if (!gil->released && (gil->rows += (unsigned)rows) >= ROWS_PER_LOOK) {
        gil->rows = 0;
        look_at_clock(gil);
    }
}

/* Take the GIL back if need be, and return True, or decline. */
static PyObject *finish(Gil *gil, bool done) {
    if (gil->released)
        PyEval_RestoreThread(gil->released);
    return Py_NewRef(done ? Py_True : Py_None);
}

/* How the files of a store's columns lie in memory; see `Ring` in `store/encodings/ring.py`. */
typedef struct {
    Py_ssize_t split, slots, slot_rows;
    long long lap;    /* a multiple of `slots`. All chunks lie in the two laps of the ring that start there */
    double per_split; /* a reciprocal, since dividing 64-bit integers takes up to 90 cycles */
} Ring;

typedef struct {
    char *data;
    Py_ssize_t row_size;
    const int64_t *chunk_in_slot; /* the number of the file that is mapped in each slot, or -1 */
} Column;

/* Where an id's row is, in any column. */
typedef struct {
    int64_t chunk, slot, index;
} Place;

#define RING_FORMAT "(nnnL)"
#define RING_ARGUMENTS(ring) &ring.split, &ring.slots, &ring.slot_rows, &ring.lap

static bool check_ring(Ring *ring) {
    if (ring->split < 1 || ring->slot_rows < ring->split || ring->slot_rows > INT32_MAX || ring->slots < 1 ||
        ring->slots > INT32_MAX || ring->lap < 0)
        return false;
    ring->per_split = 1.0 / (double)ring->split;
    return true;
}

/* `maps` is `RawReader.maps`: the memory of all slots, and `chunk_in_slot`. */
static bool column_of(PyObject *maps, const Ring *ring, bool writable, Column *column) {
    View memory, chunks;
    if (!PyTuple_CheckExact(maps) || PyTuple_GET_SIZE(maps) != 2 ||
        !view_of(PyTuple_GET_ITEM(maps, 0), ANY, writable, &memory) ||
        !view_of(PyTuple_GET_ITEM(maps, 1), INT64, READ, &chunks) || chunks.count != ring->slots)
        return false;
    *column = (Column){memory.data, memory.size / (ring->slots * ring->slot_rows), chunks.data};
    return column->row_size > 0;
}

static inline Place locate(Ring ring, int64_t id) {
    const Place nowhere = {INT64_MAX, 0, 0}; /* no slot has this chunk */
    if (id < 0 || id >= ID_LIMIT)
        return nowhere;
    int64_t chunk = (int64_t)((double)id * ring.per_split), row = id - chunk * ring.split;
    if (row < 0 || row >= ring.split) { /* the product was rounded the wrong way */
        chunk = id / ring.split;
        row = id % ring.split;
    }
    int64_t slot = chunk - ring.lap;
    slot -= slot >= ring.slots ? ring.slots : 0;
    return slot < 0 || slot >= ring.slots ? nowhere : (Place){chunk, slot, slot * ring.slot_rows + row};
}

/* Every row is reached through this function. It returns NULL if the row's file is not mapped. */
static inline char *row_at(const Column *column, Place place) {
    return column->chunk_in_slot[place.slot] == place.chunk ? column->data + place.index * column->row_size : NULL;
}

/* The address need not be valid. */
static inline void prefetch(const void *row, Py_ssize_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)row + (uintptr_t)offset));
}

/* With a constant size, the compiler makes `memcpy` a single instruction. */
static inline void copy_row(char *target, const char *source, Py_ssize_t size) {
    if (size == 1)
        *target = *source;
    else if (size == 4)
        memcpy(target, source, 4);
    else if (size == 8)
        memcpy(target, source, 8);
    else
        memcpy(target, source, (size_t)size);
}

FUNCTION(bounds) {
    PyObject *array;
    View view;
    if (!PyArg_ParseTuple(args, "O", &array))
        return NULL;
    if (!view_of(array, INT64, READ, &view) || !view.count)
        DECLINE;
    const int64_t *values = view.data;
    int64_t least = values[0], most = values[0];
    for (Py_ssize_t at = 1; at < view.count; at++) {
        least = Py_MIN(least, values[at]);
        most = Py_MAX(most, values[at]);
    }
    return Py_BuildValue("LL", (long long)least, (long long)most);
}

typedef struct {
    Column column;
    char *out;
} Job;

static bool gather_rows(Ring ring, const int64_t *ids, Py_ssize_t count, const Job *jobs, size_t num_jobs, Gil *gil) {
    for (Py_ssize_t first = 0; first < count; first += BLOCK) {
        Py_ssize_t size = Py_MIN(BLOCK, count - first);
        Place places[BLOCK];
        for (Py_ssize_t at = 0; at < size; at++)
            places[at] = locate(ring, ids[first + at]);
        for (const Job *job = jobs; job < jobs + num_jobs; job++) {
            Column column = job->column;
            for (Py_ssize_t at = 0; at < size; at++) {
                const char *row = row_at(&column, places[at]);
                if (!row)
                    return false;
                prefetch(row, 0);
                if (column.row_size > 8)
                    prefetch(row, Py_MIN(column.row_size - 1, 64));
            }
        }
        for (const Job *job = jobs; job < jobs + num_jobs; job++) {
            Column column = job->column;
            char *out = job->out + first * column.row_size;
            for (Py_ssize_t at = 0; at < size;) {
                Py_ssize_t until = Py_MIN(at + ROWS_PER_LOOK, size);
                count_rows(gil, until - at);
                for (; at < until; at++, out += column.row_size)
                    copy_row(out, column.data + places[at].index * column.row_size, column.row_size);
            }
        }
    }
    return true;
}

FUNCTION(gather) {
    Ring ring;
    PyObject *ids_array, *columns, *outs;
    View ids, out;
    if (!PyArg_ParseTuple(args, RING_FORMAT "OO!O!", RING_ARGUMENTS(ring), &ids_array, &PyTuple_Type, &columns,
                          &PyTuple_Type, &outs))
        return NULL;
    Py_ssize_t num_jobs = PyTuple_GET_SIZE(columns), work = 0;
    if (!check_ring(&ring) || !view_of(ids_array, INT64, READ, &ids) || PyTuple_GET_SIZE(outs) != num_jobs)
        DECLINE;
    Job *jobs = PyMem_New(Job, (size_t)num_jobs);
    if (!jobs)
        return PyErr_NoMemory();
    bool ok = true;
    for (Py_ssize_t at = 0; ok && at < num_jobs; at++) {
        ok = column_of(PyTuple_GET_ITEM(columns, at), &ring, READ, &jobs[at].column) &&
             view_of(PyTuple_GET_ITEM(outs, at), ANY, WRITE, &out) && out.size / jobs[at].column.row_size == ids.count;
        if (ok) {
            jobs[at].out = out.data;
            work += out.size + ids.count * MISS_COST;
        }
    }
    Gil gil = {.released = ok && work >= LONG_WORK ? PyEval_SaveThread() : NULL};
    PyObject *result = finish(&gil, ok && gather_rows(ring, ids.data, ids.count, jobs, (size_t)num_jobs, &gil));
    PyMem_Free(jobs);
    return result;
}

/* Find the value of a ragged row in an indexed file; see `store/encodings/indexed.py` and `schema/text.py`. */
static bool find_value(View file, int64_t place, Py_ssize_t split, View *value) {
    uint64_t entry[2], size = (uint64_t)file.size; /* the row's offset and length */
    uint32_t header[2];                            /* the number of values, and the size of the first */
    if (place < 0 || place >= split || split > file.size / (Py_ssize_t)sizeof entry)
        return false;
    memcpy(entry, (char *)file.data + (size_t)place * sizeof entry, sizeof entry);
    if (entry[0] < (size_t)split * sizeof entry || entry[0] > size || entry[1] > size - entry[0] ||
        entry[1] < sizeof header)
        return false;
    char *row = (char *)file.data + entry[0];
    memcpy(header, row, sizeof header);
    *value = (View){row + sizeof header, header[1], header[1]};
    return header[0] == 1 && header[1] == entry[1] - sizeof header;
}

static PyObject *padded(const View *values, Py_ssize_t count, Py_ssize_t longest) {
    if (longest && count > PY_SSIZE_T_MAX / 2 / longest)
        return PyErr_NoMemory();
    PyObject *result = PyByteArray_FromStringAndSize(NULL, 0);
    if (!result || PyByteArray_Resize(result, count * longest) < 0) {
        Py_XDECREF(result);
        return NULL;
    }
    char *out = PyByteArray_AS_STRING(result);
    Gil gil = {count * longest >= LONG_WORK ? PyEval_SaveThread() : NULL, 0, 0};
    for (const View *value = values; value < values + count; value++, out += longest) {
        count_rows(&gil, 1);
        memcpy(out, value->data, (size_t)value->size);
        memset(out + value->size, 0, (size_t)(longest - value->size));
    }
    Py_DECREF(finish(&gil, true));
    return result;
}

FUNCTION(gather_ragged) {
    PyObject *maps, *which_array, *places_array, *lengths_array;
    Py_ssize_t split, item_size;
    View which, places, lengths;
    if (!PyArg_ParseTuple(args, "O!OOnnO", &PyTuple_Type, &maps, &which_array, &places_array, &split, &item_size,
                          &lengths_array))
        return NULL;
    if (!view_of(which_array, INT64, READ, &which) || !view_of(places_array, INT64, READ, &places) ||
        !view_of(lengths_array, INT64, WRITE, &lengths) || places.count != which.count ||
        lengths.count != which.count || item_size < 1)
        DECLINE;
    Py_ssize_t num_files = PyTuple_GET_SIZE(maps), count = which.count, longest = 0;
    View *files = PyMem_Malloc((size_t)(num_files + count + 1) * sizeof(View));
    if (!files)
        return PyErr_NoMemory();
    View *values = files + num_files;
    bool sound = true;
    for (Py_ssize_t at = 0; sound && at < num_files; at++)
        sound = view_of(PyTuple_GET_ITEM(maps, at), ANY, READ, &files[at]);
    Gil gil = {0};
    for (Py_ssize_t at = 0; sound && at < count; at++) {
        count_rows(&gil, 1);
        int64_t file = ((const int64_t *)which.data)[at], place = ((const int64_t *)places.data)[at];
        sound = file >= 0 && file < num_files && find_value(files[file], place, split, &values[at]) &&
                values[at].size % item_size == 0;
        if (sound) {
            ((int64_t *)lengths.data)[at] = values[at].size / item_size;
            longest = Py_MAX(longest, values[at].size);
        }
    }
    PyObject *result = finish(&gil, sound);
    if (sound)
        Py_SETREF(result, padded(values, count, longest));
    PyMem_Free(files);
    return result;
}

FUNCTION(scatter) {
    Ring ring;
    PyObject *ids_array, *maps, *rows_array;
    View ids, rows;
    Column column;
    if (!PyArg_ParseTuple(args, RING_FORMAT "OOO", RING_ARGUMENTS(ring), &ids_array, &maps, &rows_array))
        return NULL;
    if (!check_ring(&ring) || !view_of(ids_array, INT64, READ, &ids) || !column_of(maps, &ring, WRITE, &column) ||
        !view_of(rows_array, ANY, READ, &rows) || rows.size / column.row_size != ids.count)
        DECLINE;
    Gil gil = {.released = NULL};
    for (Py_ssize_t at = 0; at < ids.count; at++) {
        char *row = row_at(&column, locate(ring, ((int64_t *)ids.data)[at]));
        if (!row)
            return finish(&gil, false); /* the twin writes the same rows again */
        count_rows(&gil, 1);
        copy_row(row, (char *)rows.data + at * column.row_size, column.row_size);
    }
    return finish(&gil, true);
}

typedef struct {
    Ring ring;
    Column links, next;
    int64_t start, stop; /* the live ids */
    Py_ssize_t length;
    int across_episodes, backward;
} Walk;

/* Most streams' steps lie side by side. So with a chain's first row, one up to this far along is asked for too. */
#define ROWS_AHEAD 8

/* Fill `count` chains, whose first ids are there already. They advance together, so that their cache misses overlap. */
static bool walk_chains(const Walk walk, int64_t *chains, Py_ssize_t count, Gil *gil) {
    const Links *links[BLOCK];
    const int64_t *next[BLOCK];
    Py_ssize_t ahead = (Py_MIN(walk.length, ROWS_AHEAD) - 1) * (walk.backward ? -1 : 1);
    for (Py_ssize_t hop = 0; hop < walk.length; hop++, ahead = 0) {
        bool needs_next = !walk.backward && hop + 1 < walk.length;
        for (Py_ssize_t at = 0; at < count; at++) { /* find the rows of each chain's candidate for this hop */
            int64_t *id = &chains[at * walk.length + hop];
            if (*id < walk.start || *id >= walk.stop) {
                *id = -1;
                continue;
            }
            Place place = locate(walk.ring, *id);
            if (!(links[at] = (const Links *)row_at(&walk.links, place)))
                return false;
            if (needs_next && !(next[at] = (const int64_t *)row_at(&walk.next, place)))
                return false;
            prefetch(links[at], offsetof(Links, position));
            prefetch(links[at], ahead * (Py_ssize_t)sizeof(Links) + (Py_ssize_t)offsetof(Links, prev));
            if (needs_next)
                prefetch(next[at], 0);
        }
        for (Py_ssize_t at = 0; at < count; at++) { /* confirm it, and name the candidate after it */
            int64_t *id = &chains[at * walk.length + hop], after = -1;
            count_rows(gil, 1);
            bool may_cross = *id >= 0 && (walk.across_episodes || (hop || walk.backward ? links[at]->position : 1));
            if (may_cross && walk.backward)
                after = links[at]->prev;
            else if (may_cross && (hop == 0 || links[at]->prev == id[-1])) /* "next" is only a hint */
                after = needs_next ? *next[at] : -1;
            else if (!walk.backward)
                *id = -1;
            if (hop + 1 < walk.length)
                id[1] = after;
        }
    }
    return true;
}

FUNCTION(follow) {
    Walk walk;
    PyObject *links, *next, *ids_array, *chains_array;
    View ids, chains;
    if (!PyArg_ParseTuple(args, RING_FORMAT "OOLLOOpp", RING_ARGUMENTS(walk.ring), &links, &next, &walk.start,
                          &walk.stop, &ids_array, &chains_array, &walk.across_episodes, &walk.backward))
        return NULL;
    if (!check_ring(&walk.ring) || walk.start < 0 || !view_of(ids_array, INT64, READ, &ids) || !ids.count ||
        !view_of(chains_array, INT64, WRITE, &chains) || chains.count < ids.count || chains.count % ids.count)
        DECLINE;
    if (!column_of(links, &walk.ring, READ, &walk.links) || walk.links.row_size != sizeof(Links) ||
        (uintptr_t)walk.links.data % 8)
        DECLINE;
    if (!walk.backward &&
        (!column_of(next, &walk.ring, READ, &walk.next) || walk.next.row_size != 8 || (uintptr_t)walk.next.data % 8))
        DECLINE;
    walk.length = chains.count / ids.count;
    for (Py_ssize_t at = 0; at < ids.count; at++)
        ((int64_t *)chains.data)[at * walk.length] = ((int64_t *)ids.data)[at];
    Gil gil = {.released = NULL};
    bool done = true;
    for (Py_ssize_t first = 0; done && first < ids.count; first += BLOCK)
        done = walk_chains(walk, (int64_t *)chains.data + first * walk.length, Py_MIN(BLOCK, ids.count - first), &gil);
    return finish(&gil, done);
}
