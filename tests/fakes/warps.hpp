// A stand-in GPU for kernels that use gpuio/device.cuh. That header is compiled unchanged, except
// that this file takes the place of detail/intrinsics.cuh.
//
// Each multiprocessor is a thread that runs one block at a time, so most of a grid has not started
// while the first blocks wait. A block's threads are fibers. They switch at random at each atomic
// access, and __activemask() splits warps at random, as a GPU is allowed to.
//
// Sanitizers cannot follow fibers. Under them a block's threads run one after the other, each as if
// it were alone in its warp. What they then check is the ordering of memory between
// multiprocessors.
#pragma once
#define GPUIO_DETAIL_INTRINSICS_CUH

#include <gpuio/detail/view.h>
#include <sched.h>
#include <ucontext.h>

#include <atomic>
#include <cassert>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#define __device__
#define __global__

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Dimension { unsigned x; };
static thread_local Dimension threadIdx, blockIdx, blockDim, gridDim;

namespace standin {

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr bool HAS_WARPS = false;
#else
constexpr bool HAS_WARPS = true;
#endif
constexpr unsigned MULTIPROCESSORS = 3, STACK_BYTES = 64 << 10;
using Clock = std::chrono::steady_clock;

struct Fiber {
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    bool has_ended;
    void *converging_at; // The fiber is waiting in the __activemask() that was called here.
    unsigned waiting_mask;   // It is waiting in a warp function with this mask, unless this is 0.
    unsigned arrived;       // These lanes took part in its last warp function.
    // These are the value that it passed to that function, and the values of all the lanes.
    gpuio_word value, values[32];
};

struct Multiprocessor {
    std::vector<Fiber> fibers;
    ucontext_t scheduler;
    std::minstd_rand random;
    const std::function<void()> *kernel;
    bool is_busy; // No fiber has slept in this round of the scheduler.
};
static thread_local Multiprocessor *current;

inline Fiber &self() { return current->fibers[threadIdx.x]; }
inline unsigned own_bit() { return 1u << threadIdx.x % 32; }

inline void yield() {
    if (HAS_WARPS) swapcontext(&self().context, &current->scheduler);
    else sched_yield();
}

inline void yield_idle() { current->is_busy = false, yield(); }

inline void maybe_yield() {
    if (current->random() % (HAS_WARPS ? 4 : 64) == 0) yield();
}

// Only a warp function keeps lanes together. So now and then, one lane falls behind for as long as
// a fault takes.
inline void maybe_delay() {
    if (current->random() % 3000) return;
    for (auto until = Clock::now() + std::chrono::milliseconds(20); Clock::now() < until;) yield_idle();
}

// Visit the lanes of this warp that are in the mask and have not ended.
template <class Visit> void for_each_lane(unsigned mask, Visit visit) {
    for (unsigned lane = 0, first = threadIdx.x / 32 * 32; lane < 32 && first + lane < blockDim.x; lane++)
        if (mask >> lane & 1 && !current->fibers[first + lane].has_ended) visit(current->fibers[first + lane], lane);
}

// If every lane of the mask is waiting, give each the values of all, and let them go on.
inline void release_if_all_arrived(unsigned mask) {
    unsigned present = 0, expected = 0;
    for_each_lane(mask, [&](Fiber &fiber, unsigned lane) {
        expected |= 1u << lane, present |= unsigned(fiber.waiting_mask == mask) << lane;
    });
    if (present != expected) return;
    for_each_lane(present, [&](Fiber &fiber, unsigned) {
        for_each_lane(present, [&](Fiber &other, unsigned lane) { fiber.values[lane] = other.value; });
        fiber.waiting_mask = 0, fiber.arrived = present;
    });
}

// Wait for the lanes of the mask that have not ended. Return this fiber, with their `values`.
inline Fiber &exchange(unsigned mask, gpuio_word value) {
    assert(mask & own_bit());
    Fiber &fiber = self();
    if (!HAS_WARPS) return fiber.arrived = own_bit(), fiber.values[threadIdx.x % 32] = value, fiber;
    fiber.waiting_mask = mask, fiber.value = value;
    release_if_all_arrived(mask);
    while (fiber.waiting_mask) yield();
    maybe_delay();
    return fiber;
}

inline void run_thread() {
    (*current->kernel)();
    self().has_ended = true;
    for_each_lane(~0u, [](Fiber &fiber, unsigned) {
        if (fiber.waiting_mask) release_if_all_arrived(fiber.waiting_mask);
    });
}

inline void run_block() {
    for (Fiber &fiber : current->fibers) {
        fiber.has_ended = false, fiber.converging_at = nullptr, fiber.waiting_mask = 0;
        if (!HAS_WARPS) continue;
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack.get(), 0, STACK_BYTES};
        fiber.context.uc_link = &current->scheduler;
        makecontext(&fiber.context, run_thread, 0);
    }
    for (bool is_running = true; std::exchange(is_running, false);) {
        current->is_busy = true;
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
            if (self().has_ended || self().waiting_mask) continue;
            if (HAS_WARPS) swapcontext(&current->scheduler, &self().context);
            else run_thread();
            is_running = true;
        }
        if (!current->is_busy) sched_yield();
    }
    for (Fiber &fiber : current->fibers) assert(fiber.has_ended && "lanes wait for each other for ever");
}

struct Launch {
    unsigned blocks, threads, seed;
    std::function<void()> kernel;
};

