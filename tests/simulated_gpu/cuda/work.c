/* Copies, fills and jobs: what queued work does, and what is counted. */

#include "simulator.h"

_Atomic long simulator_counts[COUNTERS];

/* Without values no job runs, large copies are only counted, and the host reads zeros. */
bool simulator_has_values;
enum { LARGE = 1 << 16 };

/* While an op's host code runs, all its work is only counted: a job will stand for the whole.
   Host code that waits to read its kernels' results would read rubbish, so that wait fails. */
static __thread struct {
    bool active, stops_at_read, has_read, stopped;
} op;

/* False if this thread is inside an op already. */
bool simulator_enter_op(bool stops_at_read) {
    if (op.active)
        return false;
    op = (typeof(op)){.active = true, .stops_at_read = stops_at_read};
    return true;
}

/* Whether the host code was stopped. */
bool simulator_leave_op(void) {
    bool stopped = op.stopped;
    op = (typeof(op)){0};
    if (stopped)
        cudaGetLastError();
    return stopped;
}

/* Ends each call that waits for the device, given the verdict of the capture rules on it. */
cudaError_t count_sync(cudaError_t verdict) {
    simulator_counts[SYNCS]++;
    if (verdict || !op.has_read)
        return verdict;
    op.stopped = true;
    return fail(cudaErrorNotSupported);
}

cudaError_t perform(Work work, bool in_graph) {
    bool writes = work.target && (simulator_has_values || work.bytes <= LARGE);
    switch (work.kind) {
    case KERNEL:
        simulator_counts[in_graph ? GRAPH_KERNELS : KERNELS]++;
        break;
    case COPY:
        simulator_counts[COPIES]++;
        simulator_counts[COPIED_BYTES] += work.bytes;
        if (writes && work.source)
            memmove(work.target, work.source, work.bytes);
        else if (writes)
            memset(work.target, 0, work.bytes);
        break;
    case FILL:
        if (writes)
            memset(work.target, work.value, work.bytes);
        break;
    case HOST_FUNCTION:
        ((cudaHostFn_t)work.target)((void *)work.source);
        break;
    case JOB:
        if (simulator_has_values && !((bool (*)(int))work.target)(work.value))
            return fail(cudaErrorLaunchFailure);
        break;
    }
    return cudaSuccess;
}

cudaError_t simulator_enqueue_job(cudaStream_t stream, bool (*run)(int), int number) {
    return enqueue(stream, (Work){JOB, .target = run, .value = number});
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    return enqueue(stream, (Work){HOST_FUNCTION, .target = function, .source = data});
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes,
                            enum cudaMemcpyKind kind, cudaStream_t stream) {
    bool reads = kind == cudaMemcpyDefault ? !is_device_memory(target)
                                           : kind == cudaMemcpyDeviceToHost;
    op.has_read |= reads && op.stops_at_read;
    if (reads && !simulator_has_values)
        source = NULL;
    return enqueue(stream, (Work){COPY, op.active ? NULL : target, source, bytes});
}

cudaError_t cudaMemcpyPeerAsync(void *target, int to, const void *source, int from, size_t bytes,
                                cudaStream_t stream) {
    return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream);
}

/* torch makes this call only inside ops, where a job does the copying. */
cudaError_t cudaMemcpy2DAsync(void *target, size_t target_pitch, const void *source,
                              size_t source_pitch, size_t width, size_t height,
                              enum cudaMemcpyKind kind, cudaStream_t stream) {
    return enqueue(stream, (Work){COPY, .bytes = width * height});
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
    return cudaMemcpyAsync(target, source, bytes, kind, NULL) ?: cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t bytes, cudaStream_t stream) {
    return enqueue(stream, (Work){FILL, op.active ? NULL : target, .bytes = bytes, .value = value});
}

cudaError_t cudaMemset(void *target, int value, size_t bytes) {
    return cudaMemsetAsync(target, value, bytes, NULL);
}
