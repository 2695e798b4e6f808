/* The same checks, deadlines and additions, whether the ranks agree on NVIDIA's library or fall back.
 *
 * Usage: backends nccl|cpu WORDS. That is the backend to expect, and a part of its reason. */
#include "check.h"
#include "driver.h"
#include "ranks.h"

enum { RANKS = 3, COUNT = 6 };

static int is_on_nccl, *data;
static cudaStream_t stream;

static void fill(int value) {
    int values[2 * COUNT];
    for (int index = 0; index < 2 * COUNT; index++) values[index] = value;
    CUDA(cuMemcpyAsync, data, values, sizeof values, stream);
    CUDA(cuStreamSynchronize, stream);
}

static int at(int index) {
    int value;
    CUDA(cuMemcpyAsync, &value, data + index, sizeof value, stream);
    CUDA(cuStreamSynchronize, stream);
    return value;
}

static void sums(ncclComm_t comm, int expected) {
    fill(rank + 1);
    OK(settled(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream), comm));
    CHECK(at(COUNT - 1) == expected);
    OK(state_of(comm));
}

static const char *reason_of(ncclComm_t comm) {
    ncclStubBackend_t backend;
    const char *reason;
    OK(ncclStubCommBackend(comm, &backend, &reason));
    if (backend != (is_on_nccl ? ncclStubBackendNccl : ncclStubBackendCpu)) fprintf(stderr, "%s\n", reason);
    CHECK(backend == (is_on_nccl ? ncclStubBackendNccl : ncclStubBackendCpu));
    return reason;
}

/* The failure shows in the call or once the stream is free, and frees the stream. */
static void has_failed(ncclResult_t result, ncclComm_t comm, ncclResult_t code, int culprit, const char *words) {
    int at_fault;
    result = settled(result, comm);
    CHECK(result == ncclSuccess || result == code);
    CUDA(cuStreamSynchronize, stream);
    CHECK(state_of(comm) == code && strstr(ncclGetLastError(comm), words));
    CHECK(ncclStubCommFaultyRank(comm, &at_fault) == ncclSuccess && at_fault == culprit);
}

static void what_nccl_cannot_carry(ncclComm_t comm) {
    int on_host = rank + 1, after = (rank + 1) % RANKS, before = (rank + RANKS - 1) % RANKS;
    OK(ncclAllReduce(&on_host, &on_host, 1, ncclInt, ncclSum, comm, NULL));
    CHECK(on_host == 6);

    fill(1 << rank | 8);
    OK(ncclAllReduce(data, data, 1, ncclInt, ncclStubBitOr, comm, stream));
    OK(ncclAllReduce(data + 1, data + 1, 1, ncclInt, ncclStubBitAnd, comm, stream));
    CHECK(at(0) == 15 && at(1) == 8);

    fill(rank);
    OK(ncclAlltoAll(data, data, 2, ncclInt, comm, stream));
    CHECK(at(0) == 0 && at(5) == 2);

    /* Rank 0 groups what the others call one by one. */
    fill(rank + 1);
    if (rank == 0) OK(ncclGroupStart());
    OK(ncclAllReduce(&on_host, &on_host, 1, ncclInt, ncclSum, comm, NULL));
    OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream));
    if (rank == 0) OK(ncclGroupEnd());
    CHECK(on_host == 18 && at(0) == 6);

    /* Only rank 0 has anything to send, so rank 2's whole group is empty. */
    fill(rank + 1);
    OK(ncclGroupStart());
    OK(ncclSend(data, rank == 0, ncclInt, after, comm, stream));
    OK(ncclRecv(data + COUNT, before == 0, ncclInt, before, comm, stream));
    OK(ncclGroupEnd());
    CHECK(at(COUNT) == (rank == 1 ? 1 : rank + 1));
}

/* NVIDIA's library makes windows only of its own kind of memory. */
static void windows_of_any_device_memory(ncclComm_t comm) {
    void *special, *registration;
    OK(ncclMemAlloc(&special, 1 << 21));
    void *buffers[] = {special, data};
    for (int index = 0; index < 2; index++) {
        ncclWindow_t window;
        OK(ncclCommWindowRegister(comm, buffers[index], 4096, &window, NCCL_WIN_COLL_SYMMETRIC));
        OK(ncclCommRegister(comm, buffers[index], 4096, &registration));
        sums(comm, 6);
        OK(ncclCommDeregister(comm, registration));
        OK(ncclCommWindowDeregister(comm, window));
    }
    OK(ncclMemFree(special));
}

