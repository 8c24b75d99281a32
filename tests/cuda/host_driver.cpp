// The part of the CUDA driver that foregrad calls, for kernels built against host_threads.h.
// It is compiled against NVIDIA's own header, so signatures and structures are the real ones.
#include <cuda.h>
#include <dlfcn.h>
#include <stdint.h>

#include <vector>

static thread_local std::vector<CUcontext> contexts;
static const CUcontext primary = (CUcontext)&contexts;
CUstream last_stream;

static CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *found, int at) { return (*found = at) ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { return *context = primary, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current(), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return *context = current(), contexts.pop_back(), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = 8, CUDA_SUCCESS;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = 6, CUDA_SUCCESS;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    switch (error) {
        case CUDA_ERROR_ASSERT: *text = "device-side assert triggered"; break;
        case CUDA_ERROR_MISALIGNED_ADDRESS: *text = "misaligned address"; break;
        case CUDA_ERROR_LAUNCH_TIMEOUT: *text = "threads wait for each other for ever"; break;
        default: *text = "invalid argument";
    }
    return CUDA_SUCCESS;
}

// The image is the path of a library.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (current() != primary) return CUDA_ERROR_INVALID_CONTEXT;
    return (*module = (CUmodule)dlopen((const char *)image, RTLD_NOW)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)dlsym(module, "emulate");
    return dlsym(module, name) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

// The limits are those of the CUDA C++ Programming Guide's table of technical specifications.
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    const CUlaunchConfig &c = *config;
    if (current() != primary) return CUDA_ERROR_INVALID_CONTEXT;
    if (c.gridDimX - 1 >= INT32_MAX || c.gridDimY - 1 >= 65535 || c.gridDimZ != 1) return CUDA_ERROR_INVALID_VALUE;
    if (c.blockDimX - 1 >= 1024 || c.blockDimY != 1 || c.blockDimZ != 1) return CUDA_ERROR_INVALID_VALUE;
    if (c.sharedMemBytes || c.attrs || c.numAttrs || extra) return CUDA_ERROR_INVALID_VALUE;
    last_stream = c.hStream;
    const auto emulate = (CUresult(*)(unsigned, unsigned, unsigned, void **))function;
    return emulate(c.gridDimX, c.gridDimY, c.blockDimX, parameters);
}
