/* Streams, events and graphs, with the rules of stream capture.

   The rules are those that the comments in cuda_runtime_api.h and driver_types.h state.
   They do not list the "potentially unsafe" calls; the callers of
   check_unsafe_call are those that allocate, free, or ask after the device's progress. */

#include "simulator.h"

#include <stdio.h>

enum { MOST_STREAMS_IN_A_CAPTURE = 64 };

typedef struct CUgraph_st {
    Work *work;
    size_t length;
} Graph;

/* For each stream of a capture, how much of its work something comes after. */
typedef struct {
    size_t of[MOST_STREAMS_IN_A_CAPTURE];
} Progress;

typedef struct Capture {
    Graph *graph;
    unsigned long long id;
    enum cudaStreamCaptureMode mode;
    pthread_t thread;
    bool ended, invalidated;
    int stream_count;
    cudaStream_t streams[MOST_STREAMS_IN_A_CAPTURE]; /* The first is where it began. */
    struct Capture *next;
} Capture;

struct CUstream_st {
    int device;
    bool blocking;
    Capture *capture;
    int place; /* in capture->streams */
    Progress progress;
};

struct CUevent_st {
    bool recorded;
    Capture *capture;
    Progress progress;
};

static Capture *open_captures;
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define LOCK_UNTIL_RETURN __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)

static bool is_legacy(cudaStream_t stream) { return stream <= cudaStreamPerThread; }

static Capture *capture_of(cudaStream_t stream) {
    return is_legacy(stream) ? NULL : stream->capture;
}

static cudaError_t invalidate(Capture *capture, const char *call, cudaError_t error) {
    capture->invalidated = true;
    simulator_counts[VIOLATIONS]++;
    if (getenv("SIMULATED_TRACE"))
        fprintf(stderr, "%s spoiled a capture: %s\n", call, cudaGetErrorString(error));
    return fail(error);
}

/* The rules. Each returns cudaSuccess, or invalidates the capture that forbids the call. */

cudaError_t check_unsafe_call(const char *call) {
    LOCK_UNTIL_RETURN;
    for (Capture *capture = open_captures; capture; capture = capture->next) {
        bool forbids = pthread_equal(capture->thread, pthread_self())
                           ? capture->mode != cudaStreamCaptureModeRelaxed &&
                                 thread_mode != cudaStreamCaptureModeRelaxed
                           : capture->mode == cudaStreamCaptureModeGlobal &&
                                 thread_mode == cudaStreamCaptureModeGlobal;
        if (forbids)
            return invalidate(capture, call, cudaErrorStreamCaptureUnsupported);
    }
    return cudaSuccess;
}

/* The device includes all its streams, and its legacy stream includes all the blocking ones.
   While one of those captures, it cannot be used, from any thread and in any mode. */
static Capture *capture_on_device(bool only_blocking) {
    LOCK_UNTIL_RETURN;
    for (Capture *capture = open_captures; capture; capture = capture->next)
        for (int i = 0; i < capture->stream_count; i++) {
            cudaStream_t stream = capture->streams[i];
            if (stream->device == current_device && (stream->blocking || !only_blocking))
                return capture;
        }
    return NULL;
}

static cudaError_t check_none_captures(bool only_blocking, const char *call, cudaError_t error) {
    Capture *capture = capture_on_device(only_blocking);
    return capture ? invalidate(capture, call, error) : cudaSuccess;
}

static cudaError_t check_usable(cudaStream_t stream, const char *call) {
    if (is_legacy(stream))
        return check_none_captures(true, call, cudaErrorStreamCaptureImplicit);
    bool invalidated = stream->capture && stream->capture->invalidated;
    return invalidated ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

static cudaError_t check_not_capturing(cudaStream_t stream, const char *call) {
    if (capture_of(stream))
        return invalidate(stream->capture, call, cudaErrorStreamCaptureUnsupported);
    return check_usable(stream, call);
}

static cudaError_t check_not_captured(cudaEvent_t event, const char *call) {
    return event->capture ? invalidate(event->capture, call, cudaErrorCapturedEvent) : cudaSuccess;
}

/* Streams. */

cudaError_t enqueue(cudaStream_t stream, Work work) {
    cudaError_t error = check_usable(stream, "work on the legacy stream");
    if (error || !capture_of(stream))
        return error ?: perform(work, false);
    LOCK_UNTIL_RETURN;
    Graph *graph = stream->capture->graph;
    graph->work = realloc(graph->work, (graph->length + 1) * sizeof work);
    graph->work[graph->length++] = work;
    stream->progress.of[stream->place]++;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    *stream = calloc(1, sizeof **stream);
    (*stream)->device = current_device;
    (*stream)->blocking = !(flags & cudaStreamNonBlocking);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return check_not_capturing(stream, __func__) ?: check_unsafe_call(__func__);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return count_sync(check_not_capturing(stream, __func__) ?: check_unsafe_call(__func__));
}

cudaError_t cudaDeviceSynchronize(void) {
    return count_sync(check_none_captures(false, __func__, cudaErrorStreamCaptureUnsupported));
}

/* Events. */

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    cudaError_t error = check_usable(stream, __func__);
    if (error)
        return error;
    event->recorded = true;
    event->capture = flags & cudaEventRecordExternal ? NULL : capture_of(stream);
    if (event->capture)
        event->progress = stream->progress;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return check_not_captured(event, __func__) ?: check_unsafe_call(__func__);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return count_sync(check_not_captured(event, __func__) ?: check_unsafe_call(__func__));
}

