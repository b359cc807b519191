/* Reads a folder's files, and holds them to their checksums. */
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "si_private.h"

#define CHUNK_BYTES ((size_t)1 << 18)
#define CURE "Copy the folder again, or export the model again."
#define SEAL "\"checksum\": \"%016" PRIx64 "%016" PRIx64 "\"}\n"
#define SEAL_BYTES 48

SiResult si_fail(SiModel* model, SiResult result, const char* format, ...)
{
    va_list values;
    va_start(values, format);
    vsnprintf(model->error, sizeof model->error, format, values);
    va_end(values);
    return result;
}

static SiResult out_of_memory(SiModel* model)
{
    return model->failure = si_fail(model, SI_ERROR_MEMORY, "The host is out of memory.");
}

void* si_allocate(SiModel* model, size_t count, size_t size)
{
    const size_t head = 16;
    char* block = count < SIZE_MAX / 2 / size ? (char*)calloc(1, head + count * size) : NULL;
    if (!block) {
        out_of_memory(model);
        return NULL;
    }
    *(void**)block = model->allocations;
    model->allocations = block;
    return block + head;
}

/* Fletcher's. The last word is padded with zeros, where it lies. */
static void add_to_sums(uint64_t sums[2], uint32_t* words, size_t bytes)
{
    uint64_t first = sums[0], second = sums[1];
    memset((char*)words + bytes, 0, (4 - bytes % 4) % 4);
    for (const uint32_t* end = words + (bytes + 3) / 4; words < end; words++) {
        first += *words;
        second += first;
    }
    sums[0] = first;
    sums[1] = second;
}

static FILE* open_file(const SiModel* model, const char* path)
{
    char whole[4096];
    errno = ENAMETOOLONG;
    int length = snprintf(whole, sizeof whole, "%s/%s", model->folder, path);
    return length < (int)sizeof whole ? fopen(whole, "rb") : NULL;
}

static SiResult damaged(SiModel* model, const char* path)
{
    return si_fail(model, SI_ERROR_FOLDER, "%s/%s is truncated or edited. " CURE, model->folder,
                   path);
}

static SiResult check_seal(SiModel* model, char* text, size_t length)
{
    /* A later format may be sealed in another way, but it starts like this. */
    int format = 0, end = 0;
    char head[32], found[SEAL_BYTES], wanted[SEAL_BYTES + 1];
    uint64_t sums[2] = {0, 0};
    snprintf(head, sizeof head, "%.24s", text);
    if (sscanf(head, "{\"format\": %9d,%n", &format, &end) == 1 && end && format > SI_FORMAT)
        return si_fail(model, SI_ERROR_FORMAT,
                       "%s/plan.json has format %d, and this runner reads up to format %d. Build "
                       "the runner that came with it.",
                       model->folder, format, SI_FORMAT);
    if (!end || length < SEAL_BYTES) return damaged(model, "plan.json");
    char* seal = text + length - SEAL_BYTES;
    memcpy(found, seal, SEAL_BYTES);
    add_to_sums(sums, (uint32_t*)text, length - SEAL_BYTES);
    memcpy(seal, found, SEAL_BYTES);
    snprintf(wanted, sizeof wanted, SEAL, sums[0], sums[1]);
    return memcmp(found, wanted, SEAL_BYTES) ? damaged(model, "plan.json") : SI_SUCCESS;
}

SiResult si_read_plan(SiModel* model, char** text, size_t* length)
{
    FILE* stream = open_file(model, "plan.json");
    if (!stream)
        return si_fail(model, SI_ERROR_FOLDER, "%s is not an exported model: plan.json: %s.",
                       model->folder, strerror(errno));
    long size = fseek(stream, 0, SEEK_END) ? 0 : ftell(stream);
    size = size < 0 || size > INT32_MAX ? 0 : size;
    rewind(stream);
    *text = (char*)si_allocate(model, (size_t)size + 1, 1);
    *length = *text ? fread(*text, 1, (size_t)size, stream) : 0;
    fclose(stream);
    return *text ? check_seal(model, *text, *length) : SI_ERROR_MEMORY;
}

SiResult si_read_file(SiModel* model, const SiFile* file, const SiPiece* pieces, uint32_t count,
                      void* destination)
{
    FILE* stream = open_file(model, file->path);
    if (!stream)
        return si_fail(model, SI_ERROR_FOLDER, "%s/%s cannot be read: %s. " CURE, model->folder,
                       file->path, strerror(errno));
    /* Mapped memory may be very slow to read, so the sums are taken here. */
    uint32_t* chunk = (uint32_t*)malloc(CHUNK_BYTES);
    uint64_t done = 0, sums[2] = {0, 0};
    size_t got;
    while (chunk && done <= file->bytes && (got = fread(chunk, 1, CHUNK_BYTES, stream))) {
        add_to_sums(sums, chunk, got);
        for (uint32_t at = 0; at < count; at++) {
            uint64_t first = pieces[at].start, end = first + pieces[at].bytes;
            uint64_t from = first > done ? first : done, to = end < done + got ? end : done + got;
            if (from < to)
                memcpy((char*)destination + pieces[at].offset + (from - first),
                       (char*)chunk + (from - done), (size_t)(to - from));
        }
        done += got;
    }
    fclose(stream);
    if (!chunk) return out_of_memory(model);
    free(chunk);
    char checksum[33];
    snprintf(checksum, sizeof checksum, "%016" PRIx64 "%016" PRIx64, sums[0], sums[1]);
    bool is_whole = done == file->bytes && strcmp(checksum, file->checksum) == 0;
    return is_whole ? SI_SUCCESS : damaged(model, file->path);
}

static bool is_of_kind(const SiFile* file, const char* suffix)
{
    const char* dot = strrchr(file->path, '.');
    return dot && strcmp(dot, suffix) == 0;
}

/* Weights are checked as they are read. The Slang may be left out, and the C may be edited. */
SiResult si_check_files(SiModel* model)
{
    SiResult result = SI_SUCCESS;
    for (uint32_t at = 0; at < model->file_count && !result; at++) {
        const SiFile* file = &model->files[at];
        FILE* source = is_of_kind(file, ".slang") ? open_file(model, file->path) : NULL;
        if (source || is_of_kind(file, ".spv")) result = si_read_file(model, file, NULL, 0, NULL);
        if (source) fclose(source);
    }
    return result;
}

SiResult si_read_weights(SiModel* model, uint32_t buffer, void* destination)
{
    if (!model->is_open || buffer >= model->buffer_count || !model->slots[buffer].file)
        return si_fail(model, SI_ERROR_USAGE, "Buffer %" PRIu32 " holds no weights.", buffer);
    const SiSlot* slot = &model->slots[buffer];
    return si_read_file(model, slot->file, slot->pieces, slot->piece_count, destination);
}
