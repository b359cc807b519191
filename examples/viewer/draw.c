// A renderer that knows nothing of PyTorch. It draws one triangle off screen, and saves the pixels.
//
//   cc draw.c -lvulkan -o draw
//   ./draw VERTEX.spv FRAGMENT.spv SIZE PICTURE.rgba [WEIGHTS.bin]

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#define NEED(condition) ((condition) ? (void)0 : fail(#condition))
#define CHECK(call) NEED((call) == VK_SUCCESS)
#define INFO(type, name, ...) &(type){.sType = VK_STRUCTURE_TYPE_##name, __VA_ARGS__}

static const VkFormat FORMAT = VK_FORMAT_R8G8B8A8_UNORM;
static const VkImageSubresourceRange WHOLE_IMAGE = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1};

static VkPhysicalDevice gpu;
static VkDevice device;
static uint32_t family;

static void fail(const char* condition)
{
    fprintf(stderr, "draw: this did not hold: %s\n", condition);
    exit(1);
}

static void* read_file(const char* path, size_t* size)
{
    FILE* file = fopen(path, "rb");
    NEED(file && fseek(file, 0, SEEK_END) == 0);
    void* bytes = malloc(*size = (size_t)ftell(file));
    rewind(file);
    NEED(bytes && fread(bytes, 1, *size, file) == *size);
    fclose(file);
    return bytes;
}

static void open_device(void)
{
    VkInstance instance;
    CHECK(vkCreateInstance(INFO(VkInstanceCreateInfo, INSTANCE_CREATE_INFO,
                                .pApplicationInfo = INFO(VkApplicationInfo, APPLICATION_INFO,
                                                         .apiVersion = VK_API_VERSION_1_3)),
                           NULL, &instance));
    uint32_t count = 1;
    NEED(vkEnumeratePhysicalDevices(instance, &count, &gpu) >= 0 && count == 1);
    VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(gpu, &properties);
    printf("drawing on %s\n", properties.deviceName);

    VkQueueFamilyProperties families[16];
    count = 16;
    vkGetPhysicalDeviceQueueFamilyProperties(gpu, &count, families);
    while (family < count && !(families[family].queueFlags & VK_QUEUE_GRAPHICS_BIT)) family++;
    NEED(family < count);
    CHECK(vkCreateDevice(
        gpu,
        INFO(VkDeviceCreateInfo, DEVICE_CREATE_INFO,
             .pNext = INFO(VkPhysicalDeviceVulkan13Features, PHYSICAL_DEVICE_VULKAN_1_3_FEATURES,
                           .dynamicRendering = VK_TRUE),
             .queueCreateInfoCount = 1,
             .pQueueCreateInfos =
                 INFO(VkDeviceQueueCreateInfo, DEVICE_QUEUE_CREATE_INFO, .queueFamilyIndex = family,
                      .queueCount = 1, .pQueuePriorities = &(float){1})),
        NULL, &device));
}

static VkDeviceMemory allocate(VkMemoryRequirements needs, VkMemoryPropertyFlags flags)
{
    VkPhysicalDeviceMemoryProperties all;
    vkGetPhysicalDeviceMemoryProperties(gpu, &all);
    uint32_t type = 0;
    while (!(needs.memoryTypeBits >> type & 1) || flags & ~all.memoryTypes[type].propertyFlags)
        NEED(++type < all.memoryTypeCount);
    VkDeviceMemory memory;
    CHECK(vkAllocateMemory(device,
                           INFO(VkMemoryAllocateInfo, MEMORY_ALLOCATE_INFO,
                                .allocationSize = needs.size, .memoryTypeIndex = type),
                           NULL, &memory));
    return memory;
}

static VkBuffer mapped_buffer(size_t size, VkBufferUsageFlags usage, void** mapped)
{
    VkBuffer buffer;
    CHECK(vkCreateBuffer(device,
                         INFO(VkBufferCreateInfo, BUFFER_CREATE_INFO, .size = size, .usage = usage),
                         NULL, &buffer));
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(device, buffer, &needs);
    VkDeviceMemory memory =
        allocate(needs, VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT);
    CHECK(vkBindBufferMemory(device, buffer, memory, 0));
    CHECK(vkMapMemory(device, memory, 0, size, 0, mapped));
    return buffer;
}

static VkImageView make_target(uint32_t size, VkImage* image)
{
    CHECK(vkCreateImage(
        device,
        INFO(VkImageCreateInfo, IMAGE_CREATE_INFO, .imageType = VK_IMAGE_TYPE_2D, .format = FORMAT,
             .extent = {size, size, 1}, .mipLevels = 1, .arrayLayers = 1, .samples = 1,
             .usage = VK_IMAGE_USAGE_COLOR_ATTACHMENT_BIT | VK_IMAGE_USAGE_TRANSFER_SRC_BIT),
        NULL, image));
    VkMemoryRequirements needs;
    vkGetImageMemoryRequirements(device, *image, &needs);
    CHECK(vkBindImageMemory(device, *image, allocate(needs, 0), 0));
    VkImageView view;
    CHECK(vkCreateImageView(device,
                            INFO(VkImageViewCreateInfo, IMAGE_VIEW_CREATE_INFO, .image = *image,
                                 .viewType = VK_IMAGE_VIEW_TYPE_2D, .format = FORMAT,
                                 .subresourceRange = WHOLE_IMAGE),
                            NULL, &view));
    return view;
}

