// A stand-in GPU for kernels that use gpuio/device.cuh, which is compiled as it is but for hardware.cuh.
//
// Each multiprocessor is a thread that runs one block at a time, so most of a grid has not started
// while the first blocks wait. A block's threads are fibers. They switch at random at each atomic
// access, and __activemask() splits warps at random, as a GPU is allowed to.
//
// Sanitizers cannot follow fibers. Under them a block's threads run one after the other, each as if
// it were alone in its warp, and what is checked is the order of memory between multiprocessors.
#pragma once
#define GPUIO_DETAIL_HARDWARE_CUH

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
    void *gathering_at; // in __activemask()
    unsigned meeting;   // the mask of the warp function that it waits in
    unsigned met;       // those who came
    gpuio_word brought, got[32];
};

struct Multiprocessor {
    std::vector<Fiber> fibers;
    ucontext_t scheduler;
    std::minstd_rand random;
    const std::function<void()> *kernel;
    bool is_busy; // in this round, no thread has waited
};
static thread_local Multiprocessor *here;

inline Fiber &self() { return here->fibers[threadIdx.x]; }
inline unsigned own_bit() { return 1u << threadIdx.x % 32; }

inline void yield() {
    if (HAS_WARPS) swapcontext(&self().context, &here->scheduler);
    else sched_yield();
}

inline void doze() { here->is_busy = false, yield(); }

inline void perhaps_yield() {
    if (here->random() % (HAS_WARPS ? 4 : 64) == 0) yield();
}

// Nothing but a warp function holds the other lanes back, even for as long as a fault takes.
inline void perhaps_lag() {
    if (here->random() % 3000) return;
    for (auto until = Clock::now() + std::chrono::milliseconds(20); Clock::now() < until;) doze();
}

template <class Visit> void each_lane(unsigned mask, Visit visit) {
    for (unsigned lane = 0, first = threadIdx.x / 32 * 32; lane < 32 && first + lane < blockDim.x; lane++)
        if (mask >> lane & 1 && !here->fibers[first + lane].has_ended) visit(here->fibers[first + lane], lane);
}

inline void adjourn_if_complete(unsigned mask) {
    unsigned came = 0, expected = 0;
    each_lane(mask, [&](Fiber &fiber, unsigned lane) {
        expected |= 1u << lane, came |= unsigned(fiber.meeting == mask) << lane;
    });
    if (came != expected) return;
    each_lane(came, [&](Fiber &fiber, unsigned) {
        each_lane(came, [&](Fiber &other, unsigned lane) { fiber.got[lane] = other.brought; });
        fiber.meeting = 0, fiber.met = came;
    });
}

// Waits for the lanes of the mask that have not ended, and has each one's value in `got`.
inline Fiber &meet(unsigned mask, gpuio_word value) {
    assert(mask & own_bit());
    Fiber &fiber = self();
    if (!HAS_WARPS) return fiber.met = own_bit(), fiber.got[threadIdx.x % 32] = value, fiber;
    fiber.meeting = mask, fiber.brought = value;
    adjourn_if_complete(mask);
    while (fiber.meeting) yield();
    perhaps_lag();
    return fiber;
}

inline void run_thread() {
    (*here->kernel)();
    self().has_ended = true;
    each_lane(~0u, [](Fiber &fiber, unsigned) {
        if (fiber.meeting) adjourn_if_complete(fiber.meeting);
    });
}

inline void run_block() {
    for (Fiber &fiber : here->fibers) {
        fiber.has_ended = false, fiber.gathering_at = nullptr, fiber.meeting = 0;
        if (!HAS_WARPS) continue;
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack.get(), 0, STACK_BYTES};
        fiber.context.uc_link = &here->scheduler;
        makecontext(&fiber.context, run_thread, 0);
    }
    for (bool is_running = true; std::exchange(is_running, false);) {
        here->is_busy = true;
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
            if (self().has_ended || self().meeting) continue;
            if (HAS_WARPS) swapcontext(&here->scheduler, &self().context);
            else run_thread();
            is_running = true;
        }
        if (!here->is_busy) sched_yield();
    }
    for (Fiber &fiber : here->fibers) assert(fiber.has_ended && "lanes wait for each other for ever");
}

struct Launch {
    unsigned blocks, threads, seed;
    std::function<void()> kernel;
};

