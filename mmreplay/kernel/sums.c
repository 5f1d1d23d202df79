/* Arithmetic: discounted rewards, and the sum tree of priorities. The twins are in `rewards.py` and `tree.py`. */

#include "kernel.h"

FUNCTION(sum_rewards) {
    PyObject *chains_array, *rewards_array, *powers_array, *sums_array, *lasts_array, *discounts_array;
    View chains, rewards, powers, sums, lasts, discounts;
    if (!PyArg_ParseTuple(args, "OOOOOO", &chains_array, &rewards_array, &powers_array, &sums_array, &lasts_array,
                          &discounts_array))
        return NULL;
    if (!view_of(chains_array, INT64, READ, &chains) || !view_of(powers_array, FLOAT64, READ, &powers) ||
        !view_of(lasts_array, INT64, WRITE, &lasts) || !view_of(discounts_array, FLOAT32, WRITE, &discounts))
        DECLINE;
    bool is_single = view_of(rewards_array, FLOAT32, READ, &rewards) && view_of(sums_array, FLOAT32, WRITE, &sums);
    if (!is_single && !(view_of(rewards_array, FLOAT64, READ, &rewards) && view_of(sums_array, FLOAT64, WRITE, &sums)))
        DECLINE;
    Py_ssize_t count = lasts.count, length = powers.count - 1;
    if (length < 1 || chains.count / length != count || chains.count % length || rewards.count != chains.count ||
        sums.count != count || discounts.count != count)
        DECLINE;

    const double *power = powers.data;
    for (Py_ssize_t at = 0; at < count; at++) {
        const int64_t *chain = (int64_t *)chains.data + at * length;
        double sum = 0;
        Py_ssize_t used = 0;
        do {
            Py_ssize_t index = at * length + used;
            sum += power[used] * (is_single ? ((float *)rewards.data)[index] : ((double *)rewards.data)[index]);
        } while (++used < length && chain[used] >= 0);
        ((int64_t *)lasts.data)[at] = chain[used - 1];
        ((float *)discounts.data)[at] = (float)power[used];
        if (is_single)
            ((float *)sums.data)[at] = (float)sum;
        else
            ((double *)sums.data)[at] = sum;
    }
    Py_RETURN_TRUE;
}

#define FANOUT 16
#define MAX_LEVELS 16

/* The inner nodes of a tree: its levels from the lowest up, and the running sum of the highest. */
typedef struct {
    double *levels[MAX_LEVELS], *running_sum;
    Py_ssize_t depth, slots, top_nodes;
} Nodes;

static bool nodes_of(PyObject *levels, PyObject *running_sum, Nodes *nodes) {
    View view;
    nodes->depth = PyTuple_GET_SIZE(levels);
    if (nodes->depth < 1 || nodes->depth > MAX_LEVELS || !view_of(running_sum, FLOAT64, WRITE, &view) || !view.count)
        return false;
    nodes->running_sum = view.data;
    nodes->top_nodes = view.count;
    for (Py_ssize_t level = nodes->depth - 1, expected = view.count; level >= 0; level--) {
        if (!view_of(PyTuple_GET_ITEM(levels, level), FLOAT64, WRITE, &view) || view.count != expected)
            return false;
        nodes->levels[level] = view.data;
        nodes->slots = view.count;
        expected *= FANOUT;
    }
    return true;
}

/* Some groups of 16 ids, and all that it takes to work out their masses. */
typedef struct {
    int64_t start, stop;        /* the live ids */
    Py_ssize_t count, slots, lines;
    const int64_t *groups;
    const uint32_t *priorities; /* the bits of 16 floats for each group */
    const double *table;        /* see `mass_table` */
    const uint16_t *parked;     /* a bit for each id, by slot; or NULL */
} Leaves;

#define LEAVES_FORMAT "(OOOOLL)"
#define LEAVES_ARGUMENTS(arrays, leaves) &arrays[0], &arrays[1], &arrays[2], &arrays[3], &leaves.start, &leaves.stop

