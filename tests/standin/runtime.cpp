// A stand-in for the CUDA runtime, on which the real PyTorch runs where there is no GPU.
//
// It has two devices of 8 GiB. A stream is a moment on the wall clock: when its queued work will be
// done. Kernels take time and compute nothing, except that a small float tensor can be filled.
// This is our model of the driver, and says nothing about the speed of a GPU.
//
//   torch.cuda._sleep(n)        a kernel of n / 2 ns
//   standin_set_kernel_ns(ns)   how long each other kernel takes
//   standin_finish_all()        ends all queued work now, such as a kernel that hangs
#include <driver_types.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string_view>
#include <vector>

namespace {

using Nanoseconds = long long;

constexpr int kDevices = 2;
constexpr size_t kMemoryBytes = 8ULL << 30;
constexpr size_t kLaunchQueueDepth = 1024;  // the host waits once this many launches are queued
constexpr Nanoseconds kLaunchLatency = 3000;
constexpr Nanoseconds kCopyTime = 1000;
constexpr int kVersion = 13020;

struct Graph {
  Nanoseconds length = 0;
};

struct Stream {
  int device;
  Nanoseconds done_at = 0;
  std::deque<Nanoseconds> queued;  // when each launch will be done
  Graph* capture = nullptr;
};

struct Event {
  Nanoseconds reached_at = 0;
};

struct Device {
  bool has_context = false;
  Stream* default_stream = nullptr;
  size_t used_bytes = 0;
};

struct State {
  std::recursive_mutex mutex;
  Device devices[kDevices];
  std::vector<Stream*> streams;
  std::set<Event*> events;
  std::map<const void*, std::string_view> kernel_names;
  std::map<void*, std::pair<int, size_t>> allocations;  // the device and the size
  std::map<char*, size_t> pinned;
  Nanoseconds kernel_time = 0;
  bool capturing_globally = false;  // then no thread may ask about an event
};

// Never destroyed: PyTorch's libraries call us before and after our own static objects exist.
State& state() {
  static State* instance = new State;
  return *instance;
}

using Lock = std::lock_guard<std::recursive_mutex>;

std::atomic<bool> used{false};
bool forked_after_use = false;
thread_local int current_device = 0;
thread_local void* configured_stream = nullptr;  // of the <<<...>>> launch that is under way
thread_local cudaError_t last_error = cudaSuccess;
char placeholder;  // for handles that need only differ from null

__attribute__((constructor)) void watch_forks() {
  pthread_atfork(nullptr, nullptr, [] { forked_after_use = used; });
}

// As with CUDA, a child that was forked after its parent's first call can make none.
#define REFUSE_IF_FORKED()                                   \
  if (forked_after_use) return cudaErrorInitializationError; \
  used = true

Nanoseconds now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

// Spins, as the driver does. It looks again each time, since the work may be cut short.
void wait_for(const volatile Nanoseconds& moment) {
  while (now() < moment) {
  }
}

Device& touch_device() {
  state().devices[current_device].has_context = true;
  return state().devices[current_device];
}

Stream* new_stream() {
  Lock lock(state().mutex);
  touch_device();
  return state().streams.emplace_back(new Stream{current_device});
}

// The handles 0, 1 and 2 stand for the current device's default stream.
Stream* stream_of(void* handle) {
  Lock lock(state().mutex);
  Device& device = touch_device();
  if (reinterpret_cast<size_t>(handle) > 2) return static_cast<Stream*>(handle);
  if (!device.default_stream) device.default_stream = new_stream();
  return device.default_stream;
}

// Returns when the work will be done.
Nanoseconds enqueue(void* handle, Nanoseconds length) {
  Stream* stream = stream_of(handle);
  if (stream->capture) {
    stream->capture->length += length;
    return 0;
  }
  for (;;) {
    Lock lock(state().mutex);
    while (!stream->queued.empty() && stream->queued.front() <= now()) stream->queued.pop_front();
    if (stream->queued.size() < kLaunchQueueDepth) {
      stream->done_at = std::max(stream->done_at, now() + kLaunchLatency) + length;
      return stream->queued.emplace_back(stream->done_at);
    }
  }
}

void wait_for_device() {
  std::vector<Stream*> streams;
  {
    Lock lock(state().mutex);
    touch_device();
    streams = state().streams;
  }
  for (Stream* stream : streams)
    if (stream->device == current_device) wait_for(stream->done_at);
}

// The pages cost nothing until they are written to.
void* reserve(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return mmap(nullptr, std::max<size_t>(bytes, 1), PROT_READ | PROT_WRITE, flags, -1, 0);
}

bool is_pinned(void* pointer) {
  Lock lock(state().mutex);
  auto after = state().pinned.upper_bound(static_cast<char*>(pointer));
  if (after == state().pinned.begin()) return false;
  auto [start, size] = *std::prev(after);
  return pointer < start + size;
}

bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

// The arguments are the number of elements, the value, and the tensor's data.
void fill_floats(void** arguments) {
  int count = std::min(*static_cast<int*>(arguments[0]), 64);
  std::fill_n(*static_cast<float**>(arguments[2]), count, *static_cast<float*>(arguments[1]));
}

}  // namespace

