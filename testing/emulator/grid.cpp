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

struct Fiber {
  alignas(64) char stack[16 << 10];
  ucontext_t context;
  State state;
};

Fiber fibers[kMaxThreads];
int offered[kMaxThreads], shared[kMaxThreads];
ucontext_t scheduler;
const std::function<void()>* running_kernel;
std::minstd_rand shuffler;

void pause_as(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  swapcontext(&fiber.context, &scheduler);
}

// A fiber outlives its block, since making a context costs more than most threads' work.
void run_threads_forever() {
  for (;;) {
    (*running_kernel)();
    pause_as(State::kFinished);
  }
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
      swapcontext(&scheduler, &fibers[thread].context);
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
    Fiber& fiber = fibers[thread];
    if (fiber.state == State::kFinished) continue;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = fiber.stack, .ss_flags = 0, .ss_size = sizeof fiber.stack};
    makecontext(&fiber.context, run_threads_forever, 0);
    // ASan wipes what it knows of this stack at every switch, unless it cannot tell where it is.
    fiber.context.uc_stack = {};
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
