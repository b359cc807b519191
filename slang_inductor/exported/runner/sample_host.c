#include "sample_host.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define STRUCT(type, name, tag)    \
    type name;                     \
    memset(&name, 0, sizeof name); \
    name.sType = VK_STRUCTURE_TYPE_##tag
#define CALL(function, ...) succeeds(function(__VA_ARGS__), #function)
#define MOST_DEVICES 32
#define MOST_QUEUE_FAMILIES 32

bool complain(const char* format, ...)
{
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fputc('\n', stderr);
    return false;
}

static bool succeeds(VkResult result, const char* function)
{
    return result >= 0 || complain("%s failed with VkResult %d.", function, (int)result);
}

static int merit(VkPhysicalDeviceType type)
{
    return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 3
           : type == VK_PHYSICAL_DEVICE_TYPE_CPU        ? 1
                                                        : 2;
}

static bool choose_device(Host* host, SiModel* model, const char* name, const char* family)
{
    VkPhysicalDevice devices[MOST_DEVICES];
    uint32_t count = MOST_DEVICES;
    int best = -1;
    if (vkEnumeratePhysicalDevices(host->instance, &count, devices) < 0) count = 0;
    for (uint32_t at = 0; at < count; at++) {
        VkPhysicalDeviceProperties properties;
        SiNeeds needs;
        vkGetPhysicalDeviceProperties(devices[at], &properties);
        bool fits = si_needs(model, host->instance, devices[at], family, &needs) == SI_SUCCESS;
        int score = fits ? merit(properties.deviceType) : 0;
        if (score > best && (!name || strstr(properties.deviceName, name))) {
            best = score;
            host->physical = devices[at];
            host->properties = properties;
        }
    }
    if (best < 0 && name) return complain("No Vulkan device has \"%s\" in its name.", name);
    return best >= 0 || complain("No Vulkan driver found a device.");
}

static bool create_commands(Host* host, uint32_t queue_family)
{
    STRUCT(VkFenceCreateInfo, fence, FENCE_CREATE_INFO);
    STRUCT(VkCommandPoolCreateInfo, pool, COMMAND_POOL_CREATE_INFO);
    pool.queueFamilyIndex = queue_family;
    vkGetDeviceQueue(host->device, queue_family, 0, &host->queue);
    if (!CALL(vkCreateCommandPool, host->device, &pool, NULL, &host->pool)) return false;
    STRUCT(VkCommandBufferAllocateInfo, commands, COMMAND_BUFFER_ALLOCATE_INFO);
    commands.commandPool = host->pool;
    commands.commandBufferCount = 1;
    return CALL(vkAllocateCommandBuffers, host->device, &commands, &host->commands) &&
           CALL(vkCreateFence, host->device, &fence, NULL, &host->fence);
}

/* One without graphics leaves the desktop its queue. */
static uint32_t choose_queue_family(const Host* host)
{
    VkQueueFamilyProperties families[MOST_QUEUE_FAMILIES];
    uint32_t count = MOST_QUEUE_FAMILIES, chosen = 0;
    vkGetPhysicalDeviceQueueFamilyProperties(host->physical, &count, families);
    for (uint32_t at = 0; at < count; at++) {
        if (!(families[at].queueFlags & VK_QUEUE_COMPUTE_BIT)) continue;
        if (!(families[at].queueFlags & VK_QUEUE_GRAPHICS_BIT)) return at;
        chosen = at;
    }
    return chosen;
}

bool host_open(Host* host, SiModel* model, const char* device, const char* family)
{
    STRUCT(VkApplicationInfo, application, APPLICATION_INFO);
    application.apiVersion = VK_API_VERSION_1_2;
    STRUCT(VkInstanceCreateInfo, instance, INSTANCE_CREATE_INFO);
    instance.pApplicationInfo = &application;
    if (vkCreateInstance(&instance, NULL, &host->instance) < 0)
        return complain("No Vulkan driver was found. Install your GPU's, or Mesa's lavapipe.");
    SiNeeds needs;
    if (!choose_device(host, model, device, family)) return false;
    if (si_needs(model, host->instance, host->physical, family, &needs))
        return complain("%s", si_error(model));
    host->family = needs.family;

    float priority = 1;
    STRUCT(VkDeviceQueueCreateInfo, queue, DEVICE_QUEUE_CREATE_INFO);
    queue.queueFamilyIndex = choose_queue_family(host);
    queue.queueCount = 1;
    queue.pQueuePriorities = &priority;
    STRUCT(VkDeviceCreateInfo, created, DEVICE_CREATE_INFO);
    created.pNext = needs.chain;
    created.queueCreateInfoCount = 1;
    created.pQueueCreateInfos = &queue;
    created.enabledExtensionCount = needs.extension_count;
    created.ppEnabledExtensionNames = needs.extensions;
    if (!CALL(vkCreateDevice, host->physical, &created, NULL, &host->device)) return false;
    if (si_attach(model, host->instance, host->physical, host->device, &created, VK_NULL_HANDLE))
        return complain("%s", si_error(model));
    return create_commands(host, queue.queueFamilyIndex);
}

void host_close(Host* host)
{
    if (host->device) {
        vkDestroyFence(host->device, host->fence, NULL);
        vkDestroyCommandPool(host->device, host->pool, NULL);
        vkDestroyDevice(host->device, NULL);
    }
    if (host->instance) vkDestroyInstance(host->instance, NULL);
}

