#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// vkd3d's functions use Microsoft's calling convention, which ctypes lacks on Linux. All that we
// call take at most ten integers or pointers, and ignore the rest.
typedef uint64_t W;
typedef W __attribute__((ms_abi)) (*Function)(W, W, W, W, W, W, W, W, W, W);

W call_as_windows_does(Function function, W a, W b, W c, W d, W e, W f, W g, W h, W i, W j) {
    return function(a, b, c, d, e, f, g, h, i, j);
}

enum { MAGIC = 0x07230203, ID_BOUND = 3, HEADER = 5, EXTENSION = 10, MODE = 16, CAPABILITY = 17 };
enum { TYPE_FLOAT = 22, DECORATE = 71, ADD = 129, SUBTRACT = 131, MULTIPLY = 133, DIVIDE = 136 };
enum { NO_CONTRACTION = 42, PRESERVE_CAPABILITY = 4466, PRESERVE_MODE = 4461 };
typedef struct { uint32_t *words; size_t bytes; } Code;

static uint32_t *keep_order_of_doubles(uint32_t *at, uint32_t *end, uint32_t *out, char *kept) {
    for (uint32_t doubles = 0; at < end; at += *at >> 16) {
        uint32_t op = *at & 0xffff;
        if (op == DECORATE && at[2] == NO_CONTRACTION) kept[at[1]] = 1;
        if (op == TYPE_FLOAT && at[2] == 64) doubles = at[1];
        int computes = op == ADD || op == SUBTRACT || op == MULTIPLY || op == DIVIDE;
        if (computes && at[1] == doubles && !kept[at[2]])
            out = mempcpy(out, (uint32_t[]){3 << 16 | DECORATE, at[2], NO_CONTRACTION}, 12);
    }
    return out;
}

// Direct3D's precise arithmetic keeps its order, NaN, infinities and the signs of zeros. vkd3d asks
// Vulkan only for the order of floats, and our probes see that. This wraps its translator, and asks
// for the rest.
int vkd3d_shader_compile(const void *wanted, Code *code, char **messages) {
    void *library = dlopen("libvkd3d-shader.so.1", RTLD_NOW | RTLD_NOLOAD);
    int (*translate)(const void *, Code *, char **) = dlsym(library, "vkd3d_shader_compile");
    int result = translate(wanted, code, messages);
    if (result < 0 || code->words[0] != MAGIC) return result;

    uint32_t *old = code->words, *end = old + code->bytes / 4, *at = old + HEADER;
    uint32_t *edited = malloc(2 * code->bytes), *out = mempcpy(edited, old, 4 * HEADER);
    char *kept = calloc(old[ID_BOUND], 1);
    for (int declared = 0, asked = 0, decorated = 0; at < end; at += *at >> 16) {
        if ((*at & 0xffff) != CAPABILITY && !declared++) {
            uint32_t head[9] = {2 << 16 | CAPABILITY, PRESERVE_CAPABILITY, 7 << 16 | EXTENSION};
            strcpy((char *)(head + 3), "SPV_KHR_float_controls");
            out = mempcpy(out, head, sizeof head);
        }
        if ((*at & 0xffff) == MODE && !asked++)
            for (uint32_t bits = 32; bits <= 64; bits *= 2)
                out = mempcpy(out, (uint32_t[]){4 << 16 | MODE, at[1], PRESERVE_MODE, bits}, 16);
        if ((*at & 0xffff) == DECORATE && !decorated++)
            out = keep_order_of_doubles(at, end, out, kept);
        out = mempcpy(out, at, 4 * (*at >> 16));
    }
    free(kept);
    free(old);
    *code = (Code){edited, 4 * (out - edited)};
    return result;
}
