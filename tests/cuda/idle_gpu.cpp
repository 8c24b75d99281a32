// An H100 that computes nothing. Preloaded, it lets a CUDA build of torch run all its host code where there is no GPU.
// idle_gpu.py adds every other function of the runtime, the driver and cuBLAS, as one that only succeeds.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <atomic>
#include <map>

constexpr int RELEASE = 13000, NOT_FOUND = 500;
constexpr size_t MEMORY = size_t(80) << 30;

static thread_local cudaStream_t capturing;
static std::atomic<size_t> handles{4096}, captures;
static std::map<void *, size_t> sizes;

template <class T, class Value> static cudaError_t give(T *place, Value value) { return *place = T(value), cudaSuccess; }
template <class T> static cudaError_t give_handle(T *place) { return give(place, handles += 16); }

static int attribute(int which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return 9;
        case cudaDevAttrComputeCapabilityMinor: return 0;
        case cudaDevAttrMultiProcessorCount: return 132;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
        default: return 1024;
    }
}

extern "C" {

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *gpu, int) {
    *gpu = {};
    strcpy(gpu->name, "an idle H100");
    gpu->major = 9, gpu->warpSize = 32, gpu->multiProcessorCount = 132, gpu->totalGlobalMem = MEMORY;
    gpu->maxThreadsPerBlock = gpu->maxThreadsDim[0] = gpu->maxThreadsDim[1] = 1024, gpu->maxThreadsDim[2] = 64;
    gpu->maxThreadsPerMultiProcessor = 2048, gpu->maxBlocksPerMultiProcessor = 32, gpu->l2CacheSize = 50 << 20;
    gpu->sharedMemPerBlock = 48 << 10, gpu->sharedMemPerBlockOptin = gpu->sharedMemPerMultiprocessor = 227 << 10;
    gpu->regsPerBlock = gpu->regsPerMultiprocessor = 1 << 16;
    gpu->maxGridSize[0] = 0x7fffffff, gpu->maxGridSize[1] = gpu->maxGridSize[2] = 0xffff;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) { return give(count, 1); }
cudaError_t cudaGetDevice(int *index) { return give(index, 0); }
cudaError_t cudaDriverGetVersion(int *version) { return give(version, RELEASE); }
cudaError_t cudaRuntimeGetVersion(int *version) { return give(version, RELEASE); }
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) { return give(value, attribute(which)); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return give(least, 0), give(most, -5); }
const char *cudaGetErrorString(cudaError_t) { return "an error of the idle GPU"; }

// Pages that nothing touches take no memory.
cudaError_t cudaMalloc(void **place, size_t size) {
    *place = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return give(&sizes[*place], size);
}
cudaError_t cudaFree(void *place) { return munmap(place, sizes[place]), cudaSuccess; }
cudaError_t cudaHostAlloc(void **place, size_t size, unsigned) { return give(place, calloc(size, 1)); }
cudaError_t cudaMemGetInfo(size_t *free, size_t *all) { return give(free, MEMORY), give(all, MEMORY); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *) { return *found = {}, cudaSuccess; }

// Whatever is asked of a tensor's contents is true.
cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, cudaMemcpyKind kind, cudaStream_t) {
    if (kind == cudaMemcpyDeviceToHost && size == 1) return give((bool *)target, true);
    return size < 1 << 16 && memmove(target, source, size), cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) { return give_handle(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return give_handle(event); }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) { return captures++, give(&capturing, stream); }
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) { return capturing = nullptr, give_handle(graph); }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return give(status, stream && stream == capturing);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *, const cudaGraphNode_t **, const cudaGraphEdgeData **, size_t *) {
    if (id) *id = captures;
    return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) { return give(count, 1); }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *graph, cudaGraph_t, unsigned long long) { return give_handle(graph); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, const void *) {
    *found = {};
    found->ptxVersion = found->binaryVersion = 90, found->maxThreadsPerBlock = 1024, found->numRegs = 32;
    return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *, int, size_t, unsigned) {
    return give(count, 2);
}

int cublasCreate_v2(void **handle) { return give_handle(handle); }
int cublasLtCreate(void **handle) { return give_handle(handle); }
int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int, void *, int *count) {
    return give(count, 1);
}

int cuDriverGetVersion(int *version) { return give(version, RELEASE); }
int cuDeviceGetAttribute(int *value, int which, int) { return give(value, attribute(which)); }
int cuDevicePrimaryCtxGetState(int, unsigned *flags, int *is_active) { return give(flags, 0), give(is_active, 1); }
int cuDevicePrimaryCtxRetain(void **context, int) { return give(context, &handles); }
int cuCtxGetCurrent(void **context) { return give(context, &handles); }
int cuStreamCreate(void **stream, unsigned) { return give_handle(stream); }
int cuModuleGetFunction(void **function, void *, const char *) { return give_handle(function); }
// NVRTC looks for a driver's cache through these.
int cuGetExportTable() { return NOT_FOUND; }
int cuGetProcAddress() { return NOT_FOUND; }
int cuGetProcAddress_v2() { return NOT_FOUND; }

void **__cudaRegisterFatBinary(void *) { static void *handle; return &handle; }
}
