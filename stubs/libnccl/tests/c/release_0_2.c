/* Uses what the drop-in of release 0.2.0 added to that of 0.1.0: windows, and growing a communicator. If this program
 * fails, mend the library and leave the program as it is. */
#include <pthread.h>

#include "check.h"

enum { RANKS = 5, COUNT = 20000 };
static ncclUniqueId first_id, grow_id;
static pthread_barrier_t grow_id_is_made;

/* The digest depends on the order of the additions. */
static void float_sums(int rank, ncclComm_t comm, float *values) {
    uint32_t digest = 0, bits;
    for (int index = 0; index < COUNT; index++) values[index] = (index * 7919 + rank * 104729) % 10007 / 7.0f - 700;
    OK(ncclAllReduce(values, values, COUNT, ncclFloat, ncclSum, comm, NULL));
    for (int index = 0; index < COUNT; index++) {
        memcpy(&bits, &values[index], sizeof bits);
        digest = digest * 31 + bits;
    }
    CHECK(digest == 1442117284u);
}

/* Memory from ncclMemAlloc becomes a shared buffer. Other memory takes the ordinary path, with the same bits. */
static void windows(int rank, ncclComm_t comm) {
    float ordinary[COUNT];
    void *shared;
    ncclWindow_t shared_window, ordinary_window;
    OK(ncclMemAlloc(&shared, sizeof ordinary));
    OK(ncclCommWindowRegister(comm, shared, sizeof ordinary, &shared_window, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclCommWindowRegister(comm, ordinary, sizeof ordinary, &ordinary_window, NCCL_WIN_DEFAULT));
    float_sums(rank, comm, shared);
    float_sums(rank, comm, ordinary);
    float_sums(rank, comm, rank == 1 ? ordinary : shared);
    OK(ncclCommWindowDeregister(comm, ordinary_window));
    OK(ncclCommWindowDeregister(comm, shared_window));
    OK(ncclMemFree(shared));
}

/* The others shrink the last rank away, and then admit it again as a newcomer. */
static ncclComm_t replace_the_last_rank(int rank, ncclComm_t comm) {
    int last = RANKS - 1;
    ncclComm_t survivors, grown;
    if (rank == last) {
        pthread_barrier_wait(&grow_id_is_made);
        OK(ncclCommGrow(NULL, RANKS, &grow_id, last, &grown, NULL));
        return grown;
    }
    OK(ncclCommShrink(comm, &last, 1, &survivors, NULL, NCCL_SHRINK_DEFAULT));
    if (rank == 0) OK(ncclCommGetUniqueId(survivors, &grow_id));
    pthread_barrier_wait(&grow_id_is_made);
    OK(ncclCommGrow(survivors, RANKS, rank == 0 ? &grow_id : NULL, -1, &grown, NULL));
    OK(ncclCommDestroy(survivors));
    return grown;
}

static void *be_a_rank(void *number) {
    int rank = (int)(intptr_t)number, new_rank;
    float values[COUNT];
    ncclComm_t comm;
    OK(ncclCommInitRank(&comm, RANKS, first_id, rank));
    windows(rank, comm);
    ncclComm_t grown = replace_the_last_rank(rank, comm);
    OK(ncclCommUserRank(grown, &new_rank));
    CHECK(new_rank == rank);
    float_sums(rank, grown, values);
    OK(ncclCommDestroy(grown));
    OK(ncclCommDestroy(comm));
    return NULL;
}

int main(void) {
    pthread_t threads[RANKS];
    OK(ncclGetUniqueId(&first_id));
    CHECK(!pthread_barrier_init(&grow_id_is_made, NULL, RANKS));
    for (intptr_t rank = 0; rank < RANKS; rank++) CHECK(!pthread_create(&threads[rank], NULL, be_a_rank, (void *)rank));
    for (int rank = 0; rank < RANKS; rank++) CHECK(!pthread_join(threads[rank], NULL));
    puts("ok");
}
