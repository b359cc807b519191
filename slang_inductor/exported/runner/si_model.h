/* Runs a model that slang-inductor has exported, on a Vulkan 1.2 device of yours.
 *
 *   Once:        si_open, si_needs, your vkCreateDevice, si_attach, si_read_weights, si_bind and
 *                si_record_reset.
 *   In a frame:  si_resize, si_bind, si_record_run and si_check. They allocate nothing, and wait
 *                for nothing.
 *
 * All memory on the device is yours, and so are all submits. Models share nothing, and one thread
 * at a time may use each. A function that fails leaves its reason in si_error. */
#ifndef SI_MODEL_H
#define SI_MODEL_H

#include <stdint.h>
#include <vulkan/vulkan.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct SiModel SiModel;

typedef enum SiResult {
    SI_SUCCESS = 0,
    SI_ERROR_FOLDER, /* A file is missing, truncated or edited. */
    SI_ERROR_FORMAT, /* The folder has a later format than this runner reads. */
    SI_ERROR_SIZE,   /* A size is out of range, or a buffer is too small for it. */
    SI_ERROR_DEVICE, /* The device lacks something, or its driver failed. */
    SI_ERROR_USAGE,  /* A call came too early, or has a wrong argument. */
    SI_ERROR_MEMORY, /* The host has none left. */
    SI_ERROR_CHECK   /* A kernel met a bad index, or failed an assertion. */
} SiResult;

/* A dynamic size. It is `low` plus a multiple of `step`, and at most `high`. */
typedef struct SiSize {
    const char* name;
    int64_t low, high, step, example;
} SiSize;

typedef enum SiRole {
    SI_INPUT, /* A dense tensor in row-major order, as are outputs. */
    SI_OUTPUT,
    SI_WEIGHTS,   /* Fill it with what si_read_weights gives. Models may share it. */
    SI_STATE,     /* It lasts between runs. Bind another for another conversation. */
    SI_WORKSPACE, /* It holds nothing between runs. */
    SI_STATUS     /* Where kernels report failed checks. Map it, for si_check. */
} SiRole;

typedef struct SiBuffer {
    const char* name;
    SiRole role;
    uint64_t bytes;
    uint64_t room;     /* What to bind: `bytes`, rounded up to 16. With 0, bind nothing. */
    const char* dtype; /* Of an input or an output, as torch names it. */
    uint32_t rank;
    const int64_t* shape;
} SiBuffer;

/* What a device must be created with. It lasts until the next si_needs. */
typedef struct SiNeeds {
    const char* family;
    uint32_t feature_count, extension_count;
    const char* const* features; /* By name, to set in a chain of your own. */
    const char* const* extensions;
    const void* chain; /* Those features and no others, for VkDeviceCreateInfo's pNext. */
} SiNeeds;

/* Every bound buffer needs this usage, and a device address that is a multiple of 16. */
#define SI_BUFFER_USAGE                                                               \
    (VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT | \
     VK_BUFFER_USAGE_TRANSFER_DST_BIT)

/* Reads and checks the folder. Close the model even if that fails. */
SiResult si_open(const char* folder, SiModel** model);
/* No command buffer that it has recorded into may still be running. */
void si_close(SiModel* model);
const char* si_error(const SiModel* model);

const SiSize* si_sizes(const SiModel* model, uint32_t* count);
/* At the current sizes, which are at first the example's. Room for the largest serves all,
 * unless a tensor of the model shrinks as a size grows. */
const SiBuffer* si_buffers(const SiModel* model, uint32_t* count);
/* Takes a value for each of si_sizes. If it fails, the sizes stay as they were. */
SiResult si_resize(SiModel* model, const int64_t* sizes);

/* For the fastest family of kernels that the device can run, or for the named one. */
SiResult si_needs(SiModel* model, VkInstance instance, VkPhysicalDevice physical,
                  const char* family, SiNeeds* needs);
/* Builds the pipelines of the fastest family whose features `created` enables. The cache may be
 * VK_NULL_HANDLE. */
SiResult si_attach(SiModel* model, VkInstance instance, VkPhysicalDevice physical, VkDevice device,
                   const VkDeviceCreateInfo* created, VkPipelineCache cache);

/* Writes the content of one of the SI_WEIGHTS, and never reads `destination`. */
SiResult si_read_weights(SiModel* model, uint32_t buffer, void* destination);
/* For all that is recorded from now on. */
SiResult si_bind(SiModel* model, uint32_t buffer, VkBuffer bound, VkDeviceSize offset,
                 VkDeviceSize bytes);

/* These record outside a render pass, and replace the compute pipeline and the push constants.
 * They begin with a barrier against earlier transfers and compute shaders. The barrier after them
 * is yours: from the compute and transfer stages' writes. If they fail, they record nothing.
 *
 * A reset gives the state its exported content, and clears the status. It needs no input or output
 * to be bound. */
SiResult si_record_reset(SiModel* model, VkCommandBuffer commands);
SiResult si_record_run(SiModel* model, VkCommandBuffer commands);

/* Takes the content of SI_STATUS after some runs. Reports a check that failed, and clears it. */
SiResult si_check(SiModel* model, void* status);

#ifdef __cplusplus
}
#endif
#endif
