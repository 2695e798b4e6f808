/* A program that any NCCL must pass: NVIDIA's on a GPU, and the drop-in anywhere.
 *
 * Usage: portable host|device RANKS. Each rank is a process, and all use device 0. */
#include "check.h"
#include "driver.h"
#include <sys/mman.h>
#include <sys/wait.h>

enum { LONGEST = 300007, MOST_RANKS = 8 };

static int rank, ranks, on_device;
static ncclComm_t comm;
static cudaStream_t stream;
static int *in, *out, *copy;

#define RUN(call) OK(settled(call, comm))

static int input(int owner, size_t index) { return (owner + 1) * 1000 + (int)(index % 977); }

static int sum(size_t index) { return ranks * (ranks + 1) / 2 * 1000 + ranks * (int)(index % 977); }

static void transfer(void *to, const void *from, size_t bytes) {
    if (!on_device) return (void)memcpy(to, from, bytes);
    if (bytes) CUDA(cuMemcpyAsync, to, from, bytes, stream);
    CUDA(cuStreamSynchronize, stream);
}

/* Gives `in` this rank's input, and spoils `out`. */
static void prepare(size_t count) {
    memset(copy, 0xee, count * ranks * sizeof(int));
    transfer(out, copy, count * ranks * sizeof(int));
    for (size_t i = 0; i < count * ranks; i++) copy[i] = input(rank, i);
    transfer(in, copy, count * ranks * sizeof(int));
}

#define HOLDS(buffer, count, expected)                                \
    do {                                                              \
        transfer(copy, buffer, (count) * sizeof(int));                \
        for (size_t i = 0; i < (count); i++) CHECK(copy[i] == (expected)); \
    } while (0)

static void collectives(size_t count, int in_place) {
    int root = ranks - 1, at_root = rank == root;
    int *whole = in_place ? in : out, *own = in + rank * count;

    prepare(count);
    RUN(ncclAllReduce(in, whole, count, ncclInt, ncclSum, comm, stream));
    HOLDS(whole, count, sum(i));

    prepare(count);
    RUN(ncclReduce(in, at_root ? whole : NULL, count, ncclInt, ncclMax, root, comm, stream));
    if (at_root) HOLDS(whole, count, input(ranks - 1, i));

    prepare(count);
    RUN(in_place ? ncclBcast(in, count, ncclInt, root, comm, stream)
                 : ncclBroadcast(at_root ? in : NULL, out, count, ncclInt, root, comm, stream));
    HOLDS(whole, count, input(root, i));

    prepare(count);
    RUN(ncclAllGather(own, whole, count, ncclInt, comm, stream));
    HOLDS(whole, count * ranks, input(i / count, i));

    prepare(count);
    RUN(ncclReduceScatter(in, in_place ? own : out, count, ncclInt, ncclAvg, comm, stream));
    HOLDS(in_place ? own : out, count, sum(rank * count + i) / ranks);

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
    prepare(count);
    RUN(ncclGather(own, at_root ? whole : NULL, count, ncclInt, root, comm, stream));
    if (at_root) HOLDS(whole, count * ranks, input(i / count, i));

    prepare(count);
    RUN(ncclScatter(at_root ? in : NULL, in_place ? own : out, count, ncclInt, root, comm, stream));
    HOLDS(in_place ? own : out, count, input(root, rank * count + i));

    prepare(count);
    RUN(ncclAlltoAll(in, out, count, ncclInt, comm, stream));
    HOLDS(out, count * ranks, input(i / count, rank * count + i % count));
#endif
}

/* Every rank sends to every rank, itself too, from nested groups. */
static void exchange(size_t count) {
    prepare(count);
    OK(ncclGroupStart());
    for (int peer = 0; peer < ranks; peer++) {
        OK(ncclGroupStart());
        OK(ncclSend(in + peer * count, count, ncclInt, peer, comm, stream));
        OK(ncclRecv(out + peer * count, count, ncclInt, peer, comm, stream));
        OK(ncclGroupEnd());
    }
    RUN(ncclGroupEnd());
    HOLDS(out, count * ranks, input(i / count, rank * count + i % count));
}

