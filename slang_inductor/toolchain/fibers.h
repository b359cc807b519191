// Barriers on the cpu target. A group's threads run one after another in a fiber. When one waits at
// a barrier, a new fiber takes the next thread, and once all wait they go on in turn.

#pragma GCC visibility push(default)
#include <sys/mman.h>
#include <ucontext.h>
#pragma GCC visibility pop

namespace fibers {

// `cpp.py` refuses code that needs more stack. Only the pages that are touched take memory.
constexpr size_t STACK_BYTES = 1 << 20, MOST = 1024;

struct Fiber {
    ucontext_t context;
    char* stack;
    bool done;
};

struct Group {
    Fiber fibers[MOST];
    ucontext_t home;
    size_t current;
    uint32_t next_thread, threads;
    void (*kernel)(ComputeVaryingInput*, void*, void*);
    ComputeVaryingInput place;
    void* arguments;
};

static thread_local Group* group;

static bool take_thread(uint32_t count, uint32_t* thread) {
    group->threads = count;
    *thread = group->next_thread;
    return *thread < count && ++group->next_thread;
}

__attribute__((noinline)) static void wait_at_barrier() {
    swapcontext(&group->fibers[group->current].context, &group->home);
}

static void run_fiber() {
    group->kernel(&group->place, &group->arguments, nullptr);
    group->fibers[group->current].done = true;
}

static bool resume(size_t at) {
    group->current = at;
    if (!group->fibers[at].done) swapcontext(&group->home, &group->fibers[at].context);
    return !group->fibers[at].done;
}

__attribute__((noinline)) static void prepare(Fiber& fiber) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (!fiber.stack) fiber.stack = (char*)mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (fiber.stack == MAP_FAILED) throw "no memory for a thread's stack";
    getcontext(&fiber.context);
    fiber.context.uc_stack = {};
    fiber.context.uc_stack.ss_sp = fiber.stack;
    fiber.context.uc_stack.ss_size = STACK_BYTES;
    fiber.context.uc_link = &group->home;
    fiber.done = false;
    makecontext(&fiber.context, run_fiber, 0);
}

// A thread that has returned no longer counts at a barrier, as on CUDA.
static void run_group() {
    size_t count = 0;
    bool waiting = false;
    group->next_thread = group->threads = 0;
    do {
        prepare(group->fibers[count]);
        waiting |= resume(count++);
    } while (group->next_thread < group->threads);
    while (waiting) {
        waiting = false;
        for (size_t at = 0; at < count; at++) waiting |= resume(at);
    }
}

struct Owned {
    Owned() { group = new Group(); }
    ~Owned() {
        for (Fiber& each : group->fibers)
            if (each.stack && each.stack != MAP_FAILED) munmap(each.stack, STACK_BYTES);
        delete group;
    }
};

static void run(decltype(Group::kernel) kernel, int64_t begin, int64_t end, void* arguments) {
    Owned owned;
    group->kernel = kernel;
    group->arguments = arguments;
    for (uint32_t at = begin; at < end; at++) {
        group->place = {{at, 0, 0}, {at + 1, 1, 1}};
        run_group();
    }
}

}  // namespace fibers
