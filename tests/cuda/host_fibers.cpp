// Runs the threads of one block in turns. host_threads.h says in which order.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>

namespace {

enum State { READY, AT_WARP, AT_BLOCK, DONE };
constexpr int DEADLOCK = 702;  // CUDA_ERROR_LAUNCH_TIMEOUT

struct Fiber {
    jmp_buf place;  // switching with it makes no system call, unlike swapcontext
    bool exists;
    char stack[1 << 16];
} fibers[1024], *running;

State states[1024];
jmp_buf scheduler;
void (*work)(void *);
void *given;
int failure;

void yield(State state) {
    states[running - fibers] = state;
    if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

void serve() {
    for (;; yield(DONE)) work(given);
}

void resume(Fiber &fiber) {
    running = &fiber;
    if (_setjmp(scheduler)) return;
    if (fiber.exists) _longjmp(fiber.place, 1);
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {.ss_sp = fiber.stack, .ss_size = sizeof fiber.stack};
    makecontext(&start, serve, 0);
    fiber.exists = true;
    setcontext(&start);
}

bool are_all(State state, unsigned first, unsigned count) {
    return std::count(states + first, states + first + count, state) == count;
}

}  // namespace

extern "C" void meet(bool whole_block) { yield(whole_block ? AT_BLOCK : AT_WARP); }

extern "C" void give_up(int status) {
    failure = status;
    _longjmp(scheduler, 1);
}

extern "C" int run_block(void (*thread)(void *), void *argument, unsigned threads, unsigned *current, bool backwards) {
    work = thread, given = argument, failure = 0;
    const unsigned warps = (threads + 31) / 32;
    do {
        for (unsigned turn = 0; turn < warps && !failure; turn++) {
            const unsigned first = 32 * (backwards ? warps - 1 - turn : turn), end = std::min(first + 32, threads);
            do {
                for (*current = first; *current < end && !failure; ++*current) resume(fibers[*current]);
            } while (!failure && end == first + 32 && are_all(AT_WARP, first, 32));
        }
    } while (!failure && are_all(AT_BLOCK, 0, threads));
    if (!failure && !are_all(DONE, 0, threads)) failure = DEADLOCK;
    if (failure) for (Fiber &fiber : fibers) fiber.exists = false;
    return failure;
}
