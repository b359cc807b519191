/* What an engine has already: a device, memory and a queue. The sample's own, to copy or to drop.
 */
#ifndef SAMPLE_HOST_H
#define SAMPLE_HOST_H

#include <stdbool.h>

#include "si_model.h"

typedef struct HostBuffer {
    VkBuffer buffer;
    VkDeviceMemory memory;
    uint64_t bytes;
    void* mapped;
} HostBuffer;

typedef struct Host {
    VkInstance instance;
    VkPhysicalDevice physical;
    VkPhysicalDeviceProperties properties;
    VkDevice device;
    VkQueue queue;
    VkCommandPool pool;
    VkCommandBuffer commands;
    VkFence fence;
    const char* family;
} Host;

/* A function that returns false has printed why. */
bool complain(const char* format, ...);

/* Attaches the model to the best device that has `device` in its name. Either name may be null. */
bool host_open(Host* host, SiModel* model, const char* device, const char* family);
void host_close(Host* host);

/* Replaces the buffer if it is smaller. */
bool host_reserve(Host* host, HostBuffer* buffer, uint64_t bytes, bool mapped);
void host_free(Host* host, HostBuffer* buffer);

/* Between these two, record into `commands`. The second waits until all has run. */
bool host_begin(Host* host);
bool host_submit(Host* host);
bool host_copy(Host* host, const HostBuffer* source, const HostBuffer* target, uint64_t bytes);

#endif
