/* Opens a model. Every index in its plan is checked here, so that no later call has to.
 *
 * After a failure the readers return empty values, and the plan is refused at the end. */
#include <stdlib.h>

#include "si_private.h"

#define LARGEST_BYTES ((int64_t)1 << 56)
#define LARGEST_KERNEL ((uint64_t)1 << 28)
/* `item` is each of an array's values in turn, and `at` its position. */
#define EACH(model, at, item, array)                                                \
    for (const SiJson *whole_ = (array), *item = whole_ + 1; whole_; whole_ = NULL) \
        for (uint32_t at = 0; !(model)->failure && at < whole_->count; at++, item += item->span)
#define ROOM_FOR(model, type, array) (type*)si_allocate(model, (array)->count, sizeof(type))

static const SiJson nothing = {0, 0, 1, 0, ""};

static void require(SiModel* model, bool condition, const char* what)
{
    if (!condition && !model->failure)
        model->failure = si_fail(model, SI_ERROR_FOLDER,
                                 "%s/plan.json is not a valid plan: bad %s.", model->folder, what);
}

static const SiJson* of_kind(SiModel* model, const SiJson* value, char kind, const char* what)
{
    require(model, value->kind == kind, what);
    return value->kind == kind ? value : &nothing;
}

static const SiJson* field(const SiJson* object, const char* name)
{
    const SiJson* key = object + 1;
    for (uint32_t at = 0; object->kind == '{' && at < object->count; at++, key += 1 + key[1].span)
        if (strcmp(key->text, name) == 0) return key + 1;
    return &nothing;
}

static const SiJson* element(const SiJson* array, uint32_t at)
{
    if (array->kind != '[' || at >= array->count) return &nothing;
    for (array++; at; at--) array += array->span;
    return array;
}

static const SiJson* array(SiModel* model, const SiJson* object, const char* name)
{
    return of_kind(model, field(object, name), '[', name);
}

static const char* text(SiModel* model, const SiJson* object, const char* name)
{
    return of_kind(model, field(object, name), '"', name)->text;
}

static int64_t up_to(SiModel* model, const SiJson* value, int64_t most, const char* what)
{
    bool fits = value->kind == '0' && value->number >= 0 && value->number <= most;
    require(model, fits, what);
    return fits ? value->number : 0;
}

static uint32_t word(SiModel* model, const SiJson* value, const char* what)
{
    return (uint32_t)up_to(model, value, UINT32_MAX, what);
}

/* It may name the sizes, and the formulas that have been read. */
static SiNumber number(SiModel* model, const SiJson* value)
{
    SiNumber read = {value->number, -1};
    if (value->kind == '"' && value->text[0] == '$')
        read.index = strtoll(value->text + 1, NULL, 10);
    bool is_known = read.index >= 0 && read.index < model->size_count + model->formula_count;
    require(model, value->kind == '0' || is_known, "number");
    return read;
}

static void read_sizes(SiModel* model, const SiJson* plan)
{
    const SiJson *sizes = array(model, plan, "sizes"), *formulas = array(model, plan, "formulas");
    const SiJson* conditions = array(model, plan, "conditions");
    model->sizes = ROOM_FOR(model, SiSize, sizes);
    EACH(model, at, each, sizes) {
        SiSize* size = &model->sizes[model->size_count++];
        size->name = text(model, each, "name");
        size->low = up_to(model, field(each, "low"), INT64_MAX, "size");
        size->high = up_to(model, field(each, "high"), INT64_MAX, "size");
        size->example = up_to(model, field(each, "example"), INT64_MAX, "size");
        size->step = up_to(model, field(each, "step"), INT64_MAX, "size");
        require(model, size->step > 0, "size");
    }
    model->formulas = ROOM_FOR(model, SiFormula, formulas);
    EACH(model, at, each, formulas) {
        SiFormula* formula = &model->formulas[at];
        formula->op =
            si_find_op(of_kind(model, element(each, 0), '"', "op")->text, each->count - 1);
        require(model, formula->op >= 0, "op");
        for (uint32_t n = 1; n < each->count && !model->failure; n++)
            formula->operands[n - 1] = number(model, element(each, n));
        model->formula_count++;
    }
    model->conditions = ROOM_FOR(model, SiCondition, conditions);
    EACH(model, at, each, conditions) {
        SiCondition condition = {number(model, field(each, "holds")), text(model, each, "text")};
        model->conditions[model->condition_count++] = condition;
    }
    size_t values = (size_t)model->size_count + model->formula_count;
    model->values = (int64_t*)si_allocate(model, values, sizeof(int64_t));
    model->trial_values = (int64_t*)si_allocate(model, values, sizeof(int64_t));
}

