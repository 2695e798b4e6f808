/* Times NVIDIA's library in its non-blocking mode, directly and through the drop-in, in turns within one process.
 *
 * Usage: overhead NVIDIAS_LIBRARY RANKS. With one rank it times the call, and with more, the call and the wait for it. */
#include "check.h"
#include "driver.h"
#include "ranks.h"
#include <time.h>

enum { ROUNDS = 41, LONGEST = 64 << 20 };

struct library {
    __typeof__(ncclAllReduce) *all_reduce;
    __typeof__(ncclCommGetAsyncError) *get_state;
    ncclComm_t comm;
    double times[ROUNDS];
};

static int ranks;
static cudaStream_t stream;
static char *data;

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void await(struct library *library, ncclResult_t state) {
    while (state == ncclInProgress) OK(library->get_state(library->comm, &state));
    OK(state);
}

static double timed(struct library *library, size_t bytes, int in_place) {
    int calls = ranks == 1 ? 50 : 1;
    meet(ranks);
    double began = microseconds();
    for (int call = 0; call < calls; call++) {
        char *result = in_place ? data : data + LONGEST;
        await(library, library->all_reduce(data, result, bytes / 4, ncclFloat, ncclSum, library->comm, stream));
    }
    double returned = microseconds();
    CUDA(cuStreamSynchronize, stream);
    return ((ranks == 1 ? returned : microseconds()) - began) / calls;
}

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static struct library nvidias(const char *path) {
    void *handle = dlopen(path, RTLD_NOW);
    CHECK(handle);
    struct library library = {dlsym(handle, "ncclAllReduce"), dlsym(handle, "ncclCommGetAsyncError")};
    __typeof__(ncclGetUniqueId) *get_id = dlsym(handle, "ncclGetUniqueId");
    __typeof__(ncclCommInitRankConfig) *init = dlsym(handle, "ncclCommInitRankConfig");
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (rank == 0) OK(get_id(&board->ids[ids_used]));
    meet(ranks);
    await(&library, init(&library.comm, ranks, board->ids[ids_used++], rank, &config));
    return library;
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    ranks = atoi(arguments[2]);
    CHECK(ranks >= 1 && ranks <= MOST_RANKS);
    setenv("NCCL_STUB_BACKEND", "nccl", 1);
    setenv("NCCL_STUB_LIBRARY", arguments[1], 1);
    if (start_ranks(ranks) >= 0) return 0;
    stream = start_cuda();
    CUDA(cuMemAlloc_v2, &data, 2L * LONGEST);
    /* The drop-in comes first, and so has bound NVIDIA's library to itself before that is called directly. */
    struct library libraries[2] = {{ncclAllReduce, ncclCommGetAsyncError, join(ranks, 0)}};
    libraries[1] = nvidias(arguments[1]);

    size_t sizes[] = {8, 1 << 20, 16 << 20, LONGEST};
    for (int size = 0; size < 4; size++) {
        for (int in_place = 0; in_place < (ranks == 1 ? 2 : 1); in_place++) {
            for (int round = -3; round < ROUNDS; round++) {
                for (int turn = 0; turn < 2; turn++) {
                    struct library *library = &libraries[(turn + round) & 1];
                    library->times[round < 0 ? 0 : round] = timed(library, sizes[size], in_place);
                }
            }
            for (int index = 0; index < 2; index++) qsort(libraries[index].times, ROUNDS, sizeof(double), ascending);
            double ours = libraries[0].times[ROUNDS / 2], theirs = libraries[1].times[ROUNDS / 2];
            if (rank == 0)
                printf("%d ranks, %9zu bytes%s: NVIDIA's %.1f us, through the drop-in %.1f us: %+.1f us, %+.1f%%\n", ranks,
                       sizes[size], in_place ? " in place" : "", theirs, ours, ours - theirs, 100 * (ours / theirs - 1));
        }
    }
    fflush(stdout);
    meet(ranks);
    _exit(0);
}
