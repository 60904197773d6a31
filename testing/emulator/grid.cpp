// Runs a grid on the host. See cuda_runtime.h.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

namespace emulator {
namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
enum class State { kReady, kAtBlockBarrier, kAtWarpBarrier, kFinished };

using Context = void* [5];  // as `__builtin_setjmp` fills it

struct Fiber {
  alignas(64) char stack[16 << 10];
  Context context;
  State state;
};

Fiber fibers[kMaxThreads];
int offered[kMaxThreads], shared[kMaxThreads];
Context scheduler;
const std::function<void()>* running_kernel;
std::minstd_rand shuffler;

// These switch without `swapcontext`, whose system call costs more than most threads' work. ASan
// must not see the jump, or it would forget what it knows of the stack.
[[gnu::noipa, gnu::no_sanitize("address", "undefined")]] void jump_to(Context to) {
  __builtin_longjmp(to, 1);
}

[[gnu::noipa, gnu::no_sanitize("address", "undefined")]] void switch_context(Context from,
                                                                             Context to) {
  if (!__builtin_setjmp(from)) jump_to(to);
}

void pause_as(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  switch_context(fiber.context, scheduler);
}

// A fiber outlives its block, since making a context costs more than most threads' work.
void run_threads_forever() {
  for (;;) {
    pause_as(State::kFinished);
    (*running_kernel)();
  }
}

// Runs a fiber from the bottom of its stack, as far as its first pause.
[[gnu::noipa, gnu::no_sanitize("address", "undefined")]] void start_fiber(unsigned thread) {
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fibers[thread].stack;
  start.uc_stack.ss_size = sizeof fibers[thread].stack;
  makecontext(&start, run_threads_forever, 0);
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

bool all_are(State state, unsigned first, unsigned count) {
  return std::all_of(fibers + first, fibers + first + count,
                     [&](const Fiber& fiber) { return fiber.state == state; });
}

void release(unsigned first, unsigned count) {
  for (unsigned thread = first; thread < first + count; ++thread) {
    fibers[thread].state = State::kReady;
  }
}

// Takes a warp as far as it can go alone, so that warps get as far apart as CUDA allows.
void run_warp(unsigned first) {
  unsigned lanes[kWarp];
  std::iota(lanes, lanes + kWarp, first);
  for (;;) {
    std::shuffle(lanes, lanes + kWarp, shuffler);
    for (const unsigned thread : lanes) {
      threadIdx.x = thread;
      switch_context(scheduler, fibers[thread].context);
    }
    if (!all_are(State::kAtWarpBarrier, first, kWarp)) return;
    std::copy_n(offered + first, kWarp, shared + first);
    release(first, kWarp);
  }
}

bool run_block(unsigned threads) {
  std::vector<unsigned> warps(threads / kWarp);
  std::iota(warps.begin(), warps.end(), 0);
  do {
    release(0, threads);
    std::shuffle(warps.begin(), warps.end(), shuffler);
    for (const unsigned warp : warps) run_warp(warp * kWarp);
  } while (all_are(State::kAtBlockBarrier, 0, threads));
  return all_are(State::kFinished, 0, threads);
}

}  // namespace

cudaError_t run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (!blocks || !threads || threads > kMaxThreads || threads % kWarp) {
    return cudaErrorInvalidConfiguration;
  }
  running_kernel = &kernel;
  blockDim = threads;
  for (unsigned thread = 0; thread < threads; ++thread) {
    if (fibers[thread].state != State::kFinished) start_fiber(thread);
  }
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  for (const unsigned block : order) {
    blockIdx = block;
    if (!run_block(threads)) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

void wait_for_block() { pause_as(State::kAtBlockBarrier); }

const int* share_with_warp(unsigned mask, int value) {
  if (mask != 0xffffffffu) std::abort();  // only whole warps are emulated
  offered[threadIdx.x] = value;
  pause_as(State::kAtWarpBarrier);
  return shared + threadIdx.x / kWarp * kWarp;
}

}  // namespace emulator
