/* What happens in a frame: binding, recording, and reading the status. */
#include <inttypes.h>

#include "si_private.h"

/* Vulkan allows 65,535 groups along an axis, so kernels expect a longer grid to be folded. */
#define GRID_WIDTH 32768
#define MOST_GROUPS ((int64_t)GRID_WIDTH * 65535)
#define LARGEST_UPDATE 65536
#define COMPUTE VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
#define TRANSFER VK_PIPELINE_STAGE_TRANSFER_BIT

static SiResult unattached(SiModel* model)
{
    return si_fail(model, SI_ERROR_USAGE, "The model has no device. Call si_attach first.");
}

SiResult si_bind(SiModel* model, uint32_t buffer, VkBuffer bound, VkDeviceSize offset,
                 VkDeviceSize bytes)
{
    if (!model->family) return unattached(model);
    if (buffer >= model->buffer_count)
        return si_fail(model, SI_ERROR_USAGE, "The model has no buffer %" PRIu32 ".", buffer);
    SI_STRUCT(VkBufferDeviceAddressInfo, query, BUFFER_DEVICE_ADDRESS_INFO);
    query.buffer = bound;
    uint64_t address = bound ? vkGetBufferDeviceAddress(model->device, &query) + offset : 0;
    if (address % 16 || offset % 4 || bytes == VK_WHOLE_SIZE)
        return si_fail(model, SI_ERROR_USAGE,
                       "%s needs an address that is a multiple of 16, and a count of bytes.",
                       model->buffers[buffer].name);
    SiSlot* slot = &model->slots[buffer];
    slot->bound = bound;
    slot->bound_offset = offset;
    slot->bound_bytes = bound ? bytes : 0;
    slot->address = address;
    return SI_SUCCESS;
}

static SiResult check_bindings(SiModel* model, bool is_reset)
{
    const SiBuffer* buffers = model->buffers;
    const SiSlot* slots = model->slots;
    for (uint32_t at = 0; at < model->buffer_count; at++) {
        if (is_reset && (buffers[at].role == SI_INPUT || buffers[at].role == SI_OUTPUT)) continue;
        if (slots[at].bound_bytes < buffers[at].room)
            return si_fail(model, slots[at].bound ? SI_ERROR_SIZE : SI_ERROR_USAGE,
                           "%s needs %" PRIu64 " bytes at these sizes, and %" PRIu64 " are bound.",
                           buffers[at].name, buffers[at].room, slots[at].bound_bytes);
        for (uint32_t other = 0; slots[at].written && !is_reset && other < model->buffer_count;
             other++)
            if (other != at && buffers[at].room && buffers[other].room &&
                slots[at].address < slots[other].address + buffers[other].room &&
                slots[other].address < slots[at].address + buffers[at].room)
                return si_fail(model, SI_ERROR_USAGE, "%s is written, and overlaps %s.",
                               buffers[at].name, buffers[other].name);
    }
    return SI_SUCCESS;
}

static SiResult fill_table(SiModel* model, SiSequence sequence, uint64_t* bytes)
{
    uint64_t* word = model->table;
    for (const SiDispatch* each = sequence.dispatches; each < sequence.dispatches + sequence.count;
         each++) {
        int64_t groups = si_value(model->values, each->groups);
        if (groups > MOST_GROUPS)
            return si_fail(model, SI_ERROR_SIZE, "At these sizes, kernel %s has too many groups.",
                           model->kernels[each->kernel].name);
        for (uint32_t at = 0; groups > 0 && at < each->argument_count; at++) {
            int64_t buffer = each->arguments[at].buffer;
            uint64_t base = buffer < 0 ? 0 : model->slots[buffer].address;
            base += buffer == model->workspace ? model->table_bytes : 0;
            *word++ = base + (uint64_t)si_value(model->values, each->arguments[at].number);
        }
    }
    *bytes = sizeof *word * (uint64_t)(word - model->table);
    return SI_SUCCESS;
}

