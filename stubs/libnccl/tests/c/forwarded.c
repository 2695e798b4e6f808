/* What reaches NVIDIA's library, as the fake one counts it. One thread drives two ranks, each on its own device.
 *
 * Usage: forwarded FAKE_NCCL [loaded]. With `loaded`, the program loads that library itself first, as JAX does. */
#include "check.h"
#include "driver.h"
#include <nccl_stub.h>

#define EACH(rank) for (int rank = 0; rank < 2; rank++)
#define GROUPED(call)                \
    do {                             \
        OK(ncclGroupStart());        \
        EACH(rank) OK(call);         \
        OK(ncclGroupEnd());          \
    } while (0)

/* Our header leaves out what needs NVIDIA's other headers. */
typedef struct {
    int ranks, rank, stride;
} team;
team ncclTeamWorld(ncclComm_t);
team ncclTeamRail(ncclComm_t);
int ncclTeamRankToWorld(ncclComm_t, team, int);
ncclResult_t ncclDevCommCreate(ncclComm_t, const long *requirements, long *made);
ncclResult_t ncclDevCommDestroy(ncclComm_t, const long *made);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t, size_t, int, void **);

static const char *fake;
static void *contexts[2];
static cudaStream_t streams[2];
static int *data[2];

static long calls_of(const char *name) {
    void *library = dlopen(fake, RTLD_NOW | RTLD_NOLOAD);
    CHECK(library);
    return ((long (*)(const char *))dlsym(library, "fakeNcclCount"))(name);
}

static void fill(void) {
    EACH(rank) {
        int value = rank + 1;
        CUDA(cuMemcpyAsync, data[rank], &value, sizeof value, streams[rank]);
        CUDA(cuStreamSynchronize, streams[rank]);
    }
}

static void all_hold(int expected) {
    EACH(rank) {
        int value;
        CUDA(cuMemcpyAsync, &value, data[rank], sizeof value, streams[rank]);
        CUDA(cuStreamSynchronize, streams[rank]);
        CHECK(value == expected);
    }
}

#define SUM(op, comms) ncclAllReduce(data[rank], data[rank], 1, ncclInt, op, comms[rank], streams[rank])

static void sums_on_nccl(ncclComm_t *comms) {
    long before = calls_of("ncclAllReduce");
    fill();
    GROUPED(SUM(ncclSum, comms));
    all_hold(3);
    CHECK(calls_of("ncclAllReduce") == before + 2);
}

/* The config and its strings are gone before the group ends. */
static void init(ncclComm_t *comms, int blocking) {
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    EACH(rank) {
        char name[] = "trainer";
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = blocking, config.maxCTAs = 7, config.commName = name;
        CUDA(cuCtxSetCurrent, contexts[rank]);
        OK(ncclCommInitRankConfig(&comms[rank], 2, id, rank, &config));
        memset(name, 0, sizeof name);
    }
    ncclResult_t result = ncclGroupEnd();
    EACH(rank) OK(settled(result, comms[rank]));
}

static void configs_and_splits(void) {
    ncclComm_t comms[2], children[2];
    init(comms, 1);
    CHECK(calls_of("maxCTAs 7 for trainer") == 2);
    GROUPED(ncclCommSplit(comms[rank], 0, rank, &children[rank], NULL));
    CHECK(calls_of("ncclCommSplit") == 2 && calls_of("maxCTAs 7 for trainer") == 4);
    sums_on_nccl(children);

    ncclCollConfig_t tuning = NCCL_COLLCONFIG_INITIALIZER;
    tuning.algSelection = "ring";
    fill();
    GROUPED(ncclAllReduceConfig(data[rank], data[rank], 1, ncclInt, ncclMax, comms[rank], streams[rank], &tuning));
    all_hold(2);
    CHECK(calls_of("algSelection ring") == 2);
    /* The fake has no ncclBroadcastConfig. */
    fill();
    GROUPED(ncclBroadcastConfig(data[rank], data[rank], 1, ncclInt, 0, comms[rank], streams[rank], &tuning));
    all_hold(1);
    tuning.launchCompletionEvent = (cudaEvent_t)&tuning;
    FAILS(ncclBroadcastConfig(data[0], data[0], 1, ncclInt, 0, comms[0], streams[0], &tuning), ncclInvalidUsage,
          "has no ncclBroadcastConfig");
    EACH(rank) CHECK(!ncclCommDestroy(children[rank]) && !ncclCommDestroy(comms[rank]));
    CHECK(calls_of("ncclCommDestroy") == 4);
}