static void read_files(SiModel* model, const SiJson* files)
{
    model->files = ROOM_FOR(model, SiFile, files);
    EACH(model, at, each, files) {
        SiFile* file = &model->files[model->file_count++];
        file->path = text(model, each, "path");
        file->checksum = text(model, each, "checksum");
        file->bytes = (uint64_t)up_to(model, field(each, "bytes"), LARGEST_BYTES, "file");
        require(model, !strstr(file->path, ".."), "path");
    }
}

static const SiFile* named_file(SiModel* model, const SiJson* object)
{
    const char* path = text(model, object, "file");
    for (uint32_t at = 0; at < model->file_count; at++)
        if (strcmp(model->files[at].path, path) == 0) return &model->files[at];
    require(model, false, "file");
    return NULL;
}

static void read_pieces(SiModel* model, const SiJson* buffer, SiSlot* slot)
{
    const SiJson* pieces = array(model, buffer, "pieces");
    int64_t room = up_to(model, field(buffer, "bytes"), LARGEST_BYTES, "weights");
    slot->file = named_file(model, buffer);
    slot->pieces = ROOM_FOR(model, SiPiece, pieces);
    EACH(model, at, each, pieces) {
        int64_t start = up_to(model, element(each, 0), LARGEST_BYTES, "piece");
        int64_t offset = up_to(model, element(each, 1), room, "piece");
        int64_t bytes = up_to(model, element(each, 2), room - offset, "piece");
        SiPiece piece = {(uint64_t)start, (uint64_t)offset, (uint64_t)bytes};
        slot->pieces[slot->piece_count++] = piece;
    }
}

static void read_tensor(SiModel* model, const SiJson* tensor, SiBuffer* buffer, SiSlot* slot)
{
    const SiJson* shape = array(model, tensor, "shape");
    buffer->dtype = text(model, tensor, "dtype");
    slot->written = up_to(model, field(tensor, "written"), 1, "buffer") != 0;
    slot->lengths = ROOM_FOR(model, SiNumber, shape);
    buffer->shape = slot->shape = ROOM_FOR(model, int64_t, shape);
    EACH(model, at, each, shape) slot->lengths[buffer->rank++] = number(model, each);
}

static void read_buffers(SiModel* model, const SiJson* buffers)
{
    static const char* const roles[] = {"input", "output",    "weights",
                                        "state", "workspace", "status"};
    uint32_t counts[SI_COUNT(roles)] = {0};
    model->buffers = ROOM_FOR(model, SiBuffer, buffers);
    model->slots = ROOM_FOR(model, SiSlot, buffers);
    EACH(model, at, each, buffers) {
        SiBuffer* buffer = &model->buffers[model->buffer_count++];
        SiSlot* slot = &model->slots[at];
        size_t role = 0;
        while (role < SI_STATUS && strcmp(roles[role], text(model, each, "role"))) role++;
        require(model, strcmp(roles[role], text(model, each, "role")) == 0, "role");
        counts[role]++;
        buffer->role = (SiRole)role;
        buffer->name = text(model, each, "name");
        buffer->dtype = "uint8";
        slot->bytes = number(model, field(each, "bytes"));
        slot->written = role != SI_WEIGHTS;
        if (role == SI_INPUT || role == SI_OUTPUT) read_tensor(model, each, buffer, slot);
        if (role == SI_WEIGHTS) read_pieces(model, each, slot);
        if (role == SI_WORKSPACE) model->workspace = at;
        if (role == SI_STATUS) model->status = at;
    }
    require(model, counts[SI_WORKSPACE] == 1 && counts[SI_STATUS] == 1, "buffers");
}

static void read_kernels(SiModel* model, const SiJson* kernels)
{
    model->kernels = ROOM_FOR(model, SiKernel, kernels);
    EACH(model, at, each, kernels) {
        SiKernel* kernel = &model->kernels[model->kernel_count++];
        const SiJson* checks = array(model, each, "checks");
        kernel->name = text(model, each, "name");
        kernel->subgroup = word(model, field(each, "subgroup"), "subgroup");
        const SiFile* file = kernel->file = named_file(model, each);
        require(model, file && file->bytes < LARGEST_KERNEL && file->bytes % 4 == 0, "kernel");
        kernel->checks = ROOM_FOR(model, const char*, checks);
        EACH(model, n, check, checks)
            kernel->checks[kernel->check_count++] =
                of_kind(model, element(check, 1), '"', "check")->text;
    }
}

static void read_dispatch(SiModel* model, const SiJson* given, SiDispatch* dispatch)
{
    const SiJson* arguments = array(model, given, "arguments");
    int64_t last_kernel = (int64_t)model->kernel_count - 1, last_buffer = model->buffer_count - 1;
    dispatch->kernel = (uint32_t)up_to(model, field(given, "kernel"), last_kernel, "kernel");
    dispatch->waits = up_to(model, field(given, "waits"), 1, "dispatch") != 0;
    dispatch->groups = number(model, field(given, "groups"));
    dispatch->arguments = ROOM_FOR(model, SiArgument, arguments);
    EACH(model, at, each, arguments) {
        SiArgument* argument = &dispatch->arguments[dispatch->argument_count++];
        bool is_address = each->kind == '[';
        argument->buffer = is_address ? up_to(model, element(each, 0), last_buffer, "address") : -1;
        argument->number = number(model, is_address ? element(each, 1) : each);
    }
}