static void barrier(VkCommandBuffer commands, VkPipelineStageFlags before,
                    VkPipelineStageFlags after)
{
    SI_STRUCT(VkMemoryBarrier, memory, MEMORY_BARRIER);
    memory.srcAccessMask =
        VK_ACCESS_SHADER_WRITE_BIT | (before & TRANSFER ? VK_ACCESS_TRANSFER_WRITE_BIT : 0);
    memory.dstAccessMask = after == TRANSFER
                               ? VK_ACCESS_TRANSFER_WRITE_BIT
                               : VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
    vkCmdPipelineBarrier(commands, before, after, 0, 1, &memory, 0, NULL, 0, NULL);
}

static void dispatch_all(const SiModel* model, SiSequence sequence, VkCommandBuffer commands)
{
    uint64_t arguments = model->slots[model->workspace].address;
    const SiDispatch* last = NULL;
    for (const SiDispatch* each = sequence.dispatches; each < sequence.dispatches + sequence.count;
         each++) {
        int64_t groups = si_value(model->values, each->groups);
        if (groups <= 0) continue;
        if (last && (each->waits || each->stage != last->stage))
            barrier(commands, COMPUTE, COMPUTE);
        vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE,
                          model->kernels[each->kernel].pipeline);
        vkCmdPushConstants(commands, model->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                           sizeof arguments, &arguments);
        vkCmdDispatch(commands, (uint32_t)(groups < GRID_WIDTH ? groups : GRID_WIDTH),
                      (uint32_t)((groups + GRID_WIDTH - 1) / GRID_WIDTH), 1);
        arguments += sizeof(uint64_t) * each->argument_count;
        last = each;
    }
}

/* The table travels inside the command buffer, so any number of frames can be in flight. */
static SiResult record(SiModel* model, VkCommandBuffer commands, bool is_reset)
{
    if (!model->family) return unattached(model);
    SiSequence sequence = is_reset ? model->family->reset : model->family->run;
    const SiSlot *workspace = &model->slots[model->workspace],
                 *status = &model->slots[model->status];
    uint64_t bytes = 0, status_bytes = model->buffers[model->status].room;
    SiResult result = check_bindings(model, is_reset);
    if (result || (result = fill_table(model, sequence, &bytes))) return result;

    barrier(commands, COMPUTE | TRANSFER, TRANSFER);
    for (uint64_t done = 0; done < bytes; done += LARGEST_UPDATE)
        vkCmdUpdateBuffer(commands, workspace->bound, workspace->bound_offset + done,
                          bytes - done < LARGEST_UPDATE ? bytes - done : LARGEST_UPDATE,
                          (const char*)model->table + done);
    if (is_reset && status_bytes)
        vkCmdFillBuffer(commands, status->bound, status->bound_offset, status_bytes, 0);
    barrier(commands, COMPUTE | TRANSFER, COMPUTE);
    dispatch_all(model, sequence, commands);
    return SI_SUCCESS;
}

SiResult si_record_reset(SiModel* model, VkCommandBuffer commands)
{
    return record(model, commands, true);
}

SiResult si_record_run(SiModel* model, VkCommandBuffer commands)
{
    return record(model, commands, false);
}

/* Each kernel has a word, which holds the number of its failed check. */
SiResult si_check(SiModel* model, void* status)
{
    if (!model->family) return unattached(model);
    uint32_t* words = (uint32_t*)status;
    uint64_t count = model->buffers[model->status].bytes / sizeof *words;
    SiResult result = SI_SUCCESS;
    for (uint32_t at = 0; at < count && at < model->kernel_count; at++) {
        const SiKernel* kernel = &model->kernels[at];
        uint32_t failed = kernel->check_count ? words[at] : 0;
        if (!failed) continue;
        words[at] = 0;
        if (!result)
            result = si_fail(model, SI_ERROR_CHECK, "%s, in kernel %s.",
                             failed <= kernel->check_count ? kernel->checks[failed - 1]
                                                           : "A check failed",
                             kernel->name);
    }
    return result;
}
