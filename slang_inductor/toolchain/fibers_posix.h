// How `fibers.h` switches stacks where there is ucontext.

#pragma GCC visibility push(default)
#include <sys/mman.h>
#include <ucontext.h>
#pragma GCC visibility pop

namespace fibers {

struct Context {
    ucontext_t registers;
    char* stack;

    void switch_to(Context& other) { swapcontext(&registers, &other.registers); }

    __attribute__((noinline)) void create(void (*work)(), size_t bytes) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        void* memory = mmap(0, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (memory == MAP_FAILED) throw "no memory for a thread's stack";
        getcontext(&registers);
        registers.uc_stack = {};
        registers.uc_stack.ss_sp = stack = (char*)memory;
        registers.uc_stack.ss_size = bytes;
        registers.uc_link = nullptr;
        makecontext(&registers, work, 0);
    }

    void destroy(size_t bytes) { munmap(stack, bytes); }
};

// The calling thread's own.
struct Home : Context {};

}  // namespace fibers
