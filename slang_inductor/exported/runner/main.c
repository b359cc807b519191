// Runs an exported model on files. Build it with `cc FOLDER/*.c -lvulkan -lm -o run`.
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "sample_host.h"

static const char usage[] =
    "usage: run FOLDER [--device NAME] [--family NAME] RUN...\n"
    "  RUN: [--reset] [--sizes A,B,...] [--time COUNT] INPUT.bin... OUTPUT.bin...\n"
    "\n"
    "Files hold dense tensors as raw bytes. The sizes are at first the example's. Runs follow "
    "each\n"
    "other and keep the model's state, and one may read what an earlier one wrote. With no run, "
    "it\n"
    "lists what the model takes and needs.";

typedef struct Session {
    SiModel* model;
    const SiBuffer* buffers;
    uint32_t count;
    Host host;
    HostBuffer staging, *bound;
    char** arguments; /* Those that are left. A null one ends them. */
} Session;

static bool check(const Session* session, SiResult result)
{
    return result == SI_SUCCESS || complain("%s", si_error(session->model));
}

/* Takes the next argument, if it is this flag and has its value after it. */
static bool take(Session* session, const char* flag, const char** value)
{
    char** next = session->arguments;
    if (!next[0] || strcmp(next[0], flag) || (value && !next[1])) return false;
    if (value) *value = next[1];
    session->arguments += value ? 2 : 1;
    return true;
}

static void list(const Session* session)
{
    static const char* const roles[] = {"input", "output",    "weights",
                                        "state", "workspace", "status"};
    uint32_t count;
    const SiSize* sizes = si_sizes(session->model, &count);
    printf("%s kernels on %s\n", session->host.family, session->host.properties.deviceName);
    for (const SiSize* each = sizes; each < sizes + count; each++)
        printf("size      %s: %" PRId64 " to %" PRId64 "\n", each->name, each->low, each->high);
    for (const SiBuffer* each = session->buffers; each < session->buffers + session->count;
         each++) {
        printf("%-9s %s: %" PRIu64 " bytes", roles[each->role], each->name, each->bytes);
        if (each->role == SI_INPUT || each->role == SI_OUTPUT) printf(" of %s", each->dtype);
        for (uint32_t axis = 0; axis < each->rank; axis++)
            printf("%s%" PRId64, axis ? " x " : ", ", each->shape[axis]);
        printf("\n");
    }
}

/* Weights and state have one size, so they keep their buffers. */
static bool bind_all(Session* session)
{
    for (uint32_t at = 0; at < session->count; at++) {
        const SiBuffer* buffer = &session->buffers[at];
        HostBuffer* bound = &session->bound[at];
        if (!host_reserve(&session->host, bound, buffer->room, buffer->role == SI_STATUS) ||
            !check(session, si_bind(session->model, at, bound->buffer, 0, bound->bytes)))
            return false;
    }
    return true;
}

static bool submit(Session* session, SiResult (*record)(SiModel*, VkCommandBuffer))
{
    return host_begin(&session->host) &&
           check(session, record(session->model, session->host.commands)) &&
           host_submit(&session->host);
}

static bool stage(Session* session, uint32_t at)
{
    return host_reserve(&session->host, &session->staging, session->buffers[at].room + 16, true);
}

static bool upload(Session* session, uint32_t at)
{
    return host_copy(&session->host, &session->staging, &session->bound[at],
                     session->buffers[at].bytes);
}

static bool load_weights(Session* session)
{
    for (uint32_t at = 0; at < session->count; at++)
        if (session->buffers[at].role == SI_WEIGHTS &&
            !(stage(session, at) &&
              check(session, si_read_weights(session->model, at, session->staging.mapped)) &&
              upload(session, at)))
            return false;
    return true;
}

static bool read_input(Session* session, uint32_t at, const char* path)
{
    const SiBuffer* buffer = &session->buffers[at];
    if (!stage(session, at)) return false;
    FILE* file = fopen(path, "rb");
    if (!file) return complain("%s cannot be read: %s.", path, strerror(errno));
    size_t got = fread(session->staging.mapped, 1, (size_t)buffer->bytes + 1, file);
    fclose(file);
    if (got == buffer->bytes) return upload(session, at);
    return complain("%s is too %s. At these sizes, %s has %" PRIu64 " bytes of %s.", path,
                    got < buffer->bytes ? "short" : "long", buffer->name, buffer->bytes,
                    buffer->dtype);
}

