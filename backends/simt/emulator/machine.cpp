// Runs a block's threads as coroutines. A warp runs as far ahead of the others as it can, so a missing barrier shows.
// The first warp leads in one block, and the last in the next.

#include "machine.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

Index threadIdx, blockIdx, blockDim, gridDim;

// Saves the registers that a call preserves and the stack pointer, and takes up those of another stack.
extern "C" void switch_stacks(void **from, void *to);
asm(R"(
    .text
    .hidden switch_stacks
switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

namespace emulator {
namespace {

constexpr unsigned LANES = 32, MOST_THREADS = 1024, STACK_WORDS = 8192, GUARD_BYTES = 256;

// Threads that wait for each other. Those that have ended are not waited for.
struct Team {
    std::uint32_t round, alive, waiting;

    void release_if_complete() {
        if (waiting == alive) waiting = 0, round++;
    }

    void meet() {
        const std::uint32_t own = round;
        waiting++;
        release_if_complete();
        wait_while(round, own);
    }
};

struct Thread {
    void *stack_pointer;
    const std::uint32_t *word;
    std::uint32_t value;
    Pending pending;
    alignas(16) void *stack[STACK_WORDS];
};

struct Warp {
    Team team;
    // One set is read while the next is written.
    Words words[2][LANES];
};

Thread threads[MOST_THREADS];
Warp warps[MOST_THREADS / LANES];
Team block;
bool flags[3];
void *scheduler;
unsigned char *shared;
const std::function<void()> *kernel;

[[noreturn]] void thread_main() {
    (*kernel)();
    for (Team *team : {&warps[threadIdx.x / LANES].team, &block}) team->alive--, team->release_if_complete();
    static const std::uint32_t never = 0;
    for (;;) wait_while(never, 0);
}

// Runs a warp's threads until all of them wait, and says whether any could run.
bool advance(unsigned first) {
    bool ran = false;
    for (bool again = true; again;) {
        again = false;
        for (threadIdx.x = first; threadIdx.x < first + LANES; threadIdx.x++) {
            const Thread &thread = threads[threadIdx.x];
            if (thread.word && *thread.word == thread.value) continue;
            switch_stacks(&scheduler, thread.stack_pointer);
            ran = again = true;
        }
    }
    return ran;
}

void run_block() {
    block = {0, blockDim.x, 0};
    std::memset(flags, 0, sizeof flags);
    for (unsigned index = 0; index < blockDim.x; index++) {
        Thread &thread = threads[index];
        warps[index / LANES].team = {0, LANES, 0};
        thread.word = nullptr;
        thread.pending.open_copies.clear(), thread.pending.copies.clear();
        thread.stack[STACK_WORDS - 2] = reinterpret_cast<void *>(thread_main);
        thread.stack_pointer = &thread.stack[STACK_WORDS - 8];
    }
    static bool last_leads;
    last_leads = !last_leads;
    while (block.alive > 0) {
        bool ran = false;
        for (unsigned passed = 0; passed < blockDim.x; passed += LANES)
            ran |= advance(last_leads ? blockDim.x - LANES - passed : passed);
        if (!ran) fail("every thread of a block waits");
    }
}

} // namespace

void fail(const char *message) {
    std::fprintf(stderr, "GPU emulator: %s\n", message);
    std::abort();
}

Pending &pending() { return threads[threadIdx.x].pending; }
unsigned char *shared_memory() { return shared; }

void wait_while(const std::uint32_t &word, std::uint32_t value) {
    Thread &thread = threads[threadIdx.x];
    if (word != value) return;
    thread.word = &word, thread.value = value;
    switch_stacks(&thread.stack_pointer, scheduler);
}

const Words *exchange(const Words &own) {
    Warp &warp = warps[threadIdx.x / LANES];
    Words *words = warp.words[warp.team.round % 2];
    std::memcpy(words[threadIdx.x % LANES], own, sizeof own);
    warp.team.meet();
    return words;
}

bool synchronize_block(bool flag) {
    bool &any = flags[block.round % 3];
    any |= flag;
    flags[(block.round + 1) % 3] = false;
    block.meet();
    return any;
}

// Blocks run one after another, from the last. Each finds its shared memory full of NaN.
void run_grid(unsigned blocks, unsigned block_threads, unsigned shared_bytes, const std::function<void()> &body) {
    if (blocks == 0 || block_threads % LANES || block_threads > MOST_THREADS) fail("a launch has a wrong shape");
    const auto memory = std::make_unique<unsigned char[]>(shared_bytes + GUARD_BYTES);
    gridDim.x = blocks, blockDim.x = block_threads, shared = memory.get(), kernel = &body;
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
        std::memset(shared, 0xff, shared_bytes + GUARD_BYTES);
        run_block();
        for (unsigned byte = 0; byte < GUARD_BYTES; byte++) {
            if (shared[shared_bytes + byte] != 0xff) fail("a block wrote past its shared memory");
        }
    }
}

} // namespace emulator