static bool leaves_of(PyObject *arrays[4], Leaves *leaves) {
    View groups, priorities, table, parked;
    if (!view_of(arrays[0], INT64, READ, &groups) || !view_of(arrays[1], FLOAT32, READ, &priorities) ||
        !view_of(arrays[2], FLOAT64, READ, &table) || !view_of(arrays[3], 'u', 2, READ, &parked) ||
        priorities.count != groups.count * FANOUT || table.count < 2)
        return false;
    leaves->count = groups.count;
    leaves->slots = parked.count;
    leaves->lines = table.count / 2;
    leaves->groups = groups.data;
    leaves->priorities = priorities.data;
    leaves->table = table.data;
    leaves->parked = parked.count ? parked.data : NULL;
    for (Py_ssize_t at = 0; at < groups.count; at++)
        if (leaves->groups[at] < 0 || leaves->groups[at] >= ID_LIMIT)
            return false;
    return true;
}

/* The masses of one group. An id that is parked or is not live has none. */
static void masses_of(const Leaves *leaves, Py_ssize_t at, double masses[FANOUT]) {
    const uint32_t *bits = leaves->priorities + at * FANOUT, last_line = (uint32_t)(leaves->lines - 1);
    const double *values = leaves->table, *slopes = leaves->table + leaves->lines;
    for (int child = 0; child < FANOUT; child++) {
        uint32_t line = Py_MIN(bits[child] >> 16, last_line);
        masses[child] = values[line] + slopes[line] * (bits[child] & 0xFFFF);
    }
    int64_t first = leaves->groups[at] * FANOUT;
    unsigned parked = leaves->parked ? leaves->parked[leaves->groups[at] % leaves->slots] : 0;
    if (parked || first < leaves->start || first + FANOUT > leaves->stop)
        for (int child = 0; child < FANOUT; child++)
            if (parked >> child & 1 || first + child < leaves->start || first + child >= leaves->stop)
                masses[child] = 0;
}

