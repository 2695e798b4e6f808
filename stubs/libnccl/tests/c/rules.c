/* NCCL's rules for groups, configs and the life of a communicator, with one thread driving every rank. */
#include "check.h"

enum { RANKS = 3, LONG = 1 << 20 };

#define EACH(rank, ranks) for (int rank = 0; rank < (ranks); rank++)
#define GROUPED(ranks, call)            \
    do {                                \
        OK(ncclGroupStart());           \
        EACH(rank, ranks) OK(call);     \
        OK(ncclGroupEnd());             \
    } while (0)

static void sums(ncclComm_t *comms, int ranks) {
    int values[RANKS];
    OK(ncclGroupStart());
    EACH(rank, ranks) {
        values[rank] = rank + 1;
        OK(ncclAllReduce(&values[rank], &values[rank], 1, ncclInt, ncclSum, comms[rank], NULL));
    }
    ncclResult_t result = ncclGroupEnd();
    EACH(rank, ranks) OK(settled(result, comms[rank]));
    EACH(rank, ranks) CHECK(values[rank] == ranks * (ranks + 1) / 2);
}

static void destroy(ncclComm_t *comms, int ranks) { EACH(rank, ranks) OK(ncclCommDestroy(comms[rank])); }

static void every_way_to_init(void) {
    ncclComm_t comms[RANKS];
    ncclUniqueId ids[2];
    int devices[RANKS] = {4, 4, 2}, number;
    OK(ncclCommInitAll(comms, RANKS, devices));
    CHECK(ncclCommCuDevice(comms[2], &number) == ncclSuccess && number == 2);
    sums(comms, RANKS);
    GROUPED(RANKS, ncclCommFinalize(comms[rank]));
    FAILS(ncclCommFinalize(comms[0]), ncclInvalidArgument, "finalized");
    GROUPED(RANKS, ncclCommDestroy(comms[rank]));

    OK(ncclGetUniqueId(ids));
    GROUPED(RANKS, ncclCommInitRank(&comms[rank], RANKS, ids[0], rank));
    sums(comms, RANKS);
    destroy(comms, RANKS);

    EACH(id, 2) OK(ncclGetUniqueId(&ids[id]));
    GROUPED(RANKS, ncclCommInitRankScalable(&comms[rank], RANKS, rank, 2, ids, NULL));
    sums(comms, RANKS);
    destroy(comms, RANKS);
}

static void groups(void) {
    ncclComm_t comms[RANKS], others[2];
    OK(ncclCommInitAll(comms, RANKS, NULL));
    OK(ncclCommInitAll(others, 2, NULL));

    /* Far more than any buffer holds, so the ranks must advance together. Two communicators share the group. */
    int *data = calloc(2 * RANKS * LONG, sizeof(int)), *inbox = data + RANKS * LONG, small[2] = {1, 2};
    EACH(i, RANKS * LONG) data[i] = i;
    OK(ncclGroupStart());
    EACH(rank, RANKS) {
        OK(ncclSend(data + rank * LONG, LONG, ncclInt, (rank + 1) % RANKS, comms[rank], NULL));
        OK(ncclRecv(inbox + rank * LONG, LONG, ncclInt, (rank + RANKS - 1) % RANKS, comms[rank], NULL));
    }
    GROUPED(2, ncclAllReduce(&small[rank], &small[rank], 1, ncclInt, ncclProd, others[rank], NULL));
    CHECK(small[0] == 1 && inbox[0] == 0);
    OK(ncclGroupEnd());
    EACH(i, RANKS * LONG) CHECK(inbox[(i + LONG) % (RANKS * LONG)] == i);
    CHECK(small[0] == 2 && small[1] == 2);
    free(data);

    /* One refused call spoils its group, and the communicator stays usable. */
    OK(ncclGroupStart());
    EACH(rank, 2) OK(ncclAllReduce(&small[rank], &small[rank], 1, ncclInt, ncclSum, others[rank], NULL));
    CHECK(ncclSend(small, 1, ncclInt, 2, others[0], NULL) == ncclInvalidArgument);
    FAILS(ncclGroupEnd(), ncclInvalidArgument, "peer 2 is out of range");
    CHECK(small[0] == 2);
    sums(others, 2);

    FAILS(ncclSend(small, 1, ncclInt, 0, comms[0], NULL), ncclInvalidUsage, "same group");
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
    /* A collective of nothing is no barrier. */
    OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comms[1], NULL));
    sums(comms, RANKS);
    destroy(comms, RANKS);
    destroy(others, 2);
}

