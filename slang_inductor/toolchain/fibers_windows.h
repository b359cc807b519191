// How `fibers.h` switches stacks on Windows.

// Declared here, because <windows.h> has macros that would rename users' functions.
extern "C" {
void* ConvertThreadToFiber(void* parameter);
int ConvertFiberToThread();
int IsThreadAFiber();
void* CreateFiberEx(size_t commit, size_t reserve, unsigned flags, void (*work)(), void* parameter);
void DeleteFiber(void* fiber);
void SwitchToFiber(void* fiber);
void RaiseException(unsigned code, unsigned flags, unsigned count, const void* arguments);

// The PE format's directory of `thread_local` variables. The linker sorts theirs between these two.
__attribute__((section(".tls"))) char _tls_start = 0;
__attribute__((section(".tls$ZZZ"))) char _tls_end = 0;
unsigned _tls_index;
void (*_tls_callbacks)();
struct TlsDirectory {
    void *start, *end, *index, *callbacks;
    unsigned zeros, alignment;
} _tls_used = {&_tls_start, &_tls_end, &_tls_index, &_tls_callbacks};
}

namespace fibers {

static void* or_out_of_memory(void* fiber) {
    if (!fiber) RaiseException(0xC0000017, 1, 0, nullptr);
    return fiber;
}

struct Context {
    void* fiber;

    void switch_to(Context& other) { SwitchToFiber(other.fiber); }
    void create(void (*work)(), size_t bytes) {
        fiber = or_out_of_memory(CreateFiberEx(0, bytes, 0, work, nullptr));
    }
    void destroy(size_t) { DeleteFiber(fiber); }
};

// The calling thread's own. It is left as it was found.
struct Home : Context {
    bool was_fiber = IsThreadAFiber();

    Home() {
        if (was_fiber) __asm__ volatile("movq %%gs:0x20, %0" : "=r"(fiber));  // GetCurrentFiber
        else fiber = or_out_of_memory(ConvertThreadToFiber(nullptr));
    }
    ~Home() {
        if (!was_fiber) ConvertFiberToThread();
    }
};

}  // namespace fibers