static void ranks_that_disagree(void) {
    ncclComm_t comm = join(RANKS, 1);
    sums(comm, 6);
    meet(RANKS);
    ncclResult_t result = ncclAllReduce(data, data, COUNT, rank == 2 ? ncclFloat : ncclInt, ncclSum, comm, stream);
    has_failed(result, comm, ncclInvalidUsage, 2, "6 x f32");
    CHECK(strstr(ncclGetLastError(comm), "6 x i32"));
    OK(ncclCommDestroy(comm));

    int on_host = 1;
    comm = join(RANKS, 1);
    fill(1);
    int *buffer = rank == 2 ? &on_host : data;
    result = ncclAllReduce(buffer, buffer, 1, ncclInt, ncclSum, comm, stream);
    if (is_on_nccl) has_failed(result, comm, ncclInvalidUsage, 2, "on NCCL");
    else CHECK(result == ncclSuccess && (rank == 2 ? on_host : at(0)) == 3);
    OK(ncclCommDestroy(comm));
}

static void a_late_rank_on_a_blocking_communicator(void) {
    setenv("NCCL_STUB_TIMEOUT", "4", 1);
    ncclComm_t comm = join(RANKS, 1);
    unsetenv("NCCL_STUB_TIMEOUT");
    reason_of(comm);
    if (rank != 1) has_failed(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream), comm, ncclTimeout, 1, "rank 1");
    meet(RANKS);
    OK(ncclCommAbort(comm));
}

static void an_abort_after_the_last_call_harms_nobody(void) {
    ncclComm_t comm = join(RANKS, 0);
    fill(1);
    OK(settled(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream), comm));
    CHECK(at(0) == 3);
    if (rank == 0) OK(ncclCommAbort(comm));
    meet(RANKS);
    usleep(100000);
    if (rank > 0) OK(state_of(comm));
    meet(RANKS);
    if (rank == 0) return;
    has_failed(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream), comm, ncclRemoteError, 0, "rank 0");
    OK(ncclCommDestroy(comm));
}

/* Ranks 0 and 1 revoke their communicator, and take in rank 2. */
static void growing(void) {
    ncclComm_t whole = join(RANKS, 1), pair, grown;
    ncclUniqueId *id = &board->ids[ids_used++];
    OK(ncclCommSplit(whole, rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &pair, NULL));
    if (pair) {
        reason_of(pair);
        sums(pair, 3);
    }
    meet(RANKS);
    if (pair) OK(ncclCommRevoke(pair, 0));
    if (rank == 1) OK(ncclCommGetUniqueId(pair, id));
    meet(RANKS);
    OK(ncclCommGrow(pair, RANKS, pair ? NULL : id, pair ? -1 : rank, &grown, NULL));
    reason_of(grown);
    sums(grown, 6);
    OK(ncclCommDestroy(pair));
    OK(ncclCommDestroy(grown));
    OK(ncclCommDestroy(whole));
}

static void a_killed_rank(ncclComm_t comm) {
    ncclComm_t survivors;
    void *registration;
    OK(ncclCommRegister(comm, data, 4096, &registration));
    meet(RANKS);
    if (rank == 2) raise(SIGKILL);
    ncclResult_t result = ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream);
    has_failed(result, comm, ncclRemoteError, 2, "rank 2 is lost");
    OK(ncclStubCommShrink(comm, &survivors, NULL));
    OK(ncclCommDeregister(comm, registration));
    OK(ncclCommDestroy(comm));
    reason_of(survivors);
    sums(survivors, 3);
    OK(ncclCommDestroy(survivors));
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    is_on_nccl = strcmp(arguments[1], "nccl") == 0;
    int killed = start_ranks(RANKS), at_fault;
    if (killed >= 0) {
        CHECK(killed == 1);
        puts("ok");
        return 0;
    }
    stream = start_cuda();
    CUDA(cuMemAlloc_v2, &data, 4096L);
    ncclComm_t comm = join(RANKS, 1);
    CHECK(strstr(reason_of(comm), arguments[2]));
    sums(comm, 6);
    CHECK(ncclStubCommFaultyRank(comm, &at_fault) == ncclSuccess && at_fault == -1);
    what_nccl_cannot_carry(comm);
    windows_of_any_device_memory(comm);
    ranks_that_disagree();
    a_late_rank_on_a_blocking_communicator();
    an_abort_after_the_last_call_harms_nobody();
    growing();
    a_killed_rank(comm);
    return 0;
}
