/* Uses only what the drop-in of release 0.1.0 offers. If it fails, mend the library and leave this as it is. */
#include <pthread.h>

#include "check.h"

enum { RANKS = 3, COUNT = 20000 };
static ncclUniqueId id;

/* The digest depends on the order of the additions. */
static void float_sums(int rank, ncclComm_t comm) {
    float values[COUNT];
    uint32_t digest = 0, bits;
    for (int index = 0; index < COUNT; index++) values[index] = (index * 7919 + rank * 104729) % 10007 / 7.0f - 700;
    OK(ncclAllReduce(values, values, COUNT, ncclFloat, ncclSum, comm, NULL));
    for (int index = 0; index < COUNT; index++) {
        memcpy(&bits, &values[index], sizeof bits);
        digest = digest * 31 + bits;
    }
    CHECK(digest == 819890798);
}

static void collectives(int rank, ncclComm_t comm) {
    int one, all[RANKS], previous = (rank + RANKS - 1) % RANKS;
    OK(ncclBroadcast(&rank, &one, 1, ncclInt, 1, comm, NULL));
    CHECK(one == 1);
    OK(ncclReduce(&rank, &one, 1, ncclInt, ncclMax, 0, comm, NULL));
    CHECK(rank != 0 || one == 2);
    OK(ncclAllGather(&rank, all, 1, ncclInt, comm, NULL));
    CHECK(all[0] == 0 && all[1] == 1 && all[2] == 2);
    OK(ncclReduceScatter(all, &one, 1, ncclInt, ncclSum, comm, NULL));
    CHECK(one == RANKS * rank);
    OK(ncclGroupStart());
    OK(ncclSend(&rank, 1, ncclInt, (rank + 1) % RANKS, comm, NULL));
    OK(ncclRecv(&one, 1, ncclInt, previous, comm, NULL));
    OK(ncclGroupEnd());
    CHECK(one == previous);
}

static void *be_a_rank(void *number) {
    int rank = (int)(intptr_t)number, ranks;
    ncclComm_t comm, part;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    OK(ncclCommInitRankConfig(&comm, RANKS, id, rank, &config));
    float_sums(rank, comm);
    collectives(rank, comm);
    OK(ncclCommSplit(comm, rank % 2, 0, &part, NULL));
    OK(ncclCommCount(part, &ranks));
    CHECK(ranks == 2 - rank % 2);
    CHECK(ncclBroadcast(&rank, &rank, 1, ncclInt, RANKS, part, NULL) == ncclInvalidArgument);
    OK(ncclCommAbort(part));
    OK(ncclCommFinalize(comm));
    OK(ncclCommDestroy(comm));
    return NULL;
}

int main(void) {
    pthread_t threads[RANKS];
    OK(ncclGetUniqueId(&id));
    for (intptr_t rank = 0; rank < RANKS; rank++) CHECK(!pthread_create(&threads[rank], NULL, be_a_rank, (void *)rank));
    for (int rank = 0; rank < RANKS; rank++) CHECK(!pthread_join(threads[rank], NULL));
    puts("ok");
}
