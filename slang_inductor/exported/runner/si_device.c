/* Chooses a family of kernels for a device, and builds its pipelines. */
#include <stdio.h>
#include <stdlib.h>

#include "si_private.h"

/* Every struct of features has this form, so that those of newer headers than yours work too. */
typedef struct Features {
    VkStructureType sType;
    void* pNext;
    VkBool32 flags[sizeof(VkPhysicalDeviceFeatures) / sizeof(VkBool32)];
} Features;

typedef struct Feature {
    const char *name, *extension;
    uint32_t type, position;
} Feature;

#define IN(tag, type, name, extension)                          \
    {#name, extension, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##tag, \
     (offsetof(VkPhysicalDevice##type, name) - offsetof(Features, flags)) / sizeof(VkBool32)}
#define IN_1_0(name)                                            \
    {#name, NULL, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, \
     offsetof(VkPhysicalDeviceFeatures, name) / sizeof(VkBool32)}
#define IN_1_1(name, tag, type)                            \
    IN(VULKAN_1_1_FEATURES, Vulkan11Features, name, NULL), \
        IN(tag##_FEATURES, type##Features, name, NULL)
#define IN_1_2(name, tag, type)                            \
    IN(VULKAN_1_2_FEATURES, Vulkan12Features, name, NULL), \
        IN(tag##_FEATURES, type##Features, name, NULL)
#define IN_1_3(name, tag, type, extension)               \
    IN(tag##_FEATURES, type##Features, name, extension), \
        IN(VULKAN_1_3_FEATURES, Vulkan13Features, name, NULL)

/* We ask for a feature where it is first listed. An engine may enable it in either place. */
static const Feature features[] = {
    IN_1_0(shaderInt64),
    IN_1_0(shaderInt16),
    IN_1_0(shaderFloat64),
    IN_1_1(storageBuffer16BitAccess, 16BIT_STORAGE, 16BitStorage),
    IN_1_2(bufferDeviceAddress, BUFFER_DEVICE_ADDRESS, BufferDeviceAddress),
    IN_1_2(storageBuffer8BitAccess, 8BIT_STORAGE, 8BitStorage),
    IN_1_2(shaderInt8, SHADER_FLOAT16_INT8, ShaderFloat16Int8),
    IN_1_2(shaderFloat16, SHADER_FLOAT16_INT8, ShaderFloat16Int8),
    IN_1_2(shaderBufferInt64Atomics, SHADER_ATOMIC_INT64, ShaderAtomicInt64),
    IN_1_2(shaderSubgroupExtendedTypes, SHADER_SUBGROUP_EXTENDED_TYPES,
           ShaderSubgroupExtendedTypes),
    IN_1_2(vulkanMemoryModel, VULKAN_MEMORY_MODEL, VulkanMemoryModel),
    IN_1_2(vulkanMemoryModelDeviceScope, VULKAN_MEMORY_MODEL, VulkanMemoryModel),
    IN_1_3(subgroupSizeControl, SUBGROUP_SIZE_CONTROL, SubgroupSizeControl,
           "VK_EXT_subgroup_size_control"),
    IN_1_3(computeFullSubgroups, SUBGROUP_SIZE_CONTROL, SubgroupSizeControl,
           "VK_EXT_subgroup_size_control"),
    {"shaderBufferFloat32AtomicAdd", "VK_EXT_shader_atomic_float", 1000260000, 1},
    {"cooperativeMatrix", "VK_KHR_cooperative_matrix", 1000506000, 0},
    {"shaderBFloat16Type", "VK_KHR_shader_bfloat16", 1000141000, 0},
    {"shaderBFloat16CooperativeMatrix", "VK_KHR_shader_bfloat16", 1000141000, 2},
    {"cooperativeMatrixConversions", "VK_NV_cooperative_matrix2", 1000593000, 3},
};

struct SiWanted {
    Features chain[SI_COUNT(features)];
    const char *names[SI_COUNT(features)], *extensions[SI_COUNT(features)];
};

/* VkCooperativeMatrixPropertiesKHR, with its numbers for component types and for a scope. */
typedef struct Matrix {
    VkStructureType sType;
    void* pNext;
    uint32_t m, n, k, a, b, c, result, saturates, scope;
} Matrix;
enum {
    MATRIX_PROPERTIES = 1000506001,
    FLOAT16 = 0,
    FLOAT32 = 1,
    BFLOAT16 = 1000141000,
    SUBGROUP = 3
};
typedef VkResult(VKAPI_PTR* ListMatrices)(VkPhysicalDevice, uint32_t*, Matrix*);

typedef struct Device {
    VkInstance instance;
    VkPhysicalDevice physical;
    const VkDeviceCreateInfo* created; /* Null before there is a device. */
    VkPhysicalDeviceProperties basic;
    VkPhysicalDeviceVulkan11Properties v11;
    VkPhysicalDeviceVulkan12Properties v12;
    VkPhysicalDeviceSubgroupSizeControlProperties control;
} Device;

/* C++ allows no number in an enum beyond its members' range. */
static void set_type(VkStructureType* field, uint32_t type) { memcpy(field, &type, sizeof type); }

static bool has_type(const void* structure, uint32_t type)
{
    return memcmp(structure, &type, sizeof type) == 0;
}

static const Feature* find_feature(const char* name)
{
    for (size_t at = 0; at < SI_COUNT(features); at++)
        if (strcmp(features[at].name, name) == 0) return &features[at];
    return NULL;
}

static bool offers_extension(VkPhysicalDevice physical, const char* name)
{
    uint32_t count = 0;
    vkEnumerateDeviceExtensionProperties(physical, NULL, &count, NULL);
    VkExtensionProperties* offered = (VkExtensionProperties*)calloc(count + 1, sizeof *offered);
    bool found = false;
    if (offered) vkEnumerateDeviceExtensionProperties(physical, NULL, &count, offered);
    for (uint32_t at = 0; offered && at < count; at++)
        found |= strcmp(offered[at].extensionName, name) == 0;
    free(offered);
    return found;
}

static bool offers(const Device* device, const Feature* feature)
{
    if (feature->extension && !offers_extension(device->physical, feature->extension)) return false;
    Features asked[2];
    memset(asked, 0, sizeof asked);
    asked[0].sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2;
    set_type(&asked[1].sType, feature->type);
    bool is_first = has_type(&asked[0], feature->type);
    asked[0].pNext = is_first ? NULL : &asked[1];
    vkGetPhysicalDeviceFeatures2(device->physical, (VkPhysicalDeviceFeatures2*)(void*)asked);
    return asked[!is_first].flags[feature->position] != 0;
}

static bool is_set(const void* flags, uint32_t position)
{
    return flags && ((const VkBool32*)flags)[position];
}

static bool enables(const VkDeviceCreateInfo* created, const char* name)
{
    for (const Feature* each = features; each < features + SI_COUNT(features); each++) {
        if (strcmp(each->name, name)) continue;
        if (each->type == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2 &&
            is_set(created->pEnabledFeatures, each->position))
            return true;
        for (const char* link = (const char*)created->pNext; link;
             memcpy(&link, link + offsetof(Features, pNext), sizeof link))
            if (has_type(link, each->type) &&
                is_set(link + offsetof(Features, flags), each->position))
                return true;
    }
    return false;
}

/* What a device has without being asked to enable it. */
static bool has_property(const Device* device, const char* name)
{
    /* In the order of their bits in VkSubgroupFeatureFlags. */
    static const char* const operations[] = {"subgroupBasic",      "subgroupVote",
                                             "subgroupArithmetic", "subgroupBallot",
                                             "subgroupShuffle",    "subgroupShuffleRelative",
                                             "subgroupClustered",  "subgroupQuad"};
    for (size_t bit = 0; bit < SI_COUNT(operations); bit++)
        if (strcmp(name, operations[bit]) == 0)
            return device->v11.subgroupSupportedOperations >> bit & 1 &&
                   device->v11.subgroupSupportedStages & VK_SHADER_STAGE_COMPUTE_BIT;
    if (strcmp(name, "shaderSignedZeroInfNanPreserveFloat32") == 0)
        return device->v12.shaderSignedZeroInfNanPreserveFloat32 != 0;
    return strcmp(name, "shaderSignedZeroInfNanPreserveFloat64") == 0 &&
           device->v12.shaderSignedZeroInfNanPreserveFloat64;
}

static bool multiplies(const Device* device, const SiMatrix* wanted)
{
    const char* name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR";
    ListMatrices list = (ListMatrices)vkGetInstanceProcAddr(device->instance, name);
    Matrix offered[256];
    uint32_t count = SI_COUNT(offered),
             type = strcmp(wanted->dtype, "float16") ? BFLOAT16 : FLOAT16;
    memset(offered, 0, sizeof offered);
    for (uint32_t at = 0; at < count; at++) set_type(&offered[at].sType, MATRIX_PROPERTIES);
    if (!offers(device, find_feature("cooperativeMatrix")) || !list ||
        list(device->physical, &count, offered) < 0)
        return false;
    for (const Matrix* each = offered; each < offered + count; each++)
        if (each->m == wanted->m && each->n == wanted->n && each->k == wanted->k &&
            each->a == type && each->b == type && each->c == FLOAT32 && each->result == FLOAT32 &&
            each->scope == SUBGROUP)
            return true;
    return false;
}

static bool sets_subgroup_size(const Device* device)
{
    return (device->control.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
}

static bool has_subgroups(const Device* device, uint32_t size, uint32_t threads)
{
    uint32_t least = device->control.minSubgroupSize, most = device->control.maxSubgroupSize;
    return least <= size && size <= most && (least == most || sets_subgroup_size(device)) &&
           threads / size <= device->control.maxComputeWorkgroupSubgroups;
}

/* Adds to the model's error, and returns false. */
static bool note(SiModel* model, const char* format, const char* name, uint32_t number)
{
    size_t used = strlen(model->error);
    snprintf(model->error + used, sizeof model->error - used, format, name, (unsigned)number);
    return false;
}

static bool fits(SiModel* model, const Device* device, const SiFamily* family)
{
    const VkPhysicalDeviceLimits* limits = &device->basic.limits;
    const char* name = family->name;
    if ((family->vendor && family->vendor != device->basic.vendorID) ||
        (family->driver && family->driver != (uint32_t)device->v12.driverID) ||
        device->basic.deviceID < family->first_device ||
        device->basic.deviceID > family->last_device)
        return note(model, " The %s kernels need another device or driver.", name, 0);
    bool has_all = true;
    for (uint32_t at = 0; at < family->need_count; at++) {
        const char* need = family->needs[at];
        const Feature* feature = find_feature(need);
        bool is_offered = feature ? offers(device, feature) : has_property(device, need);
        if (is_offered && !(feature && device->created && !enables(device->created, need)))
            continue;
        has_all = note(model, has_all ? " The %s kernels need" : ",", name, 0);
        note(model, is_offered ? " %s to be enabled" : " %s", need, 0);
    }
    if (!has_all) return note(model, ".", name, 0);
    if (family->threads > limits->maxComputeWorkGroupInvocations ||
        family->threads > limits->maxComputeWorkGroupSize[0])
        return note(model, " The %s kernels need groups of %u threads.", name, family->threads);
    if (family->shared_bytes > limits->maxComputeSharedMemorySize)
        return note(model, " The %s kernels need %u bytes of shared memory.", name,
                    family->shared_bytes);
    if (family->subgroup && !has_subgroups(device, family->subgroup, family->threads))
        return note(model, " The %s kernels need subgroups of %u.", name, family->subgroup);
    for (uint32_t at = 0; at < family->matrix_count; at++)
        if (!multiplies(device, &family->matrices[at]))
            return note(model, " The %s kernels need other cooperative matrices.", name, 0);
    return true;
}

static SiResult describe(SiModel* model, Device* device)
{
    const char* name = device->basic.deviceName;
    vkGetPhysicalDeviceProperties(device->physical, &device->basic);
    if (device->basic.apiVersion < VK_API_VERSION_1_2)
        return si_fail(model, SI_ERROR_DEVICE, "%s lacks Vulkan 1.2. Update its driver.", name);
    SI_STRUCT(VkPhysicalDeviceProperties2, root, PHYSICAL_DEVICE_PROPERTIES_2);
    device->v11.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES;
    device->v12.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES;
    device->control.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES;
    root.pNext = &device->v11;
    device->v11.pNext = &device->v12;
    if (offers_extension(device->physical, "VK_EXT_subgroup_size_control"))
        device->v12.pNext = &device->control;
    vkGetPhysicalDeviceProperties2(device->physical, &root);

    int mesa = 0;
    if (device->v12.driverID == VK_DRIVER_ID_MESA_LLVMPIPE &&
        sscanf(device->v12.driverInfo, "Mesa %9d", &mesa) == 1 && mesa < 25)
        return si_fail(model, SI_ERROR_DEVICE,
                       "Lavapipe of %s may stop loops after 65,535 iterations, and would then give "
                       "wrong results. Install that of Mesa 25 or newer.",
                       device->v12.driverInfo);
    return SI_SUCCESS;
}

/* `device` has its handles, and is otherwise zero. */
static SiResult choose(SiModel* model, Device* device, const char* name, const SiFamily** chosen)
{
    if (!model->is_open) return si_fail(model, SI_ERROR_USAGE, "The model did not open.");
    SiResult result = describe(model, device);
    if (result) return result;
    bool is_listed = false;
    si_fail(model, SI_ERROR_DEVICE, "%s cannot run this model.", device->basic.deviceName);
    for (*chosen = model->families; *chosen < model->families + model->family_count; ++*chosen) {
        if (name && strcmp(name, (*chosen)->name)) continue;
        is_listed = true;
        if (fits(model, device, *chosen)) return si_fail(model, SI_SUCCESS, "%s", "");
    }
    if (!is_listed) note(model, " It has no %s kernels.", name ? name : "Vulkan", 0);
    return SI_ERROR_DEVICE;
}

static void add_once(const char** names, uint32_t* count, const char* name)
{
    for (uint32_t at = 0; at < *count; at++)
        if (strcmp(names[at], name) == 0) return;
    names[(*count)++] = name;
}

SiResult si_needs(SiModel* model, VkInstance instance, VkPhysicalDevice physical, const char* name,
                  SiNeeds* needs)
{
    const SiFamily* family;
    Device device;
    memset(&device, 0, sizeof device);
    device.instance = instance;
    device.physical = physical;
    SiResult result = choose(model, &device, name, &family);
    if (result) return result;
    if (!model->wanted)
        model->wanted = (struct SiWanted*)si_allocate(model, 1, sizeof *model->wanted);
    if (!model->wanted) return SI_ERROR_MEMORY;

    struct SiWanted* wanted = model->wanted;
    SiNeeds found = {family->name, 0, 0, wanted->names, wanted->extensions, wanted->chain};
    memset(wanted, 0, sizeof *wanted);
    wanted->chain[0].sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2;
    for (uint32_t at = 0; at < family->need_count; at++) {
        const Feature* feature = find_feature(family->needs[at]);
        if (!feature) continue;
        Features* link = wanted->chain;
        for (; !has_type(link, feature->type); link++) {
            if (!link->pNext) set_type(&link[1].sType, feature->type);
            link->pNext = link + 1;
        }
        link->flags[feature->position] = VK_TRUE;
        add_once(wanted->names, &found.feature_count, feature->name);
        if (feature->extension)
            add_once(wanted->extensions, &found.extension_count, feature->extension);
    }
    *needs = found;
    return SI_SUCCESS;
}

static VkResult create_pipeline(SiModel* model, const Device* device, SiKernel* kernel,
                                const uint32_t* code, VkPipelineCache cache)
{
    SI_STRUCT(VkShaderModuleCreateInfo, source, SHADER_MODULE_CREATE_INFO);
    source.codeSize = (size_t)kernel->file->bytes;
    source.pCode = code;
    SI_STRUCT(VkPipelineShaderStageRequiredSubgroupSizeCreateInfo, size,
              PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO);
    size.requiredSubgroupSize = kernel->subgroup;
    SI_STRUCT(VkComputePipelineCreateInfo, wanted, COMPUTE_PIPELINE_CREATE_INFO);
    wanted.layout = model->layout;
    wanted.stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO;
    wanted.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
    wanted.stage.pName = "main";
    if (kernel->subgroup) {
        wanted.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
        wanted.stage.pNext = sets_subgroup_size(device) ? &size : NULL;
    }
    VkResult result = vkCreateShaderModule(model->device, &source, NULL, &wanted.stage.module);
    if (result) return result;
    result = vkCreateComputePipelines(model->device, cache, 1, &wanted, NULL, &kernel->pipeline);
    vkDestroyShaderModule(model->device, wanted.stage.module, NULL);
    return result;
}

static SiResult build(SiModel* model, const Device* device, SiSequence sequence,
                      VkPipelineCache cache)
{
    SiResult result = SI_SUCCESS;
    for (uint32_t at = 0; at < sequence.count && !result; at++) {
        SiKernel* kernel = &model->kernels[sequence.dispatches[at].kernel];
        if (kernel->pipeline) continue;
        SiPiece whole = {0, 0, kernel->file->bytes};
        uint32_t* code = (uint32_t*)malloc((size_t)whole.bytes + 1);
        if (!code) return si_fail(model, SI_ERROR_MEMORY, "The host is out of memory.");
        VkResult failure;
        result = si_read_file(model, kernel->file, &whole, 1, code);
        if (!result && (failure = create_pipeline(model, device, kernel, code, cache)))
            result = si_fail(model, SI_ERROR_DEVICE, "%s did not build %s: VkResult %d.",
                             device->basic.deviceName, kernel->file->path, (int)failure);
        free(code);
    }
    return result;
}

SiResult si_attach(SiModel* model, VkInstance instance, VkPhysicalDevice physical, VkDevice handle,
                   const VkDeviceCreateInfo* created, VkPipelineCache cache)
{
    if (model->family) return si_fail(model, SI_ERROR_USAGE, "The model has a device already.");
    if (!created) return si_fail(model, SI_ERROR_USAGE, "si_attach needs the VkDeviceCreateInfo.");
    const SiFamily* family;
    Device device;
    memset(&device, 0, sizeof device);
    device.instance = instance;
    device.physical = physical;
    device.created = created;
    SiResult result = choose(model, &device, NULL, &family);
    if (result) return result;

    /* A kernel takes one pointer, to its arguments. */
    VkPushConstantRange pointer = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(uint64_t)};
    SI_STRUCT(VkPipelineLayoutCreateInfo, layout, PIPELINE_LAYOUT_CREATE_INFO);
    layout.pushConstantRangeCount = 1;
    layout.pPushConstantRanges = &pointer;
    if (vkCreatePipelineLayout(handle, &layout, NULL, &model->layout))
        return si_fail(model, SI_ERROR_DEVICE, "%s is out of memory.", device.basic.deviceName);
    model->device = handle;
    if ((result = build(model, &device, family->reset, cache)) ||
        (result = build(model, &device, family->run, cache)))
        si_detach(model);
    model->family = result ? NULL : family;
    return result;
}

void si_detach(SiModel* model)
{
    if (!model->device) return;
    for (uint32_t at = 0; at < model->kernel_count; at++) {
        vkDestroyPipeline(model->device, model->kernels[at].pipeline, NULL);
        model->kernels[at].pipeline = VK_NULL_HANDLE;
    }
    vkDestroyPipelineLayout(model->device, model->layout, NULL);
    model->device = VK_NULL_HANDLE;
}
