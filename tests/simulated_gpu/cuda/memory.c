/* Device and pinned memory. Both are mapped lazily, so what is never touched costs nothing. */

#include "simulator.h"

#include <sys/mman.h>

enum { PINNED = -1 };

typedef struct Block {
    char *start;
    size_t bytes;
    int device; /* or PINNED */
    struct Block *next;
} Block;

static Block *blocks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The link to the block that holds the address, or the list's last link. Needs the lock. */
static Block **link_to(const char *address) {
    Block **link = &blocks;
    while (*link && (address < (*link)->start || address >= (*link)->start + (*link)->bytes))
        link = &(*link)->next;
    return link;
}

static size_t free_bytes(int device) {
    size_t used = 0;
    pthread_mutex_lock(&lock);
    for (Block *block = blocks; block; block = block->next)
        used += block->device == device ? block->bytes : 0;
    pthread_mutex_unlock(&lock);
    return used < simulator_memory ? simulator_memory - used : 0;
}

static cudaError_t allocate(void **address, size_t bytes, int device) {
    bytes = bytes ?: 1;
    if (device != PINNED && bytes > free_bytes(device))
        return fail(cudaErrorMemoryAllocation);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (*address == MAP_FAILED)
        return fail(cudaErrorMemoryAllocation);
    Block *block = malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (Block){*address, bytes, device, blocks};
    blocks = block;
    pthread_mutex_unlock(&lock);
    simulator_counts[MALLOCS]++;
    return cudaSuccess;
}

static cudaError_t release(void *address) {
    pthread_mutex_lock(&lock);
    Block **link = link_to(address), *block = *link;
    if (block) {
        *link = block->next;
        /* The addresses stay taken, so that a use after free faults at once and spoils nothing. */
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
        mmap(block->start, block->bytes, PROT_NONE, flags, -1, 0);
        free(block);
    }
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
    return check_unsafe_call(__func__) ?: allocate(address, bytes, current_device);
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
    return check_unsafe_call(__func__) ?: allocate(address, bytes, PINNED);
}

cudaError_t cudaFree(void *address) { return check_unsafe_call(__func__) ?: release(address); }

cudaError_t cudaFreeHost(void *address) { return check_unsafe_call(__func__) ?: release(address); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = free_bytes(current_device);
    *total = simulator_memory;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
    *found = (struct cudaPointerAttributes){
        .type = cudaMemoryTypeUnregistered,
        .devicePointer = (void *)address,
        .hostPointer = (void *)address,
    };
    pthread_mutex_lock(&lock);
    Block *block = *link_to(address);
    if (block) {
        found->type = block->device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        found->device = block->device == PINNED ? 0 : block->device;
    }
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

static enum cudaMemoryType type_of(const void *address) {
    struct cudaPointerAttributes found;
    cudaPointerGetAttributes(&found, address);
    return found.type;
}

bool is_device_memory(const void *address) { return type_of(address) == cudaMemoryTypeDevice; }

/* Triton asks for the device's address of each argument, and so refuses a CPU tensor. */
int cuPointerGetAttribute(void **device_address, int attribute, void *address) {
    *device_address = address;
    return type_of(address) == cudaMemoryTypeUnregistered ? cudaErrorInvalidValue : cudaSuccess;
}

/* torch reads the device's properties once, so its copy of them is changed too. */
size_t simulator_swap_memory(size_t bytes, struct cudaDeviceProp *torchs_copy) {
    size_t before = simulator_memory;
    torchs_copy->totalGlobalMem = simulator_memory = bytes;
    return before;
}
