/* Two processes' calls on device buffers are queued and left, as NCCL's are: also in graphs, and when they fail. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "check.h"
#include "driver.h"

enum { COUNT = 300001, COMMS = 5 };

static struct {
    ncclUniqueId ids[COMMS];
    _Atomic int turn;
} *board;
static int rank, turns, joined, *data, values[COUNT];
static _Atomic int has_taken_a_while;
static cudaStream_t stream;

/* Rank 1 goes on only when rank 0 has come here too. */
static void after_rank_0(void) {
    if (turns++, rank == 0) board->turn = turns;
    while (board->turn < turns) usleep(200);
}

static ncclComm_t join(int blocking) {
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    if (rank == 0) OK(ncclGetUniqueId(&board->ids[joined]));
    after_rank_0();
    ncclResult_t result = ncclCommInitRankConfig(&comm, 2, board->ids[joined++], rank, &config);
    OK(settled(result, comm));
    /* On NVIDIA's library, the first call with each algorithm waits for the peers, to connect. */
    for (size_t count = 1; count <= COUNT; count += COUNT - 1)
        OK(settled(ncclAllReduce(data, data, count, ncclInt, ncclSum, comm, stream), comm));
    for (int index = 0; index < COUNT; index++) values[index] = index;
    CUDA(cuMemcpyAsync, data, values, sizeof values, stream);
    CUDA(cuStreamSynchronize, stream);
    OK(state_of(comm));
    after_rank_0();
    return comm;
}

static void sum(ncclComm_t comm, size_t count, ncclRedOp_t op) {
    OK(ncclAllReduce(data, data, count, ncclInt, op, comm, stream));
}

static void expect_multiples_of(int factor) {
    CUDA(cuMemcpyAsync, values, data, sizeof values, stream);
    CUDA(cuStreamSynchronize, stream);
    for (int index = 0; index < COUNT; index++) CHECK(values[index] == factor * index);
}

static void take_a_while(void *unused) {
    (void)unused;
    usleep(200000);
    has_taken_a_while = 1;
}

static void succeed(int blocking) {
    has_taken_a_while = 0;
    ncclComm_t comm = join(blocking);
    ncclWindow_t window;
    ncclRedOp_t scaled;
    void *graph, *instance;
    OK(settled(ncclCommWindowRegister(comm, data, sizeof values, &window, 0), comm));
    OK(ncclRedOpCreatePreMulSum(&scaled, data + COUNT, ncclInt, ncclScalarDevice, comm));

    /* The factor is read in the order of the stream, when it has become 2. */
    if (rank == 1) after_rank_0();
    CUDA(cuMemcpyAsync, &data[COUNT], data + 1, sizeof(int), stream);
    OK(ncclAllReduce(data + COUNT, data + COUNT, 1, ncclInt, ncclSum, comm, stream));
    sum(comm, COUNT, scaled);
    OK(state_of(comm));
    if (rank == 0) after_rank_0();
    expect_multiples_of(4);

    CUDA(cuStreamBeginCapture_v2, stream, 0L);
    sum(comm, COUNT, ncclSum);
    CUDA(cuStreamEndCapture, stream, &graph);
    CUDA(cuGraphInstantiateWithFlags, &instance, graph, 0L);
    CUDA(cuGraphDestroy, graph);
    for (int replay = 0; replay < 2; replay++) CUDA(cuGraphLaunch, instance, stream);
    CUDA(cuGraphExecDestroy, instance);
    OK(ncclCommWindowDeregister(comm, window));

    /* Ending the communicator waits for the calls that are queued, also for one that its stream has yet to reach. */
    CUDA(cuStreamSynchronize, stream);
    CUDA(cuLaunchHostFunc, stream, take_a_while, NULL);
    usleep(50000 * rank);
    sum(comm, COUNT, ncclSum);
    if (!blocking) {
        OK(settled(ncclCommFinalize(comm), comm));
        CHECK(has_taken_a_while);
    }
    OK(ncclCommDestroy(comm));
    expect_multiples_of(32);
}

static void expect_failure(ncclComm_t comm, ncclResult_t code, const char *words) {
    CUDA(cuStreamSynchronize, stream);
    CHECK(state_of(comm) == code && strstr(ncclGetLastError(comm), words));
    FAILS(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream), code, words);
    OK(ncclCommDestroy(comm));
}

static void fail(void) {
    ncclComm_t comm = join(1);
    /* Another thread compares the calls, and may find the mismatch before this call has returned. */
    ncclResult_t result = ncclAllReduce(data, data, COUNT - rank, ncclInt, ncclSum, comm, stream);
    CHECK(result == ncclSuccess || result == ncclInvalidUsage);
    expect_failure(comm, ncclInvalidUsage, "300000 x i32");

    comm = join(0);
    for (int call = 0; call < 3 * rank; call++) sum(comm, COUNT, ncclSum);
    if (rank == 1) {
        OK(ncclCommAbort(comm));
        CUDA(cuStreamSynchronize, stream);
    }

    /* Rank 0 never made those calls, so the abort is no error of its. */
    ncclComm_t last = join(1);
    if (rank == 0) {
        OK(state_of(comm));
        OK(ncclCommDestroy(comm));
        for (int call = 0; call < 3; call++) sum(last, COUNT, ncclSum);
    }
    after_rank_0();
    if (rank == 1) raise(SIGKILL);
    expect_failure(last, ncclRemoteError, "rank 1 is lost");
}

int main(void) {
    int status;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    rank = fork() == 0;
    alarm(80);
    setenv("NCCL_HOSTID", rank ? "second" : "first", 1);
    stream = start_cuda();
    OK(ncclMemAlloc((void **)&data, sizeof values + sizeof(int)));
    succeed(1);
    succeed(0);
    fail();
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    puts("ok");
    return 0;
}