static void operators_and_memory(ncclComm_t *comms) {
    ncclRedOp_t ops[2];
    ncclWindow_t windows[2];
    void *registration, *pointer;
    int factor = 10;
    fill();
    EACH(rank) OK(ncclRedOpCreatePreMulSum(&ops[rank], &factor, ncclInt, ncclScalarHostImmediate, comms[rank]));
    GROUPED(SUM(ops[rank], comms));
    all_hold(30);
    CHECK(calls_of("ncclRedOpCreatePreMulSum") == 2 && calls_of("ncclRedOpDestroy") == 2);

    CHECK(calls_of("ncclMemAlloc") == 2);
    OK(ncclCommRegister(comms[0], data[0], 4, &registration));
    OK(ncclCommDeregister(comms[0], registration));
    CHECK(calls_of("ncclCommRegister") == 1 && calls_of("ncclCommDeregister") == 1);

    /* The fake's window is the buffer's address. */
    GROUPED(ncclCommWindowRegister(comms[rank], data[rank], 4, &windows[rank], 0));
    EACH(rank) CHECK((void *)windows[rank] == data[rank]);
    CHECK(ncclGetPeerDevicePointer(windows[0], 4, 1, &pointer) == ncclSuccess && pointer == data[0] + 1);
    FAILS(ncclGetPeerDevicePointer(NULL, 4, 1, &pointer), ncclInvalidArgument, "there is no window");
    EACH(rank) OK(ncclCommWindowDeregister(comms[rank], windows[rank]));
    CHECK(calls_of("ncclCommWindowDeregister") == 2);
}

static void what_the_cpu_backend_refuses(ncclComm_t *comms) {
    long made[2];
    uint64_t bytes;
    OK(ncclGroupStart());
    EACH(rank) {
        long requirements = 40 + rank;
        OK(ncclDevCommCreate(comms[rank], &requirements, &made[rank]));
        requirements = 0;
    }
    OK(ncclGroupEnd());
    EACH(rank) CHECK(made[rank] == 40 + rank && ncclDevCommDestroy(comms[rank], &made[rank]) == ncclSuccess);

    team world = ncclTeamWorld(comms[1]);
    CHECK(world.ranks == 2 && world.rank == 1 && ncclTeamRankToWorld(comms[1], world, 0) == 0);
    GROUPED(ncclCommSuspend(comms[rank], NCCL_SUSPEND_MEM));
    CHECK(calls_of("ncclCommSuspend") == 2);

    ncclWaitSignalDesc_t from_0 = {1, 0, 0, 0};
    OK(ncclWaitSignal(1, &from_0, comms[1], streams[1]));
    OK(ncclSignal(1, 0, 0, 0, comms[0], streams[0]));
    EACH(rank) CUDA(cuStreamSynchronize, streams[rank]);
    CHECK(calls_of("ncclSignal") == 1 && calls_of("ncclWaitSignal") == 1);

    FAILS(ncclCommMemStats(comms[0], ncclStatGpuMemTotal, &bytes), ncclInvalidUsage, "has no ncclCommMemStats");
    CHECK(ncclTeamRail(comms[0]).rank == -1);
    SAYS("has no ncclTeamRail");
    sums_on_nccl(comms);
}

