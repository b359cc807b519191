/* An engine with a device, one buffer and a command buffer of its own, around the stored export.
 * It is linked so that it sees the runner's calls of malloc, calloc and fopen. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "sample_host.h"

enum { ROOM = 4096, MODELS = 2, FRAMES = 2, BUFFERS = 6, INPUT = 2, OUTPUT = 3, WEIGHTS = 4 };

static int requests;
void *__real_malloc(size_t), *__real_calloc(size_t, size_t);
FILE* __real_fopen(const char*, const char*);
void* __wrap_malloc(size_t size) { return requests++, __real_malloc(size); }
void* __wrap_calloc(size_t count, size_t size) { return requests++, __real_calloc(count, size); }
FILE* __wrap_fopen(const char* path, const char* how) { return requests++, __real_fopen(path, how); }

static size_t place(int model, int frame, int buffer)
{
    return (size_t)(((model * FRAMES + frame) * BUFFERS + buffer) * ROOM + 16);
}

static void expect(SiModel* model, SiResult result, SiResult wanted)
{
    assert(result == wanted);
    puts(si_error(model));
}

int main(int count, char** arguments)
{
    Host host = {0};
    HostBuffer all = {0};
    SiModel* models[MODELS];
    assert(count == 2 && !si_open(arguments[1], &models[0]) && !si_open(arguments[1], &models[1]));
    assert(host_open(&host, models[0], NULL, "portable"));
    assert(host_reserve(&host, &all, place(MODELS, 0, 0), true) && host_begin(&host));

    SiModel* guest = models[1];
    expect(guest, si_record_run(guest, host.commands), SI_ERROR_USAGE);
    VkPhysicalDeviceFeatures basic = {.shaderInt64 = VK_TRUE};
    VkPhysicalDeviceBufferDeviceAddressFeatures addresses = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_BUFFER_DEVICE_ADDRESS_FEATURES};
    VkDeviceCreateInfo created = {.pNext = &addresses, .pEnabledFeatures = &basic};
    expect(guest, si_attach(guest, host.instance, host.physical, host.device, &created, NULL),
           SI_ERROR_DEVICE);
    addresses.bufferDeviceAddress = VK_TRUE;
    assert(!si_attach(guest, host.instance, host.physical, host.device, &created, NULL));
    expect(guest, si_record_run(guest, host.commands), SI_ERROR_USAGE);
    expect(guest, si_bind(guest, INPUT, all.buffer, 8, 64), SI_ERROR_USAGE);

    char* memory = all.mapped;
    assert(!si_read_weights(guest, WEIGHTS, memory + place(0, 0, WEIGHTS)));
    assert(requests);
    requests = 0;
    for (int at = 0; at < MODELS; at++) {
        for (int buffer = 0; buffer < BUFFERS; buffer++) {
            size_t offset = place(buffer == WEIGHTS ? 0 : at, 0, buffer);
            assert(!si_bind(models[at], (uint32_t)buffer, all.buffer, offset, ROOM));
        }
        assert(!si_record_reset(models[at], host.commands));
    }
    for (int frame = 0; frame < FRAMES; frame++) {
        for (int at = 0; at < MODELS; at++) {
            int64_t size = 2 + 3 * frame, indices[] = {at, 1, 2, 3, 4};
            memcpy(memory + place(at, frame, INPUT), indices, sizeof indices);
            assert(!si_resize(models[at], &size));
            assert(!si_bind(models[at], INPUT, all.buffer, place(at, frame, INPUT), 48));
            assert(!si_bind(models[at], OUTPUT, all.buffer, place(at, frame, OUTPUT), 16));
            assert(!si_record_run(models[at], host.commands));
        }
    }
    int64_t too_large = 7;
    expect(guest, si_resize(guest, &too_large), SI_ERROR_SIZE);
    assert(!si_bind(guest, INPUT, all.buffer, place(1, 0, INPUT), 32));
    expect(guest, si_record_run(guest, host.commands), SI_ERROR_SIZE);
    assert(!si_bind(guest, INPUT, all.buffer, place(1, 1, OUTPUT), 48));
    expect(guest, si_record_run(guest, host.commands), SI_ERROR_USAGE);
    assert(host_submit(&host) && !si_check(guest, memory + place(1, 0, 1)) && !requests);

    for (int at = 0; at < MODELS * FRAMES; at++)
        printf("%g ", *(float*)(memory + place(at / FRAMES, at % FRAMES, OUTPUT)));
    for (int at = 0; at < MODELS; at++) si_close(models[at]);
    host_free(&host, &all);
    host_close(&host);
}