/* The host reads memory that it does not cache at a small part of its speed. */
static int memory_type(const Host* host, const VkMemoryRequirements* needs, bool mapped)
{
    const VkFlags visible =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    const VkFlags for_host[] = {visible | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, visible};
    const VkFlags for_device[] = {VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0};
    VkPhysicalDeviceMemoryProperties offered;
    vkGetPhysicalDeviceMemoryProperties(host->physical, &offered);
    for (int choice = 0; choice < 2; choice++) {
        VkFlags wanted = (mapped ? for_host : for_device)[choice];
        for (uint32_t at = 0; at < offered.memoryTypeCount; at++) {
            VkMemoryType type = offered.memoryTypes[at];
            if (needs->memoryTypeBits >> at & 1 && (type.propertyFlags & wanted) == wanted &&
                needs->size <= offered.memoryHeaps[type.heapIndex].size)
                return (int)at;
        }
    }
    return -1;
}

static bool has_no_room(const Host* host, uint64_t bytes)
{
    return complain("%s has no room for a buffer of %" PRIu64 " bytes.",
                    host->properties.deviceName, bytes);
}

bool host_reserve(Host* host, HostBuffer* buffer, uint64_t bytes, bool mapped)
{
    if (bytes <= buffer->bytes) return true;
    host_free(host, buffer);
    STRUCT(VkPhysicalDeviceVulkan11Properties, limits, PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
    STRUCT(VkPhysicalDeviceProperties2, properties, PHYSICAL_DEVICE_PROPERTIES_2);
    properties.pNext = &limits;
    vkGetPhysicalDeviceProperties2(host->physical, &properties);
    if (bytes > limits.maxMemoryAllocationSize) return has_no_room(host, bytes);

    STRUCT(VkBufferCreateInfo, wanted, BUFFER_CREATE_INFO);
    wanted.size = bytes;
    wanted.usage = SI_BUFFER_USAGE | VK_BUFFER_USAGE_TRANSFER_SRC_BIT;
    if (!CALL(vkCreateBuffer, host->device, &wanted, NULL, &buffer->buffer)) return false;
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(host->device, buffer->buffer, &needs);
    int type = memory_type(host, &needs, mapped);
    STRUCT(VkMemoryAllocateFlagsInfo, addressable, MEMORY_ALLOCATE_FLAGS_INFO);
    addressable.flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT;
    STRUCT(VkMemoryAllocateInfo, memory, MEMORY_ALLOCATE_INFO);
    memory.pNext = &addressable;
    memory.allocationSize = needs.size;
    memory.memoryTypeIndex = (uint32_t)type;
    if (type < 0 || vkAllocateMemory(host->device, &memory, NULL, &buffer->memory) < 0)
        return has_no_room(host, bytes);
    buffer->bytes = bytes;
    return CALL(vkBindBufferMemory, host->device, buffer->buffer, buffer->memory, 0) &&
           (!mapped ||
            CALL(vkMapMemory, host->device, buffer->memory, 0, bytes, 0, &buffer->mapped));
}

void host_free(Host* host, HostBuffer* buffer)
{
    if (buffer->buffer) vkDestroyBuffer(host->device, buffer->buffer, NULL);
    if (buffer->memory) vkFreeMemory(host->device, buffer->memory, NULL);
    memset(buffer, 0, sizeof *buffer);
}

bool host_begin(Host* host)
{
    STRUCT(VkCommandBufferBeginInfo, begin, COMMAND_BUFFER_BEGIN_INFO);
    begin.flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT;
    return CALL(vkResetCommandPool, host->device, host->pool, 0) &&
           CALL(vkBeginCommandBuffer, host->commands, &begin);
}

bool host_submit(Host* host)
{
    STRUCT(VkMemoryBarrier, written, MEMORY_BARRIER);
    written.srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    written.dstAccessMask =
        VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT | VK_ACCESS_HOST_READ_BIT;
    vkCmdPipelineBarrier(host->commands,
                         VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT,
                         VK_PIPELINE_STAGE_TRANSFER_BIT | VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                         &written, 0, NULL, 0, NULL);
    STRUCT(VkSubmitInfo, submit, SUBMIT_INFO);
    submit.commandBufferCount = 1;
    submit.pCommandBuffers = &host->commands;
    if (!CALL(vkEndCommandBuffer, host->commands) ||
        !CALL(vkQueueSubmit, host->queue, 1, &submit, host->fence))
        return false;
    /* A thread that has slept is slow to wake. Polling would take a core from a software device. */
    bool polls = host->properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU;
    while (polls && vkGetFenceStatus(host->device, host->fence) == VK_NOT_READY) continue;
    return CALL(vkWaitForFences, host->device, 1, &host->fence, VK_TRUE, UINT64_MAX) &&
           CALL(vkResetFences, host->device, 1, &host->fence);
}

bool host_copy(Host* host, const HostBuffer* source, const HostBuffer* target, uint64_t bytes)
{
    VkBufferCopy region = {0, 0, bytes};
    if (!bytes) return true;
    if (!host_begin(host)) return false;
    vkCmdCopyBuffer(host->commands, source->buffer, target->buffer, 1, &region);
    return host_submit(host);
}
