/* Where NVIDIA's library crashes or hangs, the drop-in gives an error that says why. */
#include "check.h"
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>

static int value;

static ncclResult_t reduce(ncclComm_t comm) { return ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL); }

static void bad_handles(void) {
    ncclComm_t stale, fresh;
    ncclResult_t state;
    OK(ncclCommInitAll(&stale, 1, NULL));
    OK(ncclCommAbort(stale));
    OK(ncclCommInitAll(&fresh, 1, NULL));
    ncclComm_t handles[] = {NULL, stale, (ncclComm_t)&value, (ncclComm_t)-1};
    for (int i = 0; i < 4; i++) {
        ncclResult_t on_ending = i == 0 ? ncclSuccess : ncclInvalidArgument;
        FAILS(reduce(handles[i]), ncclInvalidArgument, i == 0 ? "null" : "not a live communicator");
        CHECK(ncclCommCount(handles[i], &value) == ncclInvalidArgument);
        CHECK(ncclCommGetAsyncError(handles[i], &state) == ncclInvalidArgument);
        CHECK(ncclCommFinalize(handles[i]) == on_ending);
        CHECK(ncclCommDestroy(handles[i]) == on_ending && ncclCommAbort(handles[i]) == on_ending);
        CHECK(*ncclGetLastError(handles[i]));
    }
    OK(reduce(fresh));
    OK(ncclCommDestroy(fresh));
}

static void bad_arguments(void) {
    ncclComm_t comm;
    ncclUniqueId id = {{1, 2, 3}};
    int buffer[8];
    FAILS(ncclCommInitRank(&comm, 2, id, 0), ncclInvalidArgument, "NVIDIA");
    OK(ncclGetUniqueId(&id));
    FAILS(ncclCommInitRank(&comm, 2, id, 2), ncclInvalidArgument, "rank 2 is out of range");
    FAILS(ncclCommInitRank(&comm, -1, id, 0), ncclInvalidArgument, "-1");
    FAILS(ncclCommInitAll(&comm, 1 << 30, NULL), ncclInvalidArgument, "world size");
    FAILS(ncclCommInitRank(NULL, 1, id, 0), ncclInvalidArgument, "null");
    FAILS(ncclGetUniqueId(NULL), ncclInvalidArgument, "null");
    FAILS(ncclGetVersion(NULL), ncclInvalidArgument, "null");
    setenv("NCCL_STUB_TIMEOUT", "soon", 1);
    FAILS(ncclCommInitRank(&comm, 1, id, 0), ncclInvalidUsage, "NCCL_STUB_TIMEOUT");
    unsetenv("NCCL_STUB_TIMEOUT");
    OK(ncclCommInitRank(&comm, 1, id, 0));
    FAILS(ncclAllReduce(NULL, buffer, 1, ncclInt, ncclSum, comm, NULL), ncclInvalidArgument, "send buffer is null");
    FAILS(ncclAllReduce(buffer, buffer + 1, 4, ncclInt, ncclSum, comm, NULL), ncclInvalidArgument, "overlap");
    FAILS(ncclAllReduce(buffer, buffer, (size_t)-1, ncclInt, ncclSum, comm, NULL), ncclInvalidArgument, "count");
    FAILS(ncclAllReduce(buffer, buffer, 0, ncclInt, ncclNumOps, comm, NULL), ncclInvalidArgument, "operator");
    FAILS(ncclBcast(buffer, 0, ncclInt, -1, comm, NULL), ncclInvalidArgument, "root");
    OK(reduce(comm));

    ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
    FAILS(ncclSignal(0, 0, 0, 0, comm, NULL), ncclInvalidUsage, "ncclSignal");
    FAILS(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "unsupported");
    OK(ncclGroupStart());
    FAILS(ncclGroupSimulateEnd(&estimate), ncclInvalidUsage, "unsupported");
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
    CHECK(strcmp(ncclGetErrorString((ncclResult_t)99), ncclGetErrorString(ncclSuccess)));
    OK(ncclCommDestroy(comm));
}

static void *abort_soon(void *comm) {
    usleep(50000);
    OK(state_of(comm));
    OK(ncclCommAbort(comm));
    return NULL;
}

