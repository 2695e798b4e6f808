/* Windows on host memory: shared where they can be, and never an error where they cannot. */
#include <sys/wait.h>

#include "check.h"

enum { RANKS = 3, COUNT = 50000, BYTES = COUNT * sizeof(int) };

static void sum(ncclComm_t comm, int rank, int *buffer) {
    for (int i = 0; i < COUNT; i++) buffer[i] = i + rank;
    OK(settled(ncclAllReduce(buffer, buffer, COUNT, ncclInt, ncclSum, comm, NULL), comm));
    for (int i = 0; i < COUNT; i++) CHECK(buffer[i] == RANKS * i + RANKS * (RANKS - 1) / 2);
}

/* Whether the memory is in a mapping that other processes can have too. */
static int is_shared(void *buffer) {
    char line[512], kind = 0, found = 0;
    unsigned long start, end;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx %*c%*c%*c%c", &start, &end, &kind) == 3 && start <= (unsigned long)buffer &&
            (unsigned long)buffer < end)
            found = kind;
    fclose(maps);
    return found == 's';
}

static void run(ncclUniqueId id, int rank, int *inherited) {
    ncclComm_t comm, child;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclWindow_t window, second, plain;
    config.blocking = rank != 1;
    ncclResult_t result = ncclCommInitRankConfig(&comm, RANKS, id, rank, &config);
    OK(settled(result, comm));

    /* Memory from before the fork is each process's own, and registering keeps what it holds. */
    inherited[COUNT] = rank;
    OK(settled(ncclCommWindowRegister(comm, inherited, 2 * BYTES, &window, NCCL_WIN_COLL_SYMMETRIC), comm));
    CHECK(is_shared(inherited) && inherited[COUNT] == rank);
    sum(comm, rank, inherited);
    sum(comm, rank, inherited + 1 + rank);

    /* One rank's memory cannot be shared, and then one rank's buffer is in no window. */
    int *own = malloc(BYTES);
    OK(ncclGroupStart());
    OK(ncclCommWindowRegister(comm, rank == 2 ? own : inherited, BYTES, &plain, NCCL_WIN_DEFAULT));
    OK(settled(ncclGroupEnd(), comm));
    sum(comm, rank, rank == 2 ? own : inherited);

    /* The same memory serves two communicators. */
    OK(settled(ncclCommSplit(comm, 0, -rank, &child, NULL), comm));
    OK(settled(ncclCommWindowRegister(child, inherited, BYTES, &second, NCCL_WIN_DEFAULT), child));
    sum(child, rank, inherited);
    sum(comm, rank, inherited);
    OK(ncclCommDestroy(child));

    OK(ncclCommWindowDeregister(comm, plain));
    if (rank == 0) OK(ncclCommWindowDeregister(comm, window));
    sum(comm, rank, inherited);
    FAILS(ncclCommWindowDeregister(comm, plain), ncclInvalidArgument, "no such window");
    FAILS(ncclCommWindowRegister(comm, own, BYTES, NULL, 0), ncclInvalidArgument, "null");
    OK(ncclCommDestroy(comm));
    inherited[0] = 1;
    OK(ncclMemFree(inherited));
    free(own);
}

int main(void) {
    ncclUniqueId id;
    int *buffer, status;
    alarm(80);
    OK(ncclGetUniqueId(&id));
    OK(ncclMemAlloc((void **)&buffer, 2 * BYTES));
    CHECK(!is_shared(buffer));
    for (int rank = 0; rank < RANKS; rank++)
        if (!fork()) {
            alarm(80);
            run(id, rank, buffer);
            _exit(0);
        }
    while (wait(&status) > 0) CHECK(status == 0);
    puts("ok");
}