// All that an exported function asks of its host: one storage buffer, with the bytes of its `.bin`.
// With its weights as constants it asks nothing, and `path` is null.
static VkDescriptorSet bind_weights(const char* path, VkDescriptorSetLayout* layout)
{
    const VkDescriptorType type = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
    VkDescriptorSetLayoutBinding binding = {0, type, 1, VK_SHADER_STAGE_FRAGMENT_BIT, NULL};
    CHECK(vkCreateDescriptorSetLayout(device,
                                      INFO(VkDescriptorSetLayoutCreateInfo,
                                           DESCRIPTOR_SET_LAYOUT_CREATE_INFO, .bindingCount = 1,
                                           .pBindings = &binding),
                                      NULL, layout));
    VkDescriptorPool pool;
    CHECK(vkCreateDescriptorPool(device,
                                 INFO(VkDescriptorPoolCreateInfo, DESCRIPTOR_POOL_CREATE_INFO,
                                      .maxSets = 1, .poolSizeCount = 1,
                                      .pPoolSizes = &(VkDescriptorPoolSize){type, 1}),
                                 NULL, &pool));
    VkDescriptorSet set;
    CHECK(vkAllocateDescriptorSets(device,
                                   INFO(VkDescriptorSetAllocateInfo, DESCRIPTOR_SET_ALLOCATE_INFO,
                                        .descriptorPool = pool, .descriptorSetCount = 1,
                                        .pSetLayouts = layout),
                                   &set));
    if (!path) return set;

    size_t size;
    void *mapped, *weights = read_file(path, &size);
    VkBuffer buffer = mapped_buffer(size, VK_BUFFER_USAGE_STORAGE_BUFFER_BIT, &mapped);
    memcpy(mapped, weights, size);
    free(weights);
    vkUpdateDescriptorSets(device, 1,
                           INFO(VkWriteDescriptorSet, WRITE_DESCRIPTOR_SET, .dstSet = set,
                                .descriptorCount = 1, .descriptorType = type,
                                .pBufferInfo = &(VkDescriptorBufferInfo){buffer, 0, size}),
                           0, NULL);
    return set;
}

static VkPipelineShaderStageCreateInfo load_stage(const char* path, VkShaderStageFlagBits stage)
{
    size_t size;
    uint32_t* code = read_file(path, &size);
    VkShaderModule module;
    CHECK(vkCreateShaderModule(
        device,
        INFO(VkShaderModuleCreateInfo, SHADER_MODULE_CREATE_INFO, .codeSize = size, .pCode = code),
        NULL, &module));
    free(code);
    return *INFO(VkPipelineShaderStageCreateInfo, PIPELINE_SHADER_STAGE_CREATE_INFO, .stage = stage,
                 .module = module, .pName = "main");
}

static VkPipeline make_pipeline(char** paths, VkPipelineLayout layout, VkRect2D area)
{
    VkPipelineShaderStageCreateInfo stages[] = {load_stage(paths[0], VK_SHADER_STAGE_VERTEX_BIT),
                                                load_stage(paths[1], VK_SHADER_STAGE_FRAGMENT_BIT)};
    VkViewport viewport = {0, 0, (float)area.extent.width, (float)area.extent.height, 0, 1};
    VkPipelineColorBlendAttachmentState opaque = {.colorWriteMask = 0xf};
    VkGraphicsPipelineCreateInfo* info =
        INFO(VkGraphicsPipelineCreateInfo, GRAPHICS_PIPELINE_CREATE_INFO,
             .pNext = INFO(VkPipelineRenderingCreateInfo, PIPELINE_RENDERING_CREATE_INFO,
                           .colorAttachmentCount = 1, .pColorAttachmentFormats = &FORMAT),
             .stageCount = 2, .pStages = stages, .layout = layout,
             .pVertexInputState = INFO(VkPipelineVertexInputStateCreateInfo,
                                       PIPELINE_VERTEX_INPUT_STATE_CREATE_INFO, .flags = 0),
             .pInputAssemblyState = INFO(VkPipelineInputAssemblyStateCreateInfo,
                                         PIPELINE_INPUT_ASSEMBLY_STATE_CREATE_INFO,
                                         .topology = VK_PRIMITIVE_TOPOLOGY_TRIANGLE_LIST),
             .pViewportState = INFO(VkPipelineViewportStateCreateInfo,
                                    PIPELINE_VIEWPORT_STATE_CREATE_INFO, .viewportCount = 1,
                                    .pViewports = &viewport, .scissorCount = 1, .pScissors = &area),
             .pRasterizationState = INFO(VkPipelineRasterizationStateCreateInfo,
                                         PIPELINE_RASTERIZATION_STATE_CREATE_INFO, .lineWidth = 1),
             .pMultisampleState =
                 INFO(VkPipelineMultisampleStateCreateInfo, PIPELINE_MULTISAMPLE_STATE_CREATE_INFO,
                      .rasterizationSamples = 1),
             .pColorBlendState =
                 INFO(VkPipelineColorBlendStateCreateInfo, PIPELINE_COLOR_BLEND_STATE_CREATE_INFO,
                      .attachmentCount = 1, .pAttachments = &opaque));
    VkPipeline pipeline;
    CHECK(vkCreateGraphicsPipelines(device, VK_NULL_HANDLE, 1, info, NULL, &pipeline));
    return pipeline;
}

