/* Ranks that are processes on one GPU. With ONE_HOST set they admit to sharing it, which NVIDIA's library refuses. */
#include <nccl_stub.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MOST_RANKS = 3, MOST_IDS = 32 };

static struct {
    ncclUniqueId ids[MOST_IDS];
    _Atomic int meetings[MOST_RANKS];
} *board;
static int rank, ids_used;

/* Forks, and gives every process but the first its rank. The first returns once they have ended, with how many were
 * killed. */
static inline int start_ranks(int ranks) {
    int status, killed = 0;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (rank = 0; rank < ranks; rank++) {
        if (fork() != 0) continue;
        char host[32];
        snprintf(host, sizeof host, "rank-%d", rank);
        if (!getenv("ONE_HOST")) setenv("NCCL_HOSTID", host, 1);
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        alarm(100);
        return -1;
    }
    while (wait(&status) > 0) {
        killed += WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
        CHECK(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    }
    return killed;
}

/* Returns when the first `ranks` have all come here. */
static inline void meet(int ranks) {
    int number = ++board->meetings[rank];
    for (int peer = 0; peer < ranks; peer++)
        while (board->meetings[peer] < number) usleep(200);
}

static inline ncclComm_t join(int ranks, int blocking) {
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    if (rank == 0) OK(ncclGetUniqueId(&board->ids[ids_used]));
    meet(ranks);
    ncclResult_t result = ncclCommInitRankConfig(&comm, ranks, board->ids[ids_used++], rank, &config);
    OK(settled(result, comm));
    meet(ranks);
    return comm;
}
