/* The plan's formulas, and all that follows from the sizes. */
#include <inttypes.h>
#include <math.h>

#include "si_private.h"

/* In the order of their names, which have each one's count of operands after them. */
enum {
    ADD,
    MUL,
    DIV,
    MOD,
    MIN,
    MAX,
    LESS,
    CHOOSE,
    REAL,
    FADD,
    FMUL,
    FDIV,
    FPOW,
    FSQRT,
    FLOG2,
    FFLOOR,
    FROUND,
    FLESS,
    FWHOLE,
    FSINGLE
};
static const struct {
    const char* name;
    uint32_t operands;
} ops[] = {{"add", 2},    {"mul", 2},    {"div", 2},    {"mod", 2},    {"min", 2},
           {"max", 2},    {"less", 2},   {"choose", 3}, {"real", 1},   {"fadd", 2},
           {"fmul", 2},   {"fdiv", 2},   {"fpow", 2},   {"fsqrt", 1},  {"flog2", 1},
           {"ffloor", 1}, {"fround", 1}, {"fless", 2},  {"fwhole", 1}, {"fsingle", 1}};

int si_find_op(const char* name, uint32_t operands)
{
    for (size_t at = 0; at < SI_COUNT(ops); at++)
        if (strcmp(ops[at].name, name) == 0 && ops[at].operands == operands) return (int)at;
    return -1;
}

static int64_t bits_of(double real)
{
    int64_t bits;
    memcpy(&bits, &real, sizeof bits);
    return bits;
}

static double real_in(int64_t bits)
{
    double real;
    memcpy(&real, &bits, sizeof real);
    return real;
}

static int64_t single_bits(double real)
{
    float single = (float)real;
    uint32_t bits;
    memcpy(&bits, &single, sizeof bits);
    return bits;
}

/* Whether a result near this one is well within 64 bits. */
static bool is_small(double estimate) { return fabs(estimate) < 9e18; }

static int64_t apply(int op, int64_t a, int64_t b, int64_t c, bool* overflows)
{
    double x = real_in(a), y = real_in(b);
    bool divides = op == DIV || op == MOD;
    if ((op == ADD && !is_small((double)a + (double)b)) ||
        (op == MUL && !is_small((double)a * (double)b)) || (divides && !is_small((double)a))) {
        *overflows = true;
        return 0;
    }
    bool rounds_up = divides && b && a % b && (a < 0) != (b < 0);
    switch (op) {
    case ADD: return a + b;
    case MUL: return a * b;
    case DIV: return b ? a / b - rounds_up : 0;
    case MOD: return b ? a % b + (rounds_up ? b : 0) : 0;
    case MIN: return a < b ? a : b;
    case MAX: return a > b ? a : b;
    case LESS: return a < b;
    case CHOOSE: return a ? b : c;
    case REAL: return bits_of((double)a);
    case FADD: return bits_of(x + y);
    case FMUL: return bits_of(x * y);
    case FDIV: return bits_of(x / y);
    case FPOW: return bits_of(pow(x, y));
    case FSQRT: return bits_of(sqrt(x));
    case FLOG2: return bits_of(log2(x));
    case FFLOOR: return bits_of(floor(x));
    case FROUND: return bits_of(nearbyint(x));
    case FLESS: return x < y;
    case FWHOLE: return is_small(x) ? (int64_t)x : 0;
    default: return single_bits(x);
    }
}

static SiResult evaluate(SiModel* model, const int64_t* sizes, int64_t* values)
{
    bool overflows = false;
    for (uint32_t at = 0; at < model->size_count; at++) {
        const SiSize* size = &model->sizes[at];
        int64_t value = values[at] = sizes[at];
        if (value < size->low || value > size->high || (value - size->low) % size->step)
            return si_fail(model, SI_ERROR_SIZE,
                           "%s is %" PRId64 ", which is out of range. The model was exported for "
                           "%" PRId64 " to %" PRId64 ", in steps of %" PRId64 ".",
                           size->name, value, size->low, size->high, size->step);
    }
    for (uint32_t at = 0; at < model->formula_count; at++) {
        const SiFormula* formula = &model->formulas[at];
        const SiNumber* x = formula->operands;
        values[model->size_count + at] =
            apply(formula->op, si_value(values, x[0]), si_value(values, x[1]),
                  si_value(values, x[2]), &overflows);
    }
    for (uint32_t at = 0; at < model->buffer_count; at++)
        overflows |= si_value(values, model->slots[at].bytes) < 0;
    if (overflows) return si_fail(model, SI_ERROR_SIZE, "These sizes are too large together.");
    for (uint32_t at = 0; at < model->condition_count; at++)
        if (!si_value(values, model->conditions[at].holds))
            return si_fail(model, SI_ERROR_SIZE, "The model does not take these sizes: %s.",
                           model->conditions[at].text);
    return SI_SUCCESS;
}

SiResult si_resize(SiModel* model, const int64_t* sizes)
{
    if (!model->is_open) return si_fail(model, SI_ERROR_USAGE, "The model did not open.");
    int64_t* values = model->trial_values;
    SiResult result = evaluate(model, sizes, values);
    if (result) return result;
    model->trial_values = model->values;
    model->values = values;
    for (uint32_t at = 0; at < model->buffer_count; at++) {
        SiBuffer* buffer = &model->buffers[at];
        const SiSlot* slot = &model->slots[at];
        buffer->bytes = (uint64_t)si_value(values, slot->bytes);
        buffer->bytes += at == model->workspace ? model->table_bytes : 0;
        buffer->room = (buffer->bytes + 15) / 16 * 16;
        for (uint32_t axis = 0; axis < buffer->rank; axis++)
            slot->shape[axis] = si_value(values, slot->lengths[axis]);
    }
    return SI_SUCCESS;
}

const SiSize* si_sizes(const SiModel* model, uint32_t* count)
{
    *count = model->is_open ? model->size_count : 0;
    return model->sizes;
}

const SiBuffer* si_buffers(const SiModel* model, uint32_t* count)
{
    *count = model->is_open ? model->buffer_count : 0;
    return model->buffers;
}