static VkCommandBuffer begin_commands(void)
{
    VkCommandPool pool;
    CHECK(vkCreateCommandPool(
        device, INFO(VkCommandPoolCreateInfo, COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = family),
        NULL, &pool));
    VkCommandBuffer commands;
    CHECK(vkAllocateCommandBuffers(device,
                                   INFO(VkCommandBufferAllocateInfo, COMMAND_BUFFER_ALLOCATE_INFO,
                                        .commandPool = pool, .commandBufferCount = 1),
                                   &commands));
    CHECK(vkBeginCommandBuffer(
        commands, INFO(VkCommandBufferBeginInfo, COMMAND_BUFFER_BEGIN_INFO, .flags = 0)));
    return commands;
}

// Whatever follows, on the host too, sees all that has been written.
static void barrier(VkCommandBuffer commands, VkImage image, VkImageLayout old_layout)
{
    const VkPipelineStageFlags all = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
    const VkAccessFlags write = VK_ACCESS_MEMORY_WRITE_BIT, read = VK_ACCESS_MEMORY_READ_BIT;
    vkCmdPipelineBarrier(
        commands, all, all | VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
        INFO(VkMemoryBarrier, MEMORY_BARRIER, .srcAccessMask = write, .dstAccessMask = read), 0,
        NULL, 1,
        INFO(VkImageMemoryBarrier, IMAGE_MEMORY_BARRIER, .srcAccessMask = write,
             .dstAccessMask = read | write, .oldLayout = old_layout,
             .newLayout = VK_IMAGE_LAYOUT_GENERAL, .image = image,
             .subresourceRange = WHOLE_IMAGE));
}

int main(int count, char** arguments)
{
    NEED((count == 5 || count == 6) && atoi(arguments[3]) > 0);
    uint32_t size = (uint32_t)atoi(arguments[3]);
    VkRect2D area = {{0, 0}, {size, size}};
    open_device();

    VkDescriptorSetLayout set_layout;
    VkDescriptorSet set = bind_weights(arguments[5], &set_layout);
    VkPipelineLayout layout;
    CHECK(vkCreatePipelineLayout(device,
                                 INFO(VkPipelineLayoutCreateInfo, PIPELINE_LAYOUT_CREATE_INFO,
                                      .setLayoutCount = 1, .pSetLayouts = &set_layout),
                                 NULL, &layout));
    VkPipeline pipeline = make_pipeline(arguments + 1, layout, area);
    VkImage image;
    VkImageView view = make_target(size, &image);
    void* pixels;
    VkBuffer readback =
        mapped_buffer(4ull * size * size, VK_BUFFER_USAGE_TRANSFER_DST_BIT, &pixels);

    VkCommandBuffer commands = begin_commands();
    barrier(commands, image, VK_IMAGE_LAYOUT_UNDEFINED);
    vkCmdBeginRendering(
        commands,
        INFO(VkRenderingInfo, RENDERING_INFO, .renderArea = area, .layerCount = 1,
             .colorAttachmentCount = 1,
             .pColorAttachments = INFO(VkRenderingAttachmentInfo, RENDERING_ATTACHMENT_INFO,
                                       .imageView = view, .imageLayout = VK_IMAGE_LAYOUT_GENERAL,
                                       .loadOp = VK_ATTACHMENT_LOAD_OP_CLEAR)));
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_GRAPHICS, pipeline);
    vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_GRAPHICS, layout, 0, 1, &set, 0, NULL);
    vkCmdDraw(commands, 3, 1, 0, 0);
    vkCmdEndRendering(commands);
    barrier(commands, image, VK_IMAGE_LAYOUT_GENERAL);
    VkBufferImageCopy copy = {.imageSubresource = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1},
                              .imageExtent = {size, size, 1}};
    vkCmdCopyImageToBuffer(commands, image, VK_IMAGE_LAYOUT_GENERAL, readback, 1, &copy);
    barrier(commands, image, VK_IMAGE_LAYOUT_GENERAL);
    CHECK(vkEndCommandBuffer(commands));

    VkQueue queue;
    vkGetDeviceQueue(device, family, 0, &queue);
    CHECK(vkQueueSubmit(
        queue, 1,
        INFO(VkSubmitInfo, SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands),
        VK_NULL_HANDLE));
    CHECK(vkQueueWaitIdle(queue));
    FILE* file = fopen(arguments[4], "wb");
    NEED(file && fwrite(pixels, 4 * size, size, file) == size && fclose(file) == 0);
    return 0;
}
