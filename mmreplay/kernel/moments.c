/* The extremes and the sums of each column of a matrix, in one pass. The twin is in `moments.py`. */

#include "kernel.h"

#define SLICE_ROWS 64 /* few enough to be summed in float32 */
#define TILE 512      /* columns whose running values stay in the fastest cache */
#define RUN 4         /* rows that are taken at once, so that the running values are loaded and stored less often */

typedef struct {
    View rows, shifts, least, most, sums, squares;
} Moments;

/* Define the function `name` for values of the type `Value`, whose distances from the shifts have the type `Real`. The
 * loops over the columns are simple enough for the compiler to vectorize. */
#define DEFINE_MOMENTS(name, Value, Real)                                                                              \
    static inline void name##_of_run(const Value *restrict rows, Py_ssize_t width, int run, Py_ssize_t tile,           \
                                     const Real *restrict shifts, Value *restrict least, Value *restrict most,         \
                                     Real *restrict sums, Real *restrict squares) {                                    \
        for (Py_ssize_t at = 0; at < tile; at++) {                                                                     \
            Value low = least[at], high = most[at];                                                                    \
            Real sum = 0, square = 0;                                                                                  \
            for (int row = 0; row < run; row++) {                                                                      \
                Value value = rows[row * width + at];                                                                  \
                Real distance = (Real)value - shifts[at];                                                              \
                low = low < value ? low : value;                                                                       \
                high = high > value ? high : value;                                                                    \
                sum += distance;                                                                                       \
                square += distance * distance;                                                                         \
            }                                                                                                          \
            least[at] = low;                                                                                           \
            most[at] = high;                                                                                           \
            sums[at] += sum;                                                                                           \
            squares[at] += square;                                                                                     \
        }                                                                                                              \
    }                                                                                                                  \
                                                                                                                       \
    static void name(const Moments *all) {                                                                             \
        Py_ssize_t width = all->shifts.count, count = all->rows.count / width;                                         \
        for (Py_ssize_t first = 0; first < count; first += SLICE_ROWS)                                                 \
            for (Py_ssize_t column = 0; column < width; column += TILE) {                                              \
                Py_ssize_t tile = Py_MIN(TILE, width - column), row = first, stop = Py_MIN(first + SLICE_ROWS, count); \
                const Value *rows = (const Value *)all->rows.data + column;                                            \
                const Real *shifts = (const Real *)all->shifts.data + column;                                          \
                Value *least = (Value *)all->least.data + column, *most = (Value *)all->most.data + column;            \
                Real sums[TILE] = {0}, squares[TILE] = {0};                                                            \
                for (; row + RUN <= stop; row += RUN)                                                                  \
                    name##_of_run(rows + row * width, width, RUN, tile, shifts, least, most, sums, squares);           \
                for (; row < stop; row++)                                                                              \
                    name##_of_run(rows + row * width, width, 1, tile, shifts, least, most, sums, squares);             \
                for (Py_ssize_t at = 0; at < tile; at++) {                                                             \
                    ((double *)all->sums.data)[column + at] += sums[at];                                               \
                    ((double *)all->squares.data)[column + at] += squares[at];                                         \
                }                                                                                                      \
            }                                                                                                          \
    }

DEFINE_MOMENTS(moments_of_float32, float, float)
DEFINE_MOMENTS(moments_of_float64, double, double)
DEFINE_MOMENTS(moments_of_uint8, uint8_t, float)

static const struct {
    char kind;
    Py_ssize_t itemsize, real_size;
    void (*function)(const Moments *);
} types[] = {{FLOAT32, 4, moments_of_float32}, {FLOAT64, 8, moments_of_float64}, {'u', 1, 4, moments_of_uint8}};

FUNCTION(moments) {
    PyObject *rows, *shifts, *least, *most, *sums, *squares;
    if (!PyArg_ParseTuple(args, "OOOOOO", &rows, &shifts, &least, &most, &sums, &squares))
        return NULL;
    Moments all;
    for (size_t at = 0; at < sizeof types / sizeof types[0]; at++) {
        char kind = types[at].kind;
        Py_ssize_t itemsize = types[at].itemsize;
        if (!view_of(rows, kind, itemsize, READ, &all.rows))
            continue;
        if (!view_of(shifts, 'f', types[at].real_size, READ, &all.shifts) ||
            !view_of(least, kind, itemsize, WRITE, &all.least) || !view_of(most, kind, itemsize, WRITE, &all.most) ||
            !view_of(sums, FLOAT64, WRITE, &all.sums) || !view_of(squares, FLOAT64, WRITE, &all.squares))
            DECLINE;
        Py_ssize_t width = all.shifts.count;
        if (!width || all.rows.count % width || all.least.count != width || all.most.count != width ||
            all.sums.count != width || all.squares.count != width)
            DECLINE;
        Py_BEGIN_ALLOW_THREADS
        types[at].function(&all);
        Py_END_ALLOW_THREADS
        Py_RETURN_TRUE;
    }
    DECLINE;
}