inline void run(const Launch &launch) {
    std::atomic<unsigned> next{0};
    std::vector<std::thread> all;
    for (unsigned number = 0; number < MULTIPROCESSORS; number++)
        all.emplace_back([&, number] {
            Multiprocessor own{std::vector<Fiber>(launch.threads), {}, std::minstd_rand(launch.seed * 7 + number + 1), &launch.kernel, true};
            here = &own, gridDim.x = launch.blocks, blockDim.x = launch.threads;
            while ((blockIdx.x = next.fetch_add(1, std::memory_order_relaxed)) < launch.blocks) run_block();
        });
    for (std::thread &thread : all) thread.join();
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

// A function for a stream to call, and what makes its argument.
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
    void *place = fiber.gathering_at = __builtin_return_address(0);
    yield();
    if (fiber.gathering_at) {
        unsigned mask = 0, chosen = here->random() % 8 ? ~0u : unsigned(here->random()) | own_bit();
        each_lane(chosen, [&](Fiber &other, unsigned lane) { mask |= unsigned(other.gathering_at == place) << lane; });
        each_lane(mask, [&](Fiber &other, unsigned) { other.gathering_at = nullptr, other.met = mask; });
    }
    return fiber.met;
}

inline void __syncwarp(unsigned mask = ~0u) { standin::meet(mask, 0); }

inline unsigned __ballot_sync(unsigned mask, bool holds) {
    standin::Fiber &fiber = standin::meet(mask, holds);
    unsigned votes = 0;
    for (unsigned lane = 0; lane < 32; lane++) votes |= unsigned(fiber.met >> lane & 1 && fiber.got[lane]) << lane;
    return votes;
}

inline unsigned __match_any_sync(unsigned mask, gpuio_word value) {
    standin::Fiber &fiber = standin::meet(mask, value);
    unsigned peers = 0;
    for (unsigned lane = 0; lane < 32; lane++) peers |= unsigned(fiber.met >> lane & 1 && fiber.got[lane] == value) << lane;
    return peers;
}

template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
    standin::Fiber &fiber = standin::meet(mask, value);
    assert(fiber.met >> lane & 1);
    return fiber.got[lane];
}

inline void __nanosleep(unsigned) { standin::doze(); }
inline void __threadfence_system() {}
inline void __trap() { abort(); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline gpuio_word __umul64hi(gpuio_word a, gpuio_word b) { return (unsigned __int128)a * b >> 64; }
template <class T> T atomicAdd(T *at, T value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
template <class T> T atomicCAS(T *at, T expected, T value) {
    return __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED), expected;
}

// hardware.cuh's

namespace gpuio::detail {

template <class T> T *racing(T *at) { return standin::perhaps_yield(), at; }

inline gpuio_word load_relaxed(const gpuio_word *at) { return __atomic_load_n(racing(at), __ATOMIC_RELAXED); }
inline gpuio_word load_acquire(const gpuio_word *at) { return __atomic_load_n(racing(at), __ATOMIC_ACQUIRE); }
inline gpuio_word load_from_host(const gpuio_word *at) { return load_acquire(at); }
inline void store_for_host(gpuio_word *at, gpuio_word value) { __atomic_store_n(racing(at), value, __ATOMIC_RELEASE); }
inline void add_relaxed(gpuio_word *at, gpuio_word value) { __atomic_fetch_add(racing(at), value, __ATOMIC_RELAXED); }
inline void add_release(gpuio_word *at, gpuio_word value) { __atomic_fetch_add(racing(at), value, __ATOMIC_RELEASE); }
inline void or_relaxed(gpuio_word *at, gpuio_word value) { __atomic_fetch_or(racing(at), value, __ATOMIC_RELAXED); }
inline void and_relaxed(gpuio_word *at, gpuio_word value) { __atomic_fetch_and(racing(at), value, __ATOMIC_RELAXED); }
inline gpuio_word increment_acquire(gpuio_word *at) { return __atomic_fetch_add(racing(at), 1, __ATOMIC_ACQUIRE); }
inline bool replace_acquire(gpuio_word *at, gpuio_word expected, gpuio_word value) {
    return __atomic_compare_exchange_n(racing(at), &expected, value, false, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE);
}
inline uint4 copy_from_host(const uint4 *at) { return *at; }
inline void add_after_loads(gpuio_word *at, gpuio_word value, bool) { add_release(at, value); }
inline void prefetch(const void *) {}
inline long long now_ns() { return standin::Clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }
inline unsigned lane() { return threadIdx.x % 32; }

} // namespace gpuio::detail