#define ACCEPT(function) \
  int function() { return 0; }

extern "C" {

// ---- For tests

void standin_set_kernel_ns(Nanoseconds length) { state().kernel_time = length; }

void standin_finish_all() {
  Lock lock(state().mutex);
  for (Stream* stream : state().streams) {
    stream->done_at = std::min(stream->done_at, now());
    stream->queued.clear();
  }
  for (Event* event : state().events) event->reached_at = std::min(event->reached_at, now());
}

// ---- Devices

cudaError_t cudaGetDeviceCount(int* count) {
  REFUSE_IF_FORKED();
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  REFUSE_IF_FORKED();
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  REFUSE_IF_FORKED();
  current_device = device;
  touch_device();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  REFUSE_IF_FORKED();
  if (state().capturing_globally) return cudaErrorStreamCaptureUnsupported;
  wait_for_device();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "Stand-in");
  properties->major = 9;
  properties->warpSize = 32;
  properties->multiProcessorCount = 132;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  properties->totalGlobalMem = kMemoryBytes;
  std::fill_n(properties->maxGridSize, 3, 65535);
  std::fill_n(properties->maxThreadsDim, 3, 1024);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, int, int) {
  *value = 1;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  REFUSE_IF_FORKED();
  *flags = 0;
  *active = state().devices[device].has_context;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = state().devices[current_device].has_context ? &placeholder : nullptr;
  return 0;
}

ACCEPT(cuInit)
ACCEPT(cudaDeviceCanAccessPeer)

// ---- Memory

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  REFUSE_IF_FORKED();
  Lock lock(state().mutex);
  Device& device = touch_device();
  if (device.used_bytes + bytes > kMemoryBytes) return last_error = cudaErrorMemoryAllocation;
  device.used_bytes += bytes;
  *pointer = reserve(bytes);
  state().allocations[*pointer] = {current_device, bytes};
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  REFUSE_IF_FORKED();
  wait_for_device();
  Lock lock(state().mutex);
  if (auto allocation = state().allocations.extract(pointer)) {
    auto [device, bytes] = allocation.mapped();
    state().devices[device].used_bytes -= bytes;
    munmap(pointer, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = kMemoryBytes - touch_device().used_bytes;
  *total_bytes = kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  REFUSE_IF_FORKED();
  Lock lock(state().mutex);
  touch_device();
  *pointer = reserve(bytes);
  state().pinned[static_cast<char*>(*pointer)] = bytes;
  return cudaSuccess;
}

ACCEPT(cudaFreeHost)

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* pointer) {
  *attributes = {};
  attributes->type = is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, void* from, size_t bytes, int kind, void* stream) {
  REFUSE_IF_FORKED();
  std::memcpy(to, from, bytes);
  enqueue(stream, kCopyTime);
  if (kind == cudaMemcpyDeviceToHost && !is_pinned(to)) wait_for(stream_of(stream)->done_at);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, void* stream) {
  REFUSE_IF_FORKED();
  std::memset(to, value, bytes);
  enqueue(stream, kCopyTime);
  return cudaSuccess;
}

// ---- Kernels. The names with underscores are what nvcc makes of a <<<...>>> launch.

void* __cudaRegisterFatBinary(void*) { return &placeholder; }

