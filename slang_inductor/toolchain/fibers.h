// Barriers on the cpu target. A group's threads run one after another in a fiber. When one waits at
// a barrier, a new fiber takes the next thread, and once all wait they go on in turn.
// The system's own header comes first, with `Context` and `Home`.

namespace fibers {

// `cpp.py` refuses code that needs more stack. Only the pages that are touched take memory.
constexpr size_t STACK_BYTES = 1 << 20, MOST = 1024;

struct Fiber {
    Context context;
    bool done;
};

struct Group {
    Fiber fibers[MOST];
    Home home;
    size_t created, current;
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
    group->fibers[group->current].context.switch_to(group->home);
}

// It serves one group after another.
static void run_fiber() {
    for (;;) {
        group->kernel(&group->place, &group->arguments, nullptr);
        group->fibers[group->current].done = true;
        wait_at_barrier();
    }
}

static bool resume(size_t at) {
    group->current = at;
    if (!group->fibers[at].done) group->home.switch_to(group->fibers[at].context);
    return !group->fibers[at].done;
}

static void prepare(size_t at) {
    if (at == group->created) {
        group->fibers[at].context.create(run_fiber, STACK_BYTES);
        group->created++;
    }
    group->fibers[at].done = false;
}

// A thread that has returned no longer counts at a barrier, as on CUDA.
static void run_group() {
    size_t count = 0;
    bool waiting = false;
    group->next_thread = group->threads = 0;
    do {
        prepare(count);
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
        for (size_t at = 0; at < group->created; at++) group->fibers[at].context.destroy(STACK_BYTES);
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