/* There is no GPU time. A long one keeps Inductor's autotuning to a few launches. */
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = 5;
    return check_not_captured(start, __func__) ?: check_not_captured(end, __func__);
}

static void join(Capture *capture, cudaStream_t stream) {
    stream->capture = capture;
    stream->place = capture->stream_count++;
    stream->progress = (Progress){0};
    capture->streams[stream->place] = stream;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    LOCK_UNTIL_RETURN;
    cudaError_t error = check_usable(stream, __func__);
    if (error || !event->recorded || flags & cudaEventWaitExternal)
        return error;
    Capture *own = capture_of(stream), *awaited = event->capture;
    if (!awaited)
        return own ? invalidate(own, __func__, cudaErrorStreamCaptureIsolation) : cudaSuccess;
    if (awaited->ended)
        return invalidate(own ?: awaited, __func__, cudaErrorCapturedEvent);
    if (awaited->invalidated)
        return fail(cudaErrorStreamCaptureInvalidated);
    if (is_legacy(stream))
        return invalidate(awaited, __func__, cudaErrorStreamCaptureImplicit);
    if (own && own != awaited) {
        awaited->invalidated = true;
        return invalidate(own, __func__, cudaErrorStreamCaptureMerge);
    }
    if (!own && awaited->stream_count == MOST_STREAMS_IN_A_CAPTURE)
        return fail(cudaErrorNotSupported);
    if (!own)
        join(awaited, stream);
    for (int i = 0; i < awaited->stream_count; i++)
        if (stream->progress.of[i] < event->progress.of[i])
            stream->progress.of[i] = event->progress.of[i];
    return cudaSuccess;
}

/* Captures. They are never freed, because events point to them. */

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    LOCK_UNTIL_RETURN;
    if (is_legacy(stream))
        return fail(cudaErrorStreamCaptureUnsupported);
    if (stream->capture)
        return fail(cudaErrorIllegalState);
    Capture *capture = malloc(sizeof *capture);
    *capture = (Capture){
        .graph = calloc(1, sizeof(Graph)),
        .id = ++simulator_counts[CAPTURES],
        .mode = mode,
        .thread = pthread_self(),
        .next = open_captures,
    };
    open_captures = capture;
    join(capture, stream);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    LOCK_UNTIL_RETURN;
    Capture *capture = capture_of(stream);
    *graph = NULL;
    if (!capture)
        return fail(cudaErrorIllegalState);
    if (stream != capture->streams[0])
        return invalidate(capture, __func__, cudaErrorStreamCaptureUnmatched);

    cudaError_t error = capture->invalidated ? fail(cudaErrorStreamCaptureInvalidated) : 0;
    bool same_thread = pthread_equal(capture->thread, pthread_self());
    if (!same_thread && capture->mode != cudaStreamCaptureModeRelaxed)
        error = invalidate(capture, __func__, cudaErrorStreamCaptureWrongThread);
    for (int i = 0; i < capture->stream_count; i++) {
        if (!error && stream->progress.of[i] < capture->streams[i]->progress.of[i])
            error = invalidate(capture, __func__, cudaErrorStreamCaptureUnjoined);
        capture->streams[i]->capture = NULL;
    }

    Capture **link = &open_captures;
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    capture->ended = true;
    if (error)
        cudaGraphDestroy(capture->graph);
    else
        *graph = capture->graph;
    return error;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    if (is_legacy(stream) && capture_on_device(true))
        return fail(cudaErrorStreamCaptureImplicit); /* which invalidates nothing */
    Capture *capture = capture_of(stream);
    *status = !capture               ? cudaStreamCaptureStatusNone
              : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                     : cudaStreamCaptureStatusActive;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
    Capture *capture = capture_of(stream);
    if (id && capture)
        *id = capture->id;
    if (graph)
        *graph = capture ? capture->graph : NULL;
    if (dependency_count)
        *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

/* Graphs. An executable graph is a copy of its graph. */

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = 0;
    for (size_t i = 0; i < graph->length; i++)
        *count += graph->work[i].kind != JOB;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
    size_t bytes = graph->length * sizeof(Work);
    Graph *copy = malloc(sizeof *copy);
    *copy = (Graph){memcpy(malloc(bytes), graph->work, bytes), graph->length};
    *executable = (cudaGraphExec_t)copy;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    Graph *graph = (Graph *)executable;
    cudaError_t error = check_not_capturing(stream, __func__);
    simulator_counts[GRAPH_LAUNCHES] += !error;
    for (size_t i = 0; i < graph->length && !error; i++)
        error = perform(graph->work[i], true);
    return error;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    free(graph->work);
    free(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    return check_unsafe_call(__func__) ?: cudaGraphDestroy((Graph *)executable);
}
