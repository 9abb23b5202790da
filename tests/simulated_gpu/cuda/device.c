/* The device's description, which is an H100's, and the errors. */

#include "simulator.h"

#include <dlfcn.h>

__thread int current_device;
size_t simulator_memory = 80ul << 30;
static __thread cudaError_t last_error;

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorLaunchFailure:
        return "a simulated kernel failed; its traceback is printed above";
    case cudaErrorStreamCaptureUnsupported:
        return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
        return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureMerge:
        return "operation would result in a merge of separate capture sequences";
    case cudaErrorStreamCaptureUnmatched:
        return "capture was not ended in the same stream as it began";
    case cudaErrorStreamCaptureUnjoined:
        return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureIsolation:
        return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureImplicit:
        return "operation would make the legacy stream depend on a capturing blocking stream";
    case cudaErrorCapturedEvent:
        return "operation not permitted on an event last recorded in a capturing stream";
    case cudaErrorStreamCaptureWrongThread:
        return "attempt to terminate a thread-local capture sequence from another thread";
    default:
        return "the simulated GPU refused a call";
    }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaGetDeviceCount(int *count) {
    *count = atoi(getenv("SIMULATED_DEVICES") ?: "1");
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = false;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

static const int attributes[cudaDevAttrMax] = {
    [cudaDevAttrClockRate] = 1980000,
    [cudaDevAttrComputeCapabilityMajor] = 9,
    [cudaDevAttrGlobalMemoryBusWidth] = 5120,
    [cudaDevAttrL2CacheSize] = 50 << 20,
    [cudaDevAttrMaxBlockDimX] = 1024,
    [cudaDevAttrMaxBlockDimY] = 1024,
    [cudaDevAttrMaxBlockDimZ] = 64,
    [cudaDevAttrMaxBlocksPerMultiprocessor] = 32,
    [cudaDevAttrMaxGridDimX] = 2147483647,
    [cudaDevAttrMaxGridDimY] = 65535,
    [cudaDevAttrMaxGridDimZ] = 65535,
    [cudaDevAttrMaxRegistersPerBlock] = 65536,
    [cudaDevAttrMaxRegistersPerMultiprocessor] = 65536,
    [cudaDevAttrMaxSharedMemoryPerBlock] = 49152,
    [cudaDevAttrMaxSharedMemoryPerBlockOptin] = 232448,
    [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = 233472,
    [cudaDevAttrMaxThreadsPerBlock] = 1024,
    [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
    [cudaDevAttrMemoryClockRate] = 2619000,
    [cudaDevAttrMultiProcessorCount] = 132,
    [cudaDevAttrWarpSize] = 32,
};

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    *value = attribute < cudaDevAttrMax ? attributes[attribute] : 0;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
#define GET(name) attributes[cudaDevAttr##name]
    *properties = (struct cudaDeviceProp){
        .name = "simulated H100",
        .cooperativeLaunch = true,
        .l2CacheSize = GET(L2CacheSize),
        .major = GET(ComputeCapabilityMajor),
        .maxBlocksPerMultiProcessor = GET(MaxBlocksPerMultiprocessor),
        .maxGridSize = {GET(MaxGridDimX), GET(MaxGridDimY), GET(MaxGridDimZ)},
        .maxThreadsDim = {GET(MaxBlockDimX), GET(MaxBlockDimY), GET(MaxBlockDimZ)},
        .maxThreadsPerBlock = GET(MaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = GET(MaxThreadsPerMultiProcessor),
        .memoryBusWidth = GET(GlobalMemoryBusWidth),
        .multiProcessorCount = GET(MultiProcessorCount),
        .regsPerBlock = GET(MaxRegistersPerBlock),
        .regsPerMultiprocessor = GET(MaxRegistersPerMultiprocessor),
        .sharedMemPerBlock = GET(MaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = GET(MaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = GET(MaxSharedMemoryPerMultiprocessor),
        .totalGlobalMem = simulator_memory,
        .unifiedAddressing = true,
        .warpSize = GET(WarpSize),
    };
    return cudaSuccess;
}

/* The driver's calls, which Triton and torch's just-in-time kernels make. 0 is success. */

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
    if (result)
        *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = true;
    return 0;
}

int cuCtxGetCurrent(const void **context) {
    *context = attributes; /* Any address will do. */
    return 0;
}

int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }

int cuDeviceGet(int *device, int index) {
    *device = index;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return cudaDeviceGetAttribute(value, attribute, device);
}

int cuGetErrorString(int error, const char **text) {
    *text = cudaGetErrorString(error);
    return 0;
}
