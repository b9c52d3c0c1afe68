// Streams, events and graphs, which are all that gives the card's work a time.
// A stream is the time until which it is busy. An event is that time, as it stood when the event was recorded.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "card.h"

constexpr double LATENCY_SECONDS = 4e-6;  // from a call on the host to its effect on an idle stream

struct CUgraph_st {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  double seconds = 0, flops = 0;
  std::string kernels;
};
struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  double busy_until = 0;
  cudaGraph_t capture = nullptr;
};

struct CUevent_st {
  double at = 0;
  cudaGraph_t capture = nullptr;  // in which it was last recorded
  pid_t process = getpid();
};

static CUstream_st default_stream;
static auto& streams = *new std::vector<cudaStream_t>{&default_stream};
static auto& queued = *new std::deque<double>;  // when each of the latest launches ends
static std::string* kernel_log;                 // once a test has asked for it
static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static cudaStream_t resolved(cudaStream_t stream) { return stream <= cudaStreamPerThread ? &default_stream : stream; }

static double now() {
  using namespace std::chrono;
  return card_state.is_driven ? card_state.now : duration<double>(steady_clock::now().time_since_epoch()).count();
}

static void wait_until(double moment) {
  if (card_state.is_driven) card_state.now = std::max(card_state.now, moment);
  while (now() < moment) {
    if (moment - now() > 300e-6) usleep(100);  // the rest is spun away, as CUDA does
  }
}

// During a capture CUDA forbids these calls: to the capturing thread, and in the global mode to every other.
static bool breaks_a_capture(const char* call) {
  Lock lock(card_mutex);
  for (cudaStream_t stream : streams) {
    cudaGraph_t graph = stream->capture;
    if (!graph || graph->mode == cudaStreamCaptureModeRelaxed || thread_mode == cudaStreamCaptureModeRelaxed) continue;
    bool is_global = graph->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (is_global || graph->thread == std::this_thread::get_id()) {
      complain(std::string(call) + " was called during a graph's capture");
      return true;
    }
  }
  return false;
}

static cudaError_t synchronise(const char* call, double until) {
  if (breaks_a_capture(call)) return cudaErrorStreamCaptureUnsupported;
  card_state.synchronisations++;
  wait_until(until);
  return cudaSuccess;
}

static cudaError_t query(const char* call, double until) {
  if (breaks_a_capture(call)) return cudaErrorStreamCaptureUnsupported;
  card_state.event_calls++;
  if (card_state.error) return cudaError_t(card_state.error);
  return until <= now() ? cudaSuccess : cudaErrorNotReady;
}

// `kernels` has a line for each.
static cudaError_t enqueue(cudaStream_t stream, const std::string& kernels, double seconds, double flops) {
  double has_room_at = 0;
  {
    Lock lock(card_mutex);
    if (cudaGraph_t graph = stream->capture) {
      graph->seconds += seconds, graph->flops += flops, graph->kernels += kernels;
      return cudaSuccess;
    }
    if (kernel_log) *kernel_log += kernels;
    card_state.cublas_flops += flops;
    stream->busy_until = std::max(stream->busy_until, now() + LATENCY_SECONDS) + seconds;
    queued.push_back(stream->busy_until);
    for (; long(queued.size()) > card_state.queue_depth; queued.pop_front()) has_room_at = queued.front();
  }
  wait_until(has_room_at);
  return cudaSuccess;
}

cudaError_t launch(cudaStream_t stream, const std::string& name, double seconds, double flops) {
  return enqueue(resolved(stream), name + "\n", card_state.kernel_seconds + seconds, flops);
}

extern "C" {

// The names of the kernels that were launched since the last call.
const char* card_take_kernels() {
  Lock lock(card_mutex);
  static std::string taken;
  if (!kernel_log) kernel_log = new std::string;
  taken = std::exchange(*kernel_log, "");
  return taken.c_str();
}

// Between tests: all that was queued is done, and the settings are as they began.
void card_reset() {
  Lock lock(card_mutex);
  for (cudaStream_t stream : streams) stream->busy_until = 0;
  queued.clear();
  delete std::exchange(kernel_log, nullptr);
  card_state = State{.now = card_state.now, .events_alive = card_state.events_alive};
}

cudaError_t cudaDeviceSynchronize() {
  double until = 0;
  {
    Lock lock(card_mutex);
    for (cudaStream_t stream : streams) until = std::max(until, stream->busy_until);
  }
  return synchronise(__func__, until);
}

// Streams.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  Lock lock(card_mutex);
  streams.push_back(*stream = new CUstream_st);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -3, cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return *priority = 0, cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(__func__, resolved(stream)->busy_until); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronise(__func__, resolved(stream)->busy_until); }

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Lock lock(card_mutex);
  cudaStream_t stream = resolved(handle);
  auto is_capturing_it = [&](cudaStream_t other) { return other->capture == event->capture; };
  if (!event->capture) {
    stream->busy_until = std::max(stream->busy_until, event->at);
  } else if (std::any_of(streams.begin(), streams.end(), is_capturing_it)) {
    if (stream == &default_stream) return complain("the default stream joined a capture"), cudaErrorStreamCaptureImplicit;
    stream->capture = event->capture;
  }
  return cudaSuccess;
}

// Events.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  Lock lock(card_mutex);
  card_state.events_made++, card_state.events_alive++;
  return *event = new CUevent_st, cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  if (event->process != getpid()) {  // torch's destructor would get an error from CUDA, and abort
    complain("a forked child freed its parent's event");
    abort();
  }
  Lock lock(card_mutex);
  card_state.events_alive--;
  return delete event, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Lock lock(card_mutex);
  card_state.event_calls++;
  cudaStream_t stream = resolved(handle);
  event->capture = stream->capture;
  if (!stream->capture) event->at = stream->busy_until = std::max(stream->busy_until, now() + LATENCY_SECONDS);
  return cudaError_t(card_state.error);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronise(__func__, event->at); }

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event->capture) return complain("an event that was recorded in a capture was queried"), cudaErrorCapturedEvent;
  return query(__func__, event->at);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = (end->at - start->at) * 1000 * card_state.clock_rate;
  return query(__func__, std::max(start->at, end->at));
}

// Graphs. A replay takes the sum of its kernels' times, even of those that were captured on several streams.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Lock lock(card_mutex);
  static unsigned long long last_id;
  card_state.graphs_captured++;
  return resolved(stream)->capture = new CUgraph_st{++last_id, mode}, cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Lock lock(card_mutex);
  *graph = resolved(stream)->capture;
  for (cudaStream_t joined : streams) {
    if (joined->capture == *graph) joined->capture = nullptr;
  }
  return *graph ? cudaSuccess : cudaErrorIllegalState;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies, const cudaGraphEdgeData** edges, size_t* count) {
  cudaGraph_t capture = resolved(stream)->capture;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  give(id, capture ? capture->id : 0), give(graph, capture), give(dependencies, nullptr), give(edges, nullptr), give(count, 0);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) { return cudaStreamGetCaptureInfo(stream, status); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { return std::swap(*mode, thread_mode), cudaSuccess; }
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) { return *count = !graph->kernels.empty(), cudaSuccess; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) { return *ready = new CUgraphExec_st{*graph}, cudaSuccess; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return enqueue(resolved(stream), graph->kernels, graph->seconds, graph->flops); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }  // kept, since events may still point to it
}