/* Four partial sums, so that an addition need not wait for the one before it. */
static inline double sum_of(const double masses[FANOUT]) {
    double sums[4];
    for (int at = 0; at < 4; at++)
        sums[at] = (masses[at] + masses[at + 4]) + (masses[at + 8] + masses[at + 12]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* Choose one of 16 children in proportion to its mass, given a number from [0, 1). */
static inline int choose_child(const double masses[FANOUT], double uniform) {
    double running_sum[FANOUT], sum = 0;
    for (int child = 0; child < FANOUT; child++)
        running_sum[child] = sum += masses[child];
    int passed = 0;
    for (int child = 0; child < FANOUT; child++) /* counting is faster than a branch that cannot be predicted */
        passed += running_sum[child] <= uniform * sum;
    return passed % FANOUT;
}

/* It goes by runs of 8, of which each is summed by itself, so that most additions need not wait for all before them. */
static void accumulate(const double *values, double *running_sum, Py_ssize_t count) {
    double before = 0;
    Py_ssize_t first = 0;
    for (; first + 8 <= count; first += 8) {
        double within = 0;
        for (int at = 0; at < 8; at++)
            running_sum[first + at] = before + (within += values[first + at]);
        before += within;
    }
    for (; first < count; first++)
        running_sum[first] = before += values[first];
}

FUNCTION(resum) {
    PyObject *levels, *running_sum, *arrays[4];
    Nodes nodes;
    Leaves leaves;
    if (!PyArg_ParseTuple(args, "O!O" LEAVES_FORMAT, &PyTuple_Type, &levels, &running_sum,
                          LEAVES_ARGUMENTS(arrays, leaves)))
        return NULL;
    if (!nodes_of(levels, running_sum, &nodes) || !leaves_of(arrays, &leaves))
        DECLINE;
    for (Py_ssize_t at = 0; at < leaves.count; at++) {
        double masses[FANOUT];
        masses_of(&leaves, at, masses);
        int64_t node = leaves.groups[at] % nodes.slots;
        nodes.levels[0][node] = sum_of(masses);
        for (Py_ssize_t level = 1; level < nodes.depth; level++) {
            node /= FANOUT;
            nodes.levels[level][node] = sum_of(nodes.levels[level - 1] + node * FANOUT);
        }
    }
    accumulate(nodes.levels[nodes.depth - 1], nodes.running_sum, nodes.top_nodes);
    Py_RETURN_TRUE;
}

FUNCTION(descend) {
    PyObject *levels, *running_sum, *uniforms_array, *groups_array;
    long long oldest_group;
    Nodes nodes;
    View uniforms, groups;
    if (!PyArg_ParseTuple(args, "O!OOLO", &PyTuple_Type, &levels, &running_sum, &uniforms_array, &oldest_group,
                          &groups_array))
        return NULL;
    if (!nodes_of(levels, running_sum, &nodes) || !view_of(uniforms_array, FLOAT64, READ, &uniforms) ||
        !view_of(groups_array, INT64, WRITE, &groups) || uniforms.count != (nodes.depth + 1) * groups.count ||
        oldest_group < 0 || oldest_group >= ID_LIMIT)
        DECLINE;
    const double *uniform = uniforms.data, total = nodes.running_sum[nodes.top_nodes - 1];
    int64_t oldest_slot = oldest_group % nodes.slots;
    for (Py_ssize_t first = 0; first < groups.count; first += BLOCK) {
        Py_ssize_t size = Py_MIN(BLOCK, groups.count - first);
        int64_t found[BLOCK] = {0};
        /* A binary search for the first node whose running sum is above the target, for all of the block in step. */
        for (Py_ssize_t left = nodes.top_nodes; left > 1; left -= left / 2)
            for (Py_ssize_t at = 0; at < size; at++)
                found[at] += (nodes.running_sum[found[at] + left / 2 - 1] <= uniform[first + at] * total) * (left / 2);
        for (Py_ssize_t level = nodes.depth - 2; level >= 0; level--) {
            const double *masses = nodes.levels[level], *own = uniform + (nodes.depth - level) * groups.count;
            for (Py_ssize_t at = 0; at < size; at++) {
                __builtin_prefetch(masses + found[at] * FANOUT);
                __builtin_prefetch(masses + found[at] * FANOUT + FANOUT - 1);
            }
            for (Py_ssize_t at = 0; at < size; at++)
                found[at] = found[at] * FANOUT + choose_child(masses + found[at] * FANOUT, own[first + at]);
        }
        for (Py_ssize_t at = 0; at < size; at++) {
            int64_t ahead = found[at] - oldest_slot;
            ((int64_t *)groups.data)[first + at] = oldest_group + (ahead < 0 ? ahead + nodes.slots : ahead);
        }
    }
    Py_RETURN_TRUE;
}

FUNCTION(choose) {
    PyObject *arrays[4], *uniforms_array, *ids_array;
    Leaves leaves;
    View uniforms, ids;
    if (!PyArg_ParseTuple(args, LEAVES_FORMAT "OO", LEAVES_ARGUMENTS(arrays, leaves), &uniforms_array, &ids_array))
        return NULL;
    if (!leaves_of(arrays, &leaves) || !view_of(uniforms_array, FLOAT64, READ, &uniforms) ||
        !view_of(ids_array, INT64, WRITE, &ids) || uniforms.count != leaves.count || ids.count != leaves.count)
        DECLINE;
    Py_ssize_t found = 0;
    for (Py_ssize_t at = 0; at < leaves.count; at++) {
        double masses[FANOUT];
        masses_of(&leaves, at, masses);
        int child = choose_child(masses, ((double *)uniforms.data)[at]);
        if (masses[child] > 0)
            ((int64_t *)ids.data)[found++] = leaves.groups[at] * FANOUT + child;
    }
    return PyLong_FromSsize_t(found);
}