ACCEPT(__cudaRegisterFatBinaryEnd)
ACCEPT(__cudaUnregisterFatBinary)
ACCEPT(__cudaRegisterVar)
ACCEPT(cudaFuncSetAttribute)

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  Lock lock(state().mutex);
  state().kernel_names[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void* stream) {
  configured_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void** stream) {
  *stream = configured_stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                             void* stream) {
  REFUSE_IF_FORKED();
  std::string_view name;
  {
    Lock lock(state().mutex);
    name = state().kernel_names[kernel];
  }
  if (contains(name, "FillFunctorIf") && contains(name, "vectorized")) fill_floats(arguments);
  bool sleeps = contains(name, "spin_kernel");
  enqueue(stream, sleeps ? *static_cast<Nanoseconds*>(arguments[0]) / 2 : state().kernel_time);
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, void* stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

// ---- cuBLAS. A handle holds its stream, and each product is one kernel.

int cublasCreate_v2(void*** handle) {
  *handle = new void*(nullptr);
  return 0;
}

int cublasSetStream_v2(void** handle, void* stream) {
  *handle = stream;
  return 0;
}

#define PRODUCT(function)                  \
  int function(void** handle) {            \
    enqueue(*handle, state().kernel_time); \
    return 0;                              \
  }

PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
ACCEPT(cublasDestroy_v2)
ACCEPT(cublasGetMathMode)
ACCEPT(cublasSetMathMode)
ACCEPT(cublasSetWorkspace_v2)

// ---- Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(Stream** stream, unsigned, int) {
  REFUSE_IF_FORKED();
  *stream = new_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(void* stream) {
  REFUSE_IF_FORKED();
  wait_for(stream_of(stream)->done_at);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(void* stream) {
  REFUSE_IF_FORKED();
  return stream_of(stream)->done_at <= now() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(void* handle, Event* event, unsigned) {
  REFUSE_IF_FORKED();
  Lock lock(state().mutex);
  Stream* stream = stream_of(handle);
  stream->done_at = std::max(stream->done_at, event->reached_at);
  return cudaSuccess;
}

// ---- Events

cudaError_t cudaEventCreateWithFlags(Event** event, unsigned) {
  REFUSE_IF_FORKED();
  Lock lock(state().mutex);
  touch_device();
  state().events.insert(*event = new Event);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(Event* event) {
  REFUSE_IF_FORKED();
  Lock lock(state().mutex);
  state().events.erase(event);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(Event* event, void* stream) {
  REFUSE_IF_FORKED();
  event->reached_at = enqueue(stream, 0);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(Event* event, void* stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(Event* event) {
  REFUSE_IF_FORKED();
  if (state().capturing_globally) return cudaErrorStreamCaptureUnsupported;
  return event->reached_at <= now() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(Event* event) {
  REFUSE_IF_FORKED();
  wait_for(event->reached_at);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  REFUSE_IF_FORKED();
  if (std::max(start->reached_at, end->reached_at) > now()) return cudaErrorNotReady;
  *milliseconds = (end->reached_at - start->reached_at) / 1e6;
  return cudaSuccess;
}

// ---- Graphs. One takes as long as the kernels that were captured in it.

cudaError_t cudaStreamBeginCapture(void* stream, int mode) {
  REFUSE_IF_FORKED();
  stream_of(stream)->capture = new Graph;
  state().capturing_globally = mode == cudaStreamCaptureModeGlobal;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(void* handle, Graph** graph) {
  REFUSE_IF_FORKED();
  Stream* stream = stream_of(handle);
  *graph = stream->capture;
  stream->capture = nullptr;
  state().capturing_globally = false;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(void* stream, int* capturing) {
  REFUSE_IF_FORKED();
  *capturing = stream_of(stream)->capture != nullptr;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(void* stream, int* capturing, unsigned long long* id,
                                     Graph** graph, void** dependencies, void** edges,
                                     size_t* count) {
  Graph* capture = stream_of(stream)->capture;
  if (id) *id = reinterpret_cast<size_t>(capture);
  if (graph) *graph = capture;
  if (dependencies) *dependencies = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, capturing);
}

cudaError_t cudaGraphGetNodes(Graph*, void*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(Graph** executable, Graph* graph) {
  *executable = graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph) {
  return cudaGraphInstantiate(executable, graph);
}

cudaError_t cudaGraphLaunch(Graph* executable, void* stream) {
  REFUSE_IF_FORKED();
  enqueue(stream, executable->length);
  return cudaSuccess;
}

ACCEPT(cudaThreadExchangeStreamCaptureMode)
ACCEPT(cudaGraphDestroy)
ACCEPT(cudaGraphExecDestroy)

}  // extern "C"