static void *revoke_soon(void *comm) {
    usleep(50000);
    OK(ncclCommRevoke(comm, 0));
    return NULL;
}

static void stopped_from_another_thread(void) {
    ncclComm_t comms[2];
    pthread_t thread;
    OK(ncclCommInitAll(comms, 2, NULL));
    pthread_create(&thread, NULL, abort_soon, comms[0]);
    FAILS(reduce(comms[0]), ncclInvalidUsage, "rank 0 aborted");
    pthread_join(thread, NULL);
    OK(state_of(comms[1]));
    FAILS(reduce(comms[1]), ncclRemoteError, "rank 0 aborted");
    CHECK(state_of(comms[1]) == ncclRemoteError);
    OK(ncclCommDestroy(comms[1]));

    OK(ncclCommInitAll(comms, 2, NULL));
    pthread_create(&thread, NULL, revoke_soon, comms[0]);
    FAILS(reduce(comms[0]), ncclInvalidUsage, "revoked");
    pthread_join(thread, NULL);
    for (int rank = 0; rank < 2; rank++) OK(ncclCommDestroy(comms[rank]));

    /* Work that is queued on a communicator does not run once that is gone. */
    OK(ncclCommInitAll(comms, 1, NULL));
    OK(ncclGroupStart());
    OK(reduce(comms[0]));
    OK(ncclCommAbort(comms[0]));
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "aborted");
}

static void ranks_that_disagree_or_never_call(void) {
    ncclComm_t comms[2];
    float other = 0;
    OK(ncclCommInitAll(comms, 2, NULL));
    OK(ncclGroupStart());
    OK(reduce(comms[0]));
    OK(ncclAllReduce(&other, &other, 1, ncclFloat, ncclSum, comms[1], NULL));
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "1 x i32");
    SAYS("1 x f32");
    for (int rank = 0; rank < 2; rank++) OK(ncclCommAbort(comms[rank]));

    setenv("NCCL_STUB_TIMEOUT", "1", 1);
    OK(ncclCommInitAll(comms, 2, NULL));
    unsetenv("NCCL_STUB_TIMEOUT");
    FAILS(reduce(comms[0]), ncclTimeout, "rank 1");
    CHECK(state_of(comms[0]) == ncclTimeout);
    for (int rank = 0; rank < 2; rank++) OK(ncclCommDestroy(comms[rank]));
}

/* Rank 2 is another process, which dies. The survivors are told, and go on without it. */
static void a_killed_rank(void) {
    ncclComm_t comms[2], survivors[2];
    ncclUniqueId id;
    int channel[2], excluded = 2, values[2] = {1, 2};
    CHECK(pipe(channel) == 0);
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        CHECK(read(channel[0], &id, sizeof id) == sizeof id);
        OK(ncclCommInitRank(comms, 3, id, 2));
        pause();
    }
    OK(ncclGetUniqueId(&id));
    CHECK(write(channel[1], &id, sizeof id) == sizeof id);
    OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++) OK(ncclCommInitRank(&comms[rank], 3, id, rank));
    OK(ncclGroupEnd());
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    for (int rank = 0; rank < 2; rank++) {
        FAILS(reduce(comms[rank]), ncclRemoteError, "rank 2");
        FAILS(state_of(comms[rank]), ncclRemoteError, "rank 2");
    }

    OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++)
        OK(ncclCommShrink(comms[rank], &excluded, 1, &survivors[rank], NULL, NCCL_SHRINK_ABORT));
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++)
        OK(ncclAllReduce(&values[rank], &values[rank], 1, ncclInt, ncclSum, survivors[rank], NULL));
    OK(ncclGroupEnd());
    CHECK(values[0] == 3 && values[1] == 3);
    for (int rank = 0; rank < 2; rank++) CHECK(!ncclCommAbort(comms[rank]) && !ncclCommDestroy(survivors[rank]));
}

int main(void) {
    CHECK(!*ncclGetLastError(NULL));
    a_killed_rank();
    bad_handles();
    bad_arguments();
    stopped_from_another_thread();
    ranks_that_disagree_or_never_call();
    puts("ok");
    return 0;
}