/* Inits rank 0 of `ranks`, and gives the call's result. */
static ncclResult_t init_with(void *config, int ranks) {
    ncclComm_t comm;
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    ncclResult_t result = ncclCommInitRankConfig(&comm, ranks, id, 0, config);
    CHECK((comm != NULL) == (result == ncclSuccess || result == ncclInProgress));
    OK(ncclCommAbort(comm));
    return result;
}

static void configs(void) {
    const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
    const struct { size_t size; unsigned version; } releases[] = {
        {24, 21403}, {40, 21701}, {48, 21801}, {72, 22703}, {80, 22803}, {96, 23007}, {120, 23207}, {4096, 30000},
    };
    EACH(i, 8) {
        /* Whatever a release did not have is junk, its padding included. */
        ncclConfig_t *config = memset(malloc(releases[i].size), 0x9c, releases[i].size);
        memcpy(config, &fresh, i == 0 ? 20 : i == 7 ? sizeof fresh : releases[i].size);
        config->size = releases[i].size, config->version = releases[i].version, config->blocking = 0;
        CHECK(init_with(config, 2) == ncclInProgress);
        free(config);
    }
    ncclConfig_t config = fresh;
    OK(init_with(&config, 1));
    OK(init_with(NULL, 1));
    config.blocking = 0, config.version = 0;
    OK(init_with(&config, 1));
    config = fresh, config.magic = 0;
    FAILS(init_with(&config, 1), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
    config = fresh, config.blocking = 2;
    FAILS(init_with(&config, 1), ncclInvalidArgument, "blocking is 2");
    config = fresh, config.minCTAs = 8, config.maxCTAs = 4;
    FAILS(init_with(&config, 1), ncclInvalidArgument, "minCTAs");
    setenv("NCCL_COMM_BLOCKING", " 0 ", 1);
    CHECK(init_with(NULL, 2) == ncclInProgress);
    unsetenv("NCCL_COMM_BLOCKING");
}

static void non_blocking(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comms[2];
    ncclUniqueId id;
    int values[2] = {1, 2}, number;
    config.blocking = 0;
    OK(ncclGetUniqueId(&id));
    CHECK(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == ncclInProgress);
    CHECK(state_of(comms[0]) == ncclInProgress);
    FAILS(ncclCommCount(comms[0], &number), ncclInvalidArgument, "in progress");
    ncclResult_t result = ncclCommInitRankConfig(&comms[1], 2, id, 1, &config);
    EACH(rank, 2) OK(settled(result, comms[rank]));

    CHECK(ncclAllReduce(values, values, 1, ncclInt, ncclSum, comms[0], NULL) == ncclInProgress);
    usleep(20000);
    CHECK(state_of(comms[0]) == ncclInProgress);
    result = ncclAllReduce(values + 1, values + 1, 1, ncclInt, ncclSum, comms[1], NULL);
    EACH(rank, 2) OK(settled(result, comms[rank]));
    CHECK(values[0] == 3 && values[1] == 3);
    sums(comms, 2);
    destroy(comms, 2);
}

static void calls_with_a_config(void) {
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER, *c = &config;
    ncclComm_t comms[2];
    int in[2][2] = {{1, 2}, {10, 20}}, out[2][2];
    OK(ncclCommInitAll(comms, 2, NULL));
#define GIVES(name, first, second, ...)                                                       \
    memset(out, 0, sizeof out);                                                               \
    GROUPED(2, name(in[rank], out[rank], 1, ncclInt, ##__VA_ARGS__, comms[rank], NULL, rank ? c : NULL)); \
    CHECK(out[1][0] == first && out[1][1] == second)
    GIVES(ncclAllReduceConfig, 11, 0, ncclSum);
    GIVES(ncclReduceConfig, 1, 0, ncclMin, 1);
    GIVES(ncclBroadcastConfig, 1, 0, 0);
    GIVES(ncclAllGatherConfig, 1, 10);
    GIVES(ncclReduceScatterConfig, 22, 0, ncclSum);
    GIVES(ncclAlltoAllConfig, 2, 20);
    GIVES(ncclGatherConfig, 1, 10, 1);
    GIVES(pncclScatterConfig, 2, 0, 0);
    config.launchCompletionEvent = (cudaEvent_t)in;
    FAILS(ncclAllGatherConfig(in, out, 1, ncclInt, comms[0], NULL, c), ncclInvalidUsage, "launchCompletionEvent");
    config.magic = 0;
    FAILS(ncclAllGatherConfig(in, out, 1, ncclInt, comms[0], NULL, c), ncclInvalidArgument, "INITIALIZER");
    destroy(comms, 2);
}

/* The group's all-reduce is never launched, so its peer must be told. */
static void failed_init_in_a_group(void) {
    ncclComm_t comms[2], first, second;
    ncclUniqueId id;
    int value = 1;
    OK(ncclCommInitAll(comms, 2, NULL));
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    OK(ncclCommInitRank(&first, 2, id, 0));
    OK(ncclCommInitRank(&second, 3, id, 1));
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comms[0], NULL));
    CHECK(ncclGroupEnd() != ncclSuccess);
    FAILS(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comms[1], NULL), ncclRemoteError, "its group failed");
    EACH(rank, 2) OK(ncclCommAbort(comms[rank]));
    OK(ncclCommAbort(first));
    OK(ncclCommAbort(second));
}

