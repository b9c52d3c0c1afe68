// A simulated H100, on which torch's real CUDA build runs. Kernels take time and compute nothing.
// This header holds what the stand-ins for the driver, the runtime, cuBLAS and NCCL share.
#pragma once

// The headers of cuBLAS and NCCL include those of the small floats, which need a part of CUDA that torch lacks.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
struct __half;
struct __nv_bfloat16;

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <mutex>
#include <string>

// What tests read and set. `State` in state.py has the same fields, in the same order.
struct State {
  // Settings.
  bool is_driven = false;        // time passes only when the host waits, or when a test moves `now`
  double now = 0;                // the host's time, while it is driven
  double clock_rate = 1;         // of the events' clock against the host's
  double kernel_seconds = 2e-6;  // what every kernel takes, besides a matmul's arithmetic
  long queue_depth = 1024;       // launches by which the host can be ahead before it has to wait
  int error = 0;                 // what every use of an event returns, as after a kernel has crashed
  // Tallies.
  double cublas_flops = 0;  // those of a graph are added at each replay, and not at its capture
  long synchronisations = 0;
  long graphs_captured = 0;
  long events_made = 0;
  long events_alive = 0;
  long event_calls = 0;
};

extern "C" State card_state;

// Guards all state. No thread holds it while it waits.
extern std::recursive_mutex card_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

constexpr double SM_HERTZ = 1.98e9;
constexpr size_t MEMORY_BYTES = 80ul << 30;

// Queues a kernel on a stream, or adds it to the graph that the stream is capturing.
cudaError_t launch(cudaStream_t stream, const std::string& name, double seconds = 0, double flops = 0);

// Notes a call that CUDA forbids or that the card lacks. The test that is running then fails.
void complain(const std::string& what);

// For outputs of which the caller may want only some.
template <class Target, class Value>
void give(Target* target, Value value) {
  if (target) *target = value;
}