inline void run(const Launch &launch) {
    std::atomic<unsigned> next{0};
    std::vector<std::thread> threads;
    for (unsigned number = 0; number < MULTIPROCESSORS; number++)
        threads.emplace_back([&, number] {
            Multiprocessor multiprocessor{std::vector<Fiber>(launch.threads), {}, std::minstd_rand(launch.seed * 7 + number + 1), &launch.kernel, true};
            current = &multiprocessor, gridDim.x = launch.blocks, blockDim.x = launch.threads;
            while ((blockIdx.x = next.fetch_add(1, std::memory_order_relaxed)) < launch.blocks) run_block();
        });
    for (std::thread &thread : threads) thread.join();
}

template <class... Types, size_t... indices>
std::function<void()> with_arguments(void (*kernel)(Types...), void **arguments, std::index_sequence<indices...>) {
    std::tuple<Types...> copies(*(Types *)arguments[indices]...);
    return [=] { kernel(std::get<indices>(copies)...); };
}

template <class... Types> std::function<void()> with_arguments(void (*kernel)(Types...), void **arguments) {
    return with_arguments(kernel, arguments, std::index_sequence_for<Types...>());
}

} // namespace standin

// tests/kernels.py makes a launch with standin_prepare_NAME, and has a stream call standin_run on
// it.
extern "C" void standin_run(standin::Launch *launch) { standin::run(*launch), delete launch; }
#define STANDIN_KERNEL(name)                                                                      \
    extern "C" void *standin_prepare_##name(unsigned blocks, unsigned threads, unsigned seed, void **arguments) { \
        return new standin::Launch{blocks, threads, seed, standin::with_arguments(name, arguments)};        \
    }

// CUDA's functions

__attribute__((noinline)) static unsigned __activemask() {
    using namespace standin;
    if (!HAS_WARPS) return own_bit();
    Fiber &fiber = self();
    void *call_site = fiber.converging_at = __builtin_return_address(0);
    yield();
    if (fiber.converging_at) {
        unsigned mask = 0, chosen = current->random() % 8 ? ~0u : unsigned(current->random()) | own_bit();
        for_each_lane(chosen, [&](Fiber &other, unsigned lane) { mask |= unsigned(other.converging_at == call_site) << lane; });
        for_each_lane(mask, [&](Fiber &other, unsigned) { other.converging_at = nullptr, other.arrived = mask; });
    }
    return fiber.arrived;
}

inline void __syncwarp(unsigned mask = ~0u) { standin::exchange(mask, 0); }

inline unsigned __ballot_sync(unsigned mask, bool predicate) {
    standin::Fiber &fiber = standin::exchange(mask, predicate);
    unsigned votes = 0;
    for (unsigned lane = 0; lane < 32; lane++) votes |= unsigned(fiber.arrived >> lane & 1 && fiber.values[lane]) << lane;
    return votes;
}

inline unsigned __match_any_sync(unsigned mask, gpuio_word value) {
    standin::Fiber &fiber = standin::exchange(mask, value);
    unsigned peers = 0;
    for (unsigned lane = 0; lane < 32; lane++) peers |= unsigned(fiber.arrived >> lane & 1 && fiber.values[lane] == value) << lane;
    return peers;
}

template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
    standin::Fiber &fiber = standin::exchange(mask, value);
    assert(fiber.arrived >> lane & 1);
    return fiber.values[lane];
}

inline void __nanosleep(unsigned) { standin::yield_idle(); }
inline void __threadfence_system() {}
inline void __trap() { abort(); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline gpuio_word __umul64hi(gpuio_word a, gpuio_word b) { return (unsigned __int128)a * b >> 64; }
template <class T> T atomicAdd(T *at, T value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
template <class T> T atomicCAS(T *at, T expected, T value) {
    return __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED), expected;
}

// The functions of intrinsics.cuh

namespace gpuio::detail {

template <class T> T *after_yield(T *at) { return standin::maybe_yield(), at; }

inline gpuio_word load_relaxed(const gpuio_word *at) { return __atomic_load_n(after_yield(at), __ATOMIC_RELAXED); }
inline gpuio_word load_acquire(const gpuio_word *at) { return __atomic_load_n(after_yield(at), __ATOMIC_ACQUIRE); }
inline gpuio_word load_from_host(const gpuio_word *at) { return load_acquire(at); }
inline void store_to_host(gpuio_word *at, gpuio_word value) { __atomic_store_n(after_yield(at), value, __ATOMIC_RELEASE); }
inline void add_relaxed(gpuio_word *at, gpuio_word value) { __atomic_fetch_add(after_yield(at), value, __ATOMIC_RELAXED); }
inline void add_release(gpuio_word *at, gpuio_word value) { __atomic_fetch_add(after_yield(at), value, __ATOMIC_RELEASE); }
inline void or_relaxed(gpuio_word *at, gpuio_word value) { __atomic_fetch_or(after_yield(at), value, __ATOMIC_RELAXED); }
inline void and_relaxed(gpuio_word *at, gpuio_word value) { __atomic_fetch_and(after_yield(at), value, __ATOMIC_RELAXED); }
inline gpuio_word increment_acquire(gpuio_word *at) { return __atomic_fetch_add(after_yield(at), 1, __ATOMIC_ACQUIRE); }
inline bool compare_exchange_acquire(gpuio_word *at, gpuio_word expected, gpuio_word value) {
    return __atomic_compare_exchange_n(after_yield(at), &expected, value, false, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE);
}
inline uint4 load_uncached(const uint4 *at) { return *at; }
inline void add_after_loads(gpuio_word *at, gpuio_word value, bool) { add_release(at, value); }
inline void prefetch(const void *) {}
inline long long now_ns() { return standin::Clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }
inline unsigned lane() { return threadIdx.x % 32; }

} // namespace gpuio::detail
