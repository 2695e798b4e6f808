/* For ranks of one process, device and pinned buffers follow their stream's order, and graph capture is refused. */
#include "check.h"
#include "driver.h"

static void write_late(void *pinned) {
    usleep(50000);
    *(int *)pinned = 20;
}

int main(void) {
    cudaStream_t streams[2] = {start_cuda()};
    ncclComm_t comms[2];
    int devices[2] = {0, 0}, *buffers[2], *pinned, one = 1, result;
    void *graph;
    CUDA(cuStreamCreate, &streams[1], 1L);
    CUDA(cuMemHostAlloc, &pinned, sizeof(int), 0L);
    OK(ncclCommInitAll(comms, 2, devices));
    for (int rank = 0; rank < 2; rank++) OK(ncclMemAlloc((void **)&buffers[rank], sizeof(int)));

    /* Rank 0's input does not exist yet when the call is made. It is first on the device, then in pinned memory. */
    for (int from_pinned = 0; from_pinned < 2; from_pinned++) {
        *pinned = 0;
        CUDA(cuMemcpyAsync, buffers[1], &one, sizeof(int), streams[1]);
        CUDA(cuLaunchHostFunc, streams[0], write_late, pinned);
        if (!from_pinned) CUDA(cuMemcpyAsync, buffers[0], pinned, sizeof(int), streams[0]);
        OK(ncclGroupStart());
        OK(ncclAllReduce(from_pinned ? pinned : buffers[0], buffers[0], 1, ncclInt, ncclSum, comms[0], streams[0]));
        OK(ncclAllReduce(buffers[1], buffers[1], 1, ncclInt, ncclSum, comms[1], streams[1]));
        OK(ncclGroupEnd());
        for (int rank = 0; rank < 2; rank++) {
            CUDA(cuMemcpyAsync, &result, buffers[rank], sizeof(int), streams[rank]);
            CUDA(cuStreamSynchronize, streams[rank]);
            CHECK(result == 21);
        }
    }

    CUDA(cuStreamBeginCapture_v2, streams[0], 0L);
    FAILS(ncclAllReduce(buffers[0], buffers[0], 1, ncclInt, ncclSum, comms[0], streams[0]), ncclInvalidUsage, "graph");
    CUDA(cuStreamEndCapture, streams[0], &graph);

    for (int rank = 0; rank < 2; rank++) {
        OK(state_of(comms[rank]));
        OK(ncclMemFree(buffers[rank]));
        OK(ncclCommDestroy(comms[rank]));
    }
    puts("ok");
    return 0;
}
