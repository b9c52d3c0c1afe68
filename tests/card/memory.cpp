// The card's memory is the host's, and pages that nothing touches cost nothing. So a large model fits.
#include <sys/mman.h>

#include <map>

#include "card.h"

// Only copies and fills this small really happen. That is enough for lengths, offsets and flags.
constexpr size_t LARGEST_REAL_COPY = 1 << 20;
constexpr double HOST_BYTES_PER_SECOND = 50e9, DEVICE_BYTES_PER_SECOND = 1.5e12;

struct Block {
  size_t bytes;
  cudaMemoryType type;
};

static std::map<const char*, Block>& blocks() {
  static auto* by_address = new std::map<const char*, Block>;
  return *by_address;
}
static size_t device_bytes;

static cudaError_t allocate(void** address, size_t bytes, cudaMemoryType type) {
  Lock lock(card_mutex);
  if (type == cudaMemoryTypeDevice) {
    if (device_bytes + bytes > MEMORY_BYTES) return cudaErrorMemoryAllocation;
    device_bytes += bytes;
  }
  *address = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  blocks()[static_cast<char*>(*address)] = {bytes, type};
  return cudaSuccess;
}

static cudaError_t release(void* address) {
  Lock lock(card_mutex);
  if (auto block = blocks().extract(static_cast<char*>(address))) {
    if (block.mapped().type == cudaMemoryTypeDevice) device_bytes -= block.mapped().bytes;
    munmap(address, block.mapped().bytes + 1);
  }
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) { return cudaSetDevice(0), allocate(address, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) { return allocate(address, bytes, cudaMemoryTypeHost); }
cudaError_t cudaFree(void* address) { return release(address); }
cudaError_t cudaFreeHost(void* address) { return release(address); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = MEMORY_BYTES - device_bytes, *total = MEMORY_BYTES, cudaSuccess; }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  Lock lock(card_mutex);
  *found = {};
  auto address = static_cast<const char*>(pointer);
  auto block = blocks().upper_bound(address);
  if (block != blocks().begin() && (--block, address < block->first + block->second.bytes)) found->type = block->second.type;
  return cudaSuccess;
}

// Triton asks for the device's own address of each argument.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  return *static_cast<CUdeviceptr*>(value) = address, CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (bytes <= LARGEST_REAL_COPY) memmove(to, from, bytes);
  bool stays_on_device = kind == cudaMemcpyDeviceToDevice;
  return launch(stream, "copy", bytes / (stays_on_device ? DEVICE_BYTES_PER_SECOND : HOST_BYTES_PER_SECOND));
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (bytes <= LARGEST_REAL_COPY) memset(to, value, bytes);
  return launch(stream, "fill");
}
}