static bool write_output(Session* session, uint32_t at, const char* path)
{
    size_t bytes = (size_t)session->buffers[at].bytes;
    if (!stage(session, at) ||
        !host_copy(&session->host, &session->bound[at], &session->staging, bytes))
        return false;
    FILE* file = fopen(path, "wb");
    bool is_written = file && fwrite(session->staging.mapped, 1, bytes, file) == bytes;
    return (file && fclose(file) == 0 && is_written) ||
           complain("%s cannot be written: %s.", path, strerror(errno));
}

static bool resize(Session* session, const char* text)
{
    uint32_t count, read = 0;
    si_sizes(session->model, &count);
    int64_t* sizes = (int64_t*)calloc(count + 1, sizeof *sizes);
    for (char* end; sizes && read < count; read++, text = end + (*end == ',')) {
        sizes[read] = strtoll(text, &end, 10);
        if (end == text) break;
    }
    bool is_done = read == count && !*text
                       ? check(session, si_resize(session->model, sizes)) && bind_all(session)
                       : complain("--sizes takes %" PRIu32 " numbers for this model.", count);
    free(sizes);
    return is_done;
}

static double seconds(void)
{
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Each is recorded, submitted and awaited, as in a frame. */
static bool time_runs(Session* session, long count)
{
    double start = seconds();
    for (long done = 0; done < count; done++)
        if (!submit(session, si_record_run)) return false;
    if (count > 0) printf("%.4f ms for a run\n", 1e3 * (seconds() - start) / (double)count);
    return true;
}

static bool take_files(Session* session, SiRole role, bool (*use)(Session*, uint32_t, const char*))
{
    for (uint32_t at = 0; at < session->count; at++)
        if (session->buffers[at].role == role && !use(session, at, *session->arguments++))
            return false;
    return true;
}

static bool run_once(Session* session)
{
    const char *sizes, *timed = "0";
    char** first = session->arguments;
    for (char** before = NULL; before != session->arguments;) {
        before = session->arguments;
        if (take(session, "--reset", NULL) && !submit(session, si_record_reset)) return false;
        if (take(session, "--sizes", &sizes) && !resize(session, sizes)) return false;
        take(session, "--time", &timed);
    }
    char** file = session->arguments;
    for (const SiBuffer* each = session->buffers; each < session->buffers + session->count;
         each++) {
        if (each->role != SI_INPUT && each->role != SI_OUTPUT) continue;
        if (!*file || strncmp(*file++, "--", 2) == 0)
            return complain("A file for %s is missing.\n\n%s", each->name, usage);
    }
    if (file == first) return complain("%s", usage);
    if (!take_files(session, SI_INPUT, read_input) || !submit(session, si_record_run)) return false;
    for (uint32_t at = 0; at < session->count; at++)
        if (session->buffers[at].role == SI_STATUS &&
            !check(session, si_check(session->model, session->bound[at].mapped)))
            return false;
    return take_files(session, SI_OUTPUT, write_output) &&
           time_runs(session, strtol(timed, NULL, 10));
}

static bool run_all(Session* session, const char* folder)
{
    const char *device = NULL, *family = NULL;
    while (take(session, "--device", &device) || take(session, "--family", &family)) continue;
    if (!check(session, si_open(folder, &session->model))) return false;
    session->buffers = si_buffers(session->model, &session->count);
    session->bound = (HostBuffer*)calloc(session->count, sizeof(HostBuffer));
    if (!session->bound) return complain("The host is out of memory.");
    if (!host_open(&session->host, session->model, device, family) || !bind_all(session) ||
        !load_weights(session) || !submit(session, si_record_reset))
        return false;
    if (!*session->arguments) list(session);
    while (*session->arguments)
        if (!run_once(session)) return false;
    return true;
}

int main(int count, char** arguments)
{
    if (count < 2 || strncmp(arguments[1], "--", 2) == 0) return !complain("%s", usage);
    Session session;
    memset(&session, 0, sizeof session);
    session.arguments = arguments + 2;
    bool is_done = run_all(&session, arguments[1]);
    for (uint32_t at = 0; session.bound && at < session.count; at++)
        host_free(&session.host, &session.bound[at]);
    free(session.bound);
    host_free(&session.host, &session.staging);
    si_close(session.model);
    host_close(&session.host);
    return !is_done;
}