static void split_revoke_and_shrink(void) {
    ncclComm_t comms[RANKS], children[RANKS];
    int excluded[] = {0}, number;
    OK(ncclCommInitAll(comms, RANKS, NULL));
    GROUPED(RANKS, ncclCommSplit(comms[rank], rank / 2, 0, &children[rank], NULL));
    sums(children, 2);
    sums(children + 2, 1);
    destroy(children, RANKS);

    FAILS(ncclCommShrink(comms[1], excluded, 0, children, NULL, 0), ncclInvalidArgument, "excluded");
    FAILS(ncclCommShrink(comms[0], excluded, 1, children, NULL, 0), ncclInvalidArgument, "excluded");
    GROUPED(2, ncclCommShrink(comms[rank + 1], excluded, 1, &children[rank], NULL, NCCL_SHRINK_DEFAULT));
    CHECK(ncclCommUserRank(children[1], &number) == ncclSuccess && number == 1);
    sums(children, 2);
    destroy(children, 2);
    sums(comms, RANKS);

    EACH(rank, RANKS) OK(ncclCommRevoke(comms[rank], NCCL_REVOKE_DEFAULT));
    EACH(rank, RANKS) OK(state_of(comms[rank]));
    FAILS(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comms[0], NULL), ncclInvalidUsage, "revoked");
    FAILS(ncclCommFinalize(comms[0]), ncclInvalidArgument, "revoked");
    GROUPED(RANKS, ncclCommSplit(comms[rank], 0, 0, &children[rank], NULL));
    sums(children, RANKS);
    destroy(children, RANKS);
    GROUPED(2, ncclCommShrink(comms[rank + 1], excluded, 1, &children[rank], NULL, NCCL_SHRINK_DEFAULT));
    sums(children, 2);
    destroy(children, 2);
    destroy(comms, RANKS);
}