static SiSequence read_sequence(SiModel* model, const SiJson* stages)
{
    size_t count = 0;
    uint64_t words = 0;
    EACH(model, stage, each, stages) count += of_kind(model, each, '[', "stage")->count;
    SiSequence sequence = {(SiDispatch*)si_allocate(model, count, sizeof(SiDispatch)), 0};
    EACH(model, stage, dispatches, stages) {
        EACH(model, at, each, dispatches) {
            SiDispatch* dispatch = &sequence.dispatches[sequence.count++];
            dispatch->stage = stage;
            read_dispatch(model, each, dispatch);
            words += dispatch->argument_count;
        }
    }
    if (8 * words > model->table_bytes) model->table_bytes = (8 * words + 255) / 256 * 256;
    return sequence;
}

static void read_family(SiModel* model, const SiJson* given, SiFamily* family)
{
    const SiJson *needs = array(model, given, "needs"), *matrices = array(model, given, "matrices");
    family->name = text(model, given, "name");
    family->vendor = word(model, field(given, "vendor"), "vendor");
    family->driver = word(model, field(given, "driver"), "driver");
    family->first_device = word(model, element(field(given, "devices"), 0), "devices");
    family->last_device = word(model, element(field(given, "devices"), 1), "devices");
    family->threads = word(model, field(given, "threads"), "threads");
    family->shared_bytes = word(model, field(given, "shared_bytes"), "shared_bytes");
    family->subgroup = word(model, field(given, "subgroup"), "subgroup");
    family->needs = ROOM_FOR(model, const char*, needs);
    EACH(model, at, each, needs)
        family->needs[family->need_count++] = of_kind(model, each, '"', "needs")->text;
    family->matrices = ROOM_FOR(model, SiMatrix, matrices);
    EACH(model, at, each, matrices) {
        SiMatrix* matrix = &family->matrices[family->matrix_count++];
        matrix->dtype = of_kind(model, element(each, 0), '"', "matrix")->text;
        matrix->m = word(model, element(each, 1), "matrix");
        matrix->n = word(model, element(each, 2), "matrix");
        matrix->k = word(model, element(each, 3), "matrix");
    }
    family->reset = read_sequence(model, array(model, given, "reset"));
    family->run = read_sequence(model, array(model, given, "run"));
}

static void read_plan(SiModel* model, const SiJson* plan)
{
    const SiJson* families = array(model, plan, "families");
    read_sizes(model, plan);
    read_files(model, array(model, plan, "files"));
    read_buffers(model, array(model, plan, "buffers"));
    read_kernels(model, array(model, plan, "kernels"));
    model->families = ROOM_FOR(model, SiFamily, families);
    EACH(model, at, each, families) {
        if (strcmp(text(model, each, "api"), "vulkan") == 0)
            read_family(model, each, &model->families[model->family_count++]);
    }
    model->table = (uint64_t*)si_allocate(model, (size_t)model->table_bytes, 1);
}

SiResult si_open(const char* folder, SiModel** opened)
{
    SiModel* model = *opened = (SiModel*)calloc(1, sizeof(SiModel));
    if (!model || !(model->folder = (char*)si_allocate(model, strlen(folder) + 1, 1)))
        return SI_ERROR_MEMORY;
    strcpy(model->folder, folder);

    char* json;
    size_t length;
    SiResult result = si_read_plan(model, &json, &length);
    if (result) return result;
    SiJson* plan = (SiJson*)calloc(length + 1, sizeof(SiJson));
    if (!plan) return si_fail(model, SI_ERROR_MEMORY, "The host is out of memory.");
    require(model, si_parse_json(json, plan), "JSON");
    if (!model->failure) read_plan(model, plan);
    free(plan);
    if ((result = model->failure) || (result = si_check_files(model))) return result;

    for (uint32_t at = 0; at < model->size_count; at++)
        model->values[at] = model->sizes[at].example;
    model->is_open = true;
    require(model, si_resize(model, model->values) == SI_SUCCESS, "example");
    model->is_open = !model->failure;
    return model->failure;
}

void si_close(SiModel* model)
{
    if (!model) return;
    si_detach(model);
    while (model->allocations) {
        void* block = model->allocations;
        model->allocations = *(void**)block;
        free(block);
    }
    free(model);
}

const char* si_error(const SiModel* model)
{
    return model ? model->error : "The host is out of memory.";
}
