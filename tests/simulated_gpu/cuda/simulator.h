/* What the parts of the simulated CUDA library share.

   Device memory is host memory, work runs as soon as it is queued, and a kernel is only counted.
   Values come from Python, which queues a job on the same addresses after each op. */

#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* In the order of COUNTERS in library.py. */
enum {
    KERNELS,
    GRAPH_LAUNCHES,
    GRAPH_KERNELS,
    COPIES,
    COPIED_BYTES,
    SYNCS,
    CAPTURES,
    MALLOCS,
    VIOLATIONS,
    COUNTERS
};
extern _Atomic long simulator_counts[COUNTERS];

/* One item of a stream or a graph. A copy or a fill with no target is only counted. */
typedef struct {
    enum { KERNEL, COPY, FILL, HOST_FUNCTION, JOB } kind;
    void *target;
    const void *source;
    size_t bytes;
    int value;
} Work;

/* device.c */
extern __thread int current_device;
extern size_t simulator_memory;
cudaError_t fail(cudaError_t error);

/* memory.c */
bool is_device_memory(const void *address);

/* streams.c */
cudaError_t enqueue(cudaStream_t stream, Work work);
cudaError_t check_unsafe_call(const char *call);

/* work.c */
cudaError_t perform(Work work, bool in_graph);
cudaError_t count_sync(cudaError_t verdict);