static void grow(void) {
    ncclComm_t comms[2], grown[RANKS];
    ncclUniqueId id;
    int number;
    OK(ncclCommInitAll(comms, 2, NULL));
    OK(ncclCommGetUniqueId(comms[1], &id));
    FAILS(ncclCommGrow(comms[0], 2, &id, -1, grown, NULL), ncclInvalidArgument, "more than 2");
    FAILS(ncclCommGrow(comms[0], RANKS, &id, 0, grown, NULL), ncclInvalidArgument, "expected -1");
    FAILS(ncclCommGrow(NULL, RANKS, NULL, 2, grown, NULL), ncclInvalidArgument, "needs one");
    GROUPED(RANKS, ncclCommGrow(rank < 2 ? comms[rank] : NULL, RANKS, rank ? &id : NULL, rank < 2 ? -1 : rank,
                                &grown[rank], NULL));
    EACH(rank, RANKS) CHECK(ncclCommUserRank(grown[rank], &number) == ncclSuccess && number == rank);
    sums(grown, RANKS);
    sums(comms, 2);
    destroy(grown, RANKS);

    /* As in NVIDIA's guide, no old rank gives the id. The new handles are polled, and the parent stays free. */
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    OK(ncclCommGetUniqueId(comms[1], &id));
    EACH(rank, 2) {
        CHECK(ncclCommGrow(comms[rank], RANKS, NULL, -1, &grown[rank], &config) == ncclInProgress);
        CHECK(grown[rank] && state_of(grown[rank]) == ncclInProgress);
    }
    sums(comms, 2);
    CHECK(ncclCommGrow(NULL, RANKS, &id, 2, &grown[2], &config) == ncclInProgress);
    EACH(rank, RANKS) OK(settled(ncclSuccess, grown[rank]));
    sums(grown, RANKS);
    destroy(grown, RANKS);

    /* That id is spent. */
    OK(ncclGroupStart());
    EACH(rank, 2) OK(ncclCommGrow(comms[rank], RANKS, NULL, -1, &grown[rank], NULL));
    FAILS(ncclGroupEnd(), ncclInvalidArgument, "ncclCommGetUniqueId");
    EACH(rank, 2) OK(ncclCommAbort(grown[rank]));

    OK(ncclCommRevoke(NULL, NCCL_REVOKE_DEFAULT));
    EACH(rank, 2) OK(ncclCommRevoke(comms[rank], NCCL_REVOKE_DEFAULT));
    OK(ncclCommGetUniqueId(comms[0], &id));
    GROUPED(RANKS, ncclCommGrow(rank < 2 ? comms[rank] : NULL, RANKS, rank < 2 ? NULL : &id, rank < 2 ? -1 : rank,
                                &grown[rank], NULL));
    destroy(comms, 2);
    sums(grown, RANKS);
    destroy(grown, RANKS);
}

static void memory_and_operators(void) {
    ncclComm_t comms[2];
    ncclRedOp_t op;
    float *buffer, half = 0.5f;
    void *registration;
    OK(ncclCommInitAll(&comms[0], 1, NULL));
    OK(ncclCommInitAll(&comms[1], 1, NULL));
    OK(ncclMemAlloc((void **)&buffer, 4096));
    OK(ncclCommRegister(comms[0], buffer, 4096, &registration));
    OK(ncclRedOpCreatePreMulSum(&op, &half, ncclFloat, ncclScalarHostImmediate, comms[0]));
    half = 0, *buffer = 5;
    OK(ncclAllReduce(buffer, buffer, 1, ncclFloat, op, comms[0], NULL));
    CHECK(*buffer == 2.5f);
    FAILS(ncclAllReduce(buffer, buffer, 1, ncclInt, op, comms[0], NULL), ncclInvalidArgument, "made for f32");
    FAILS(ncclAllReduce(buffer, buffer, 1, ncclFloat, op, comms[1], NULL), ncclInvalidArgument, "operator");
    FAILS(ncclRedOpDestroy(ncclSum, comms[0]), ncclInvalidArgument, "operator");
    OK(ncclRedOpDestroy(op, comms[0]));
    FAILS(ncclRedOpDestroy(op, comms[0]), ncclInvalidArgument, "operator");
    OK(ncclCommDeregister(comms[0], registration));
    FAILS(ncclCommDeregister(comms[0], registration), ncclInvalidUsage, "registration");
    OK(ncclMemFree(buffer));
    FAILS(ncclMemFree(buffer), ncclInvalidArgument, "ncclMemAlloc");
    OK(ncclMemFree(NULL));
    FAILS(ncclMemAlloc((void **)&buffer, (size_t)-1), ncclSystemError, "cannot allocate");
    destroy(comms, 2);
}

int main(void) {
    every_way_to_init();
    groups();
    configs();
    non_blocking();
    calls_with_a_config();
    failed_init_in_a_group();
    split_revoke_and_shrink();
    grow();
    memory_and_operators();
    puts("ok");
    return 0;
}