static void pre_multiplied_sum(void) {
    int factor = rank == 0 ? 3 : 0;
    for (int on_host = 0; on_host < 2; on_host++) {
        ncclRedOp_t op;
        prepare(100);
        transfer(out + 99, &factor, sizeof factor);
        OK(on_host ? ncclRedOpCreatePreMulSum(&op, &factor, ncclInt, ncclScalarHostImmediate, comm)
                   : ncclRedOpCreatePreMulSum(&op, out + 99, ncclInt, ncclScalarDevice, comm));
        OK(ncclGroupStart());
        OK(ncclAllReduce(in, out, 64, ncclInt, op, comm, stream));
        OK(ncclRedOpDestroy(op, comm));
        RUN(ncclGroupEnd());
        HOLDS(out, 64, 3 * input(0, i));
    }
}

static void finish(ncclComm_t done) {
    OK(settled(ncclCommFinalize(done), done));
    OK(ncclCommDestroy(done));
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 18, 0)
/* Rank 1 stays out, and the rest stand in reverse. */
static void split(void) {
    static ncclComm_t volatile child;
    int size, place;
    child = NULL;
    RUN(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 5, -rank, (ncclComm_t *)&child, NULL));
    if (rank == 1) {
        CHECK(child == NULL);
        return;
    }
    while (!child) usleep(50);
    OK(settled(ncclSuccess, child));
    OK(ncclCommCount(child, &size));
    OK(ncclCommUserRank(child, &place));
    CHECK(size == (ranks > 1 ? ranks - 1 : 1) && place == (rank == 0 ? size - 1 : ranks - 1 - rank));
    prepare(10);
    OK(settled(ncclBroadcast(in, out, 10, ncclInt, size - 1, child, stream), child));
    HOLDS(out, 10, input(0, i));
    finish(child);
}
#endif

static void run(const ncclUniqueId *id, int blocking) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    int number;
    config.blocking = blocking;
    ncclResult_t result = ncclCommInitRankConfig(&comm, ranks, *id, rank, &config);
    RUN(result);
    CHECK(ncclCommCount(comm, &number) == ncclSuccess && number == ranks);
    CHECK(ncclCommUserRank(comm, &number) == ncclSuccess && number == rank);
    CHECK(ncclCommCuDevice(comm, &number) == ncclSuccess && number == 0);

    size_t counts[] = {0, 1, 1021, LONGEST};
    for (int i = 0; i < 4; i++) {
        collectives(counts[i], 0);
        collectives(counts[i], 1);
        exchange(counts[i]);
    }
    pre_multiplied_sum();
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 18, 0)
    split();
#endif
    if (blocking) {
        CHECK(ncclAllReduce(in, out, 1, (ncclDataType_t)99, ncclSum, comm, stream) == ncclInvalidArgument);
        CHECK(ncclBroadcast(in, out, 1, ncclInt, ranks, comm, stream) == ncclInvalidArgument);
        CHECK(ncclGroupEnd() == ncclInvalidUsage);
        collectives(3, 0);
    }
    finish(comm);
}

struct board {
    ncclUniqueId ids[2];
    _Atomic int is_ready;
};

static void be_rank(struct board *board) {
    size_t bytes = (size_t)LONGEST * ranks * sizeof(int);
    char host[32];
    alarm(80);
    /* NVIDIA's library lets ranks share a GPU only if it takes them for separate hosts. */
    snprintf(host, sizeof host, "rank-%d", rank);
    setenv("NCCL_HOSTID", host, 1);
    copy = malloc(bytes);
    if (on_device) {
        stream = start_cuda();
        CUDA(cuMemAlloc_v2, &in, bytes);
        CUDA(cuMemAlloc_v2, &out, bytes);
    } else {
        in = malloc(bytes), out = malloc(bytes);
    }
    if (rank == 0) {
        OK(ncclGetUniqueId(&board->ids[0]));
        OK(ncclGetUniqueId(&board->ids[1]));
        board->is_ready = 1;
    }
    while (!board->is_ready) usleep(1000);
    run(&board->ids[0], 0);
    run(&board->ids[1], 1);
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    on_device = strcmp(arguments[1], "device") == 0;
    ranks = atoi(arguments[2]);
    CHECK(ranks >= 1 && ranks <= MOST_RANKS);
    struct board *board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (rank = 0; rank < ranks; rank++) {
        if (fork() == 0) {
            be_rank(board);
            return 0;
        }
    }
    int status, failed = 0, version;
    while (wait(&status) > 0) failed |= status;
    OK(ncclGetVersion(&version));
    printf("header %d, library %d, %d ranks, %s buffers: %s\n", NCCL_VERSION_CODE, version, ranks, arguments[1],
           failed ? "FAILED" : "ok");
    return failed != 0;
}
