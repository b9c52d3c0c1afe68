// Launches of torch's own kernels, through the runtime, and of Triton's, through the driver.
#include <dlfcn.h>

#include <unordered_map>

#include "card.h"

struct CUfunc_st {
  std::string name;
};

// Torch's libraries register their kernels as they load, each under the address of a function on the host.
static std::unordered_map<const void*, const char*>& names() {
  static auto* by_address = new std::unordered_map<const void*, const char*>;
  return *by_address;
}

// nvcc turns `kernel<<<grid, block, bytes, stream>>>(...)` into a push, a pop and a launch.
static thread_local cudaLaunchConfig_t pushed;

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}
void __cudaRegisterFunction(void**, const char* address, char*, const char* name) { names()[address] = name; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t bytes, cudaStream_t stream) {
  return pushed = {grid, block, bytes, stream}, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* bytes, cudaStream_t* stream) {
  *grid = pushed.gridDim, *block = pushed.blockDim, *bytes = pushed.dynamicSmemBytes, *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* address) { return *kernel = address, cudaSuccess; }

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  auto found = names().find(kernel);
  const char* name = found == names().end() ? "unregistered" : found->second;
  bool is_sleep = strstr(name, "spin_kernel");  // torch.cuda._sleep, whose argument is a number of cycles
  return launch(stream, name, is_sleep ? *static_cast<int64_t*>(arguments[0]) / SM_HERTZ : 0);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return cudaLaunchKernel(kernel, {}, {}, arguments, 0, config->stream);
}

// Every kernel is taken to be small enough for any launch.

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->maxThreadsPerBlock = 1024, kernel->numRegs = 32, kernel->ptxVersion = kernel->binaryVersion = 90;
  return cudaSuccess;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) { return *blocks = 2, cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

// Kernels that are compiled while the program runs.

CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return *module = reinterpret_cast<CUmodule>(&card_state), CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) { return *kernel = new CUfunc_st{name}, CUDA_SUCCESS; }
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void**, void**) { return CUresult(launch(config->hStream, kernel->name)); }
CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream stream, void**, void**) {
  return CUresult(launch(stream, kernel->name));
}

// Hopper's matmul kernels describe their operands to the copy engine first.
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_SUCCESS;
}

// Torch looks some of the driver's functions up by name.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  give(result, *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
  return cudaSuccess;
}
}
