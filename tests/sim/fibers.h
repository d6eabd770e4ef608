// For kernels whose threads wait for each other or for other GPUs: each thread is a fiber.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <chrono>
#include <memory>

#include "checked.h"

namespace sim {

// Blocks run in turn, and backwards.
class Fibers {
  public:
    enum class State { Running, AtBarrier, Done };

    Fibers(const Launch &launch, std::function<void()> thread)
        : launch(launch), thread(std::move(thread)), blocks_left(launch.blocks) {}

    // True once the kernel has ended.
    bool operator()() {
        current = this;
        const bool has_ended = advance();
        current = nullptr;
        return has_ended;
    }

    static void pause(State state) {
        Fiber &fiber = current->fibers[threadIdx.x];
        fiber.state = state;
        swapcontext(&fiber.context, &current->scheduler);
    }

  private:
    static constexpr size_t STACK = 32 << 10;
    struct Fiber {
        ucontext_t context;
        State state;
    };

    bool advance() {
        while (has(State::Running) || release() || next_block()) {
            gridDim.x = launch.blocks;
            blockDim.x = launch.threads;
            blockIdx.x = blocks_left;
            for (threadIdx.x = launch.threads; threadIdx.x-- > 0;) {
                if (fibers[threadIdx.x].state == State::Running) {
                    swapcontext(&scheduler, &fibers[threadIdx.x].context);
                }
            }
            if (has(State::Running)) {
                return false;
            }
        }
        return true;
    }

    [[nodiscard]] bool has(State state) const {
        return std::ranges::any_of(fibers,
                                   [=](const Fiber &fiber) { return fiber.state == state; });
    }

    bool release() {
        if (!has(State::AtBarrier)) {
            return false;
        }
        require(!has(State::Done), "all threads of a block reach its barrier");
        for (Fiber &fiber : fibers) {
            fiber.state = State::Running;
        }
        return true;
    }

    bool next_block() {
        if (blocks_left == 0) {
            return false;
        }
        blocks_left--;
        if (fibers.empty()) {
            fibers.resize(launch.threads);
            stacks.reset(new char[launch.threads * STACK]);
        }
        for (size_t index = 0; index < fibers.size(); index++) {
            start(fibers[index], stacks.get() + index * STACK);
        }
        return true;
    }

    static void start(Fiber &fiber, char *stack) {
        getcontext(&fiber.context);
        fiber.context.uc_stack = {stack, 0, STACK};
        fiber.state = State::Running;
        void (*body)() = [] {
            current->thread();
            pause(State::Done);
        };
        makecontext(&fiber.context, body, 0);
    }

    static inline Fibers *current = nullptr;
    Launch launch;
    std::function<void()> thread;
    unsigned blocks_left;
    std::vector<Fiber> fibers{};
    std::shared_ptr<char[]> stacks{};
    ucontext_t scheduler{};
};

inline Work as_fibers(const Launch &launch, const std::function<void()> &thread) {
    return on(launch.device, Fibers(launch, thread));
}

} // namespace sim

// NOLINTNEXTLINE(bugprone-reserved-identifier): CUDA's own name.
inline void __syncthreads() { sim::Fibers::pause(sim::Fibers::State::AtBarrier); }

inline void relax() { sim::Fibers::pause(sim::Fibers::State::Running); }

inline unsigned long long nanoseconds() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}