static void graphs(ncclComm_t *comms) {
    void *captured[2], *instances[2];
    fill();
    EACH(rank) CUDA(cuStreamBeginCapture_v2, streams[rank], 2L);
    GROUPED(SUM(ncclSum, comms));
    EACH(rank) CUDA(cuStreamEndCapture, streams[rank], &captured[rank]);
    EACH(rank) CUDA(cuGraphInstantiateWithFlags, &instances[rank], captured[rank], 0L);
    for (int replay = 0; replay < 2; replay++) EACH(rank) CUDA(cuGraphLaunch, instances[rank], streams[rank]);
    all_hold(6);
    sums_on_nccl(comms);
}

static void non_blocking_ranks_need_no_group(void) {
    ncclComm_t comms[2];
    init(comms, 0);
    fill();
    EACH(rank) CHECK(SUM(ncclSum, comms) == ncclInProgress);
    EACH(rank) OK(settled(ncclSuccess, comms[rank]));
    all_hold(3);

    /* Between ranks of one process a mismatch could overrun a buffer, so NCCL is never given it. */
    long before = calls_of("ncclAllReduce");
    EACH(rank) CHECK(ncclAllReduce(data[rank], data[rank], 1 + rank, ncclInt, ncclSum, comms[rank], streams[rank]) == ncclInProgress);
    EACH(rank) FAILS(settled(ncclSuccess, comms[rank]), ncclInvalidUsage, "ranks disagree");
    CHECK(calls_of("ncclAllReduce") == before);
    EACH(rank) OK(ncclCommAbort(comms[rank]));
}

/* A non-blocking communicator does not hold its caller while NCCL connects, and a blocking one has a deadline. */
static void a_launch_that_takes_long(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm;
    CUDA(cuCtxSetCurrent, contexts[0]);
    config.blocking = 0;
    ncclResult_t result = ncclStubCommInitFromEnv(&comm, &config);
    OK(settled(result, comm));
    setenv("FAKE_NCCL_STALL", "ncclAllReduce", 1);
    CHECK(ncclAllReduce(data[0], data[0], 1, ncclInt, ncclSum, comm, streams[0]) == ncclInProgress);
    CHECK(state_of(comm) == ncclInProgress);
    setenv("FAKE_NCCL_STALL", "", 1);
    OK(settled(ncclSuccess, comm));
    OK(ncclCommDestroy(comm));

    setenv("NCCL_STUB_TIMEOUT", "1", 1);
    OK(ncclStubCommInitFromEnv(&comm, NULL));
    setenv("FAKE_NCCL_STALL", "ncclAllReduce", 1);
    FAILS(ncclAllReduce(data[0], data[0], 1, ncclInt, ncclSum, comm, streams[0]), ncclTimeout, "for NCCL");
    OK(ncclCommDestroy(comm));
}

int main(int count, char **arguments) {
    ncclComm_t comms[2];
    fake = arguments[1];
    /* The fake's threads read the environment, which must then not grow. */
    setenv("FAKE_NCCL_STALL", "", 1);
    setenv("NCCL_STUB_TIMEOUT", "60", 1);
    if (count == 3) CHECK(dlopen(fake, RTLD_NOW));
    start_cuda();
    EACH(rank) {
        CUDA(cuDevicePrimaryCtxRetain, &contexts[rank], (long)rank);
        CUDA(cuCtxSetCurrent, contexts[rank]);
        CUDA(cuStreamCreate, &streams[rank], 1L);
        OK(ncclMemAlloc((void **)&data[rank], 64));
    }
    configs_and_splits();
    OK(ncclCommInitAll(comms, 2, NULL));
    sums_on_nccl(comms);
    operators_and_memory(comms);
    what_the_cpu_backend_refuses(comms);
    graphs(comms);
    EACH(rank) OK(ncclCommDestroy(comms[rank]));
    non_blocking_ranks_need_no_group();
    a_launch_that_takes_long();
    EACH(rank) OK(ncclMemFree(data[rank]));
    CHECK(calls_of("ncclMemFree") == 2 && calls_of("use after free") == 0 && calls_of("early use") == 0);
    puts("ok");
    return 0;
}
