/* Every way to launch a kernel: the runtime, the driver, cuBLAS and cuFFT. 0 is success in all. */

#include "simulator.h"

static cudaError_t launch(cudaStream_t stream) { return enqueue(stream, (Work){KERNEL}); }

/* For a module, a function or any other handle that is never looked into. */
static int give_handle(void **handle) {
    static char anything;
    *handle = &anything;
    return 0;
}

/* The runtime. nvcc turns kernel<<<...>>>(...) into the calls with underscores. */

static __thread cudaStream_t pushed_stream;

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pushed_stream = stream;
    return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    *stream = pushed_stream;
    return 0;
}

int __cudaGetKernel(void **kernel, void *function) { return give_handle(kernel); }

#define RUNTIME_LAUNCH(name)                                                                       \
    cudaError_t name(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared, \
                     cudaStream_t stream) {                                                        \
        return launch(stream);                                                                     \
    }
RUNTIME_LAUNCH(__cudaLaunchKernel)
RUNTIME_LAUNCH(cudaLaunchKernel)
RUNTIME_LAUNCH(cudaLaunchCooperativeKernel)

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function,
                                void **arguments) {
    return launch(config->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *function) {
    *found = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks,
                                                                   const void *function,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
    *blocks = 2;
    return cudaSuccess;
}

/* The driver and NVRTC, for Triton and for torch's just-in-time kernels. */

int cuModuleLoad(void **module, const char *path) { return give_handle(module); }

int cuModuleLoadData(void **module, const void *image) { return give_handle(module); }

int cuModuleGetFunction(void **function, void *module, const char *name) {
    return give_handle(function);
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
    enum { MAX_THREADS_PER_BLOCK = 0, REGISTERS = 4 };
    *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : attribute == REGISTERS ? 32 : 0;
    return 0;
}

int cuLaunchKernel(void *function, int grid_x, int grid_y, int grid_z, int block_x, int block_y,
                   int block_z, int shared, cudaStream_t stream) {
    return launch(stream);
}

typedef struct {
    unsigned grid[3], block[3], shared;
    cudaStream_t stream;
} DriverLaunchConfig;

int cuLaunchKernelEx(const DriverLaunchConfig *config) { return launch(config->stream); }

int nvrtcVersion(int *major, int *minor) {
    *major = CUDART_VERSION / 1000;
    *minor = 0;
    return 0;
}

int nvrtcGetCUBINSize(void *program, size_t *bytes) {
    *bytes = 1;
    return 0;
}

int nvrtcGetPTXSize(void *program, size_t *bytes) { return nvrtcGetCUBINSize(program, bytes); }

/* torch refuses a cuDNN older than the one that it was built with. It is never used. */
size_t cudnnGetVersion(void) { return 99900; }

/* cuBLAS. A handle is the place of its stream. */

enum { CUBLAS_NOT_INITIALIZED = 1, CUBLAS_EXECUTION_FAILED = 13 };

static int launch_blas(cudaStream_t stream) { return launch(stream) ? CUBLAS_EXECUTION_FAILED : 0; }

/* Making a handle allocates device memory, which a capture forbids. */
int cublasCreate_v2(cudaStream_t **handle) {
    *handle = calloc(1, sizeof **handle);
    return check_unsafe_call(__func__) ? CUBLAS_NOT_INITIALIZED : 0;
}

int cublasLtCreate(cudaStream_t **handle) { return cublasCreate_v2(handle); }

int cublasSetStream_v2(cudaStream_t *handle, cudaStream_t stream) {
    *handle = stream;
    return 0;
}

#define BLAS(name) \
    int cublas##name(cudaStream_t *handle) { return launch_blas(*handle); }
#define BLAS_OF_EACH_TYPE(name) BLAS(S##name) BLAS(D##name) BLAS(C##name) BLAS(Z##name)
BLAS_OF_EACH_TYPE(gemm_v2)
BLAS_OF_EACH_TYPE(gemmStridedBatched)
BLAS_OF_EACH_TYPE(gemv_v2)
BLAS(GemmEx)
BLAS(GemmStridedBatchedEx)
BLAS(SgemmEx)
BLAS(DotEx)
BLAS(Sdot_v2)
BLAS(Ddot_v2)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results,
                                   int *found) {
    enum { RESULT_BYTES = 96 };
    memset(results, 0, RESULT_BYTES);
    *found = 1;
    return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, void *a_layout, void *b,
                   void *b_layout, void *beta, void *c, void *c_layout, void *d, void *d_layout,
                   void *algorithm, void *workspace, size_t bytes, cudaStream_t stream) {
    return launch_blas(stream);
}

/* cuFFT. torch sets a plan's stream just before each use of it. */

static __thread cudaStream_t fft_stream;

int cufftXtMakePlanMany(int plan, int rank, void *sizes, void *in_sizes, long long in_stride,
                        long long in_distance, int in_type, void *out_sizes, long long out_stride,
                        long long out_distance, int out_type, long long batch,
                        size_t *workspace_bytes) {
    *workspace_bytes = 0;
    return check_unsafe_call(__func__);
}

int cufftSetStream(int plan, cudaStream_t stream) {
    fft_stream = stream;
    return 0;
}

int cufftXtExec(int plan) { return launch(fft_stream); }
