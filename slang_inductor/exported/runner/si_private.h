/* What the runner's files share. */
#ifndef SI_PRIVATE_H
#define SI_PRIVATE_H

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "si_model.h"

#define SI_FORMAT 1
#define SI_COUNT(array) (sizeof(array) / sizeof((array)[0]))
/* C++ has no designated initialisers before C++20. */
#define SI_STRUCT(type, name, tag) \
    type name;                     \
    memset(&name, 0, sizeof name); \
    name.sType = VK_STRUCTURE_TYPE_##tag

/* A constant, or the value at `index` if that is not negative. */
typedef struct SiNumber {
    int64_t constant, index;
} SiNumber;

typedef struct SiFormula {
    int op;
    SiNumber operands[3];
} SiFormula;

typedef struct SiCondition {
    SiNumber holds;
    const char* text;
} SiCondition;

typedef struct SiFile {
    const char *path, *checksum;
    uint64_t bytes;
} SiFile;

/* Some bytes of a file, and where they go. */
typedef struct SiPiece {
    uint64_t start, offset, bytes;
} SiPiece;

/* The private side of an SiBuffer. */
typedef struct SiSlot {
    SiNumber bytes, *lengths;
    int64_t* shape;
    bool written;
    const SiFile* file;
    SiPiece* pieces;
    uint32_t piece_count;
    VkBuffer bound;
    uint64_t bound_offset, bound_bytes, address;
} SiSlot;

typedef struct SiKernel {
    const char *name, **checks;
    const SiFile* file;
    uint32_t subgroup, check_count;
    VkPipeline pipeline;
} SiKernel;

/* A number, plus the address of `buffer` if that is not negative. */
typedef struct SiArgument {
    int64_t buffer;
    SiNumber number;
} SiArgument;

typedef struct SiDispatch {
    uint32_t kernel, stage, argument_count;
    bool waits;
    SiNumber groups;
    SiArgument* arguments;
} SiDispatch;

typedef struct SiSequence {
    SiDispatch* dispatches;
    uint32_t count;
} SiSequence;

typedef struct SiMatrix {
    const char* dtype;
    uint32_t m, n, k;
} SiMatrix;

typedef struct SiFamily {
    const char *name, **needs;
    uint32_t vendor, driver, first_device, last_device, threads, shared_bytes, subgroup;
    uint32_t need_count, matrix_count;
    SiMatrix* matrices;
    SiSequence reset, run;
} SiFamily;

struct SiModel {
    void* allocations; /* Each starts with the address of the one before it. */
    SiResult failure;  /* While the plan is read: its first. */
    bool is_open;
    char error[1024], *folder;

    uint32_t size_count, formula_count, condition_count, buffer_count;
    uint32_t file_count, kernel_count, family_count, workspace, status;
    SiSize* sizes;
    SiFormula* formulas;
    SiCondition* conditions;
    SiBuffer* buffers;
    SiSlot* slots;
    SiFile* files;
    SiKernel* kernels;
    SiFamily* families;

    int64_t *values, *trial_values; /* The sizes, and then each formula's. */
    uint64_t *table, table_bytes;   /* The kernels' arguments, which start the workspace. */

    struct SiWanted* wanted; /* What SiNeeds points to. */
    const SiFamily* family;  /* It is set once the pipelines are built. */
    VkDevice device;
    VkPipelineLayout layout;
};

/* A value's children follow it. An object's are a key, its value, a key, and so on. */
typedef struct SiJson {
    char kind; /* One of [ { " and 0 for a number, true or false, and n for null. */
    uint32_t count;
    size_t span; /* With all that it contains. */
    int64_t number;
    const char* text;
} SiJson;

/* si_json.c. The text ends with a zero, and its strings are decoded where they lie. `values` has
 * room for one more than it has characters. */
bool si_parse_json(char* text, SiJson* values);

/* si_files.c */
SiResult si_fail(SiModel* model, SiResult result, const char* format, ...);
void* si_allocate(SiModel* model, size_t count, size_t size); /* Zeroed, until si_close. */
SiResult si_read_plan(SiModel* model, char** text, size_t* length);
SiResult si_check_files(SiModel* model);
SiResult si_read_file(SiModel* model, const SiFile* file, const SiPiece* pieces, uint32_t count,
                      void* destination);

/* si_sizes.c */
int si_find_op(const char* name, uint32_t operands); /* Negative if there is none. */
static inline int64_t si_value(const int64_t* values, SiNumber number)
{
    return number.index < 0 ? number.constant : values[number.index];
}

/* si_device.c */
void si_detach(SiModel* model);

#endif
