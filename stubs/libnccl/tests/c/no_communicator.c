/* The calls that name no communicator reach NVIDIA's library, which needs no GPU for them. Built with its header. */
#include "check.h"
#include <sys/wait.h>

int ncclLLA2ACalcSlots(int elements, int element_size);

/* Joins as `rank` of 2, after asking for encryption or not. */
static ncclResult_t join(int rank, int encrypts, int channel[2]) {
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    ncclUniqueId id;
    ncclComm_t comm;
    config.mode = NCCL_ENCRYPTION_MODE_PSK;
    config.psk = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
    if (encrypts) OK(ncclSetEncryption(&config));
    if (rank == 0) {
        OK(ncclGetUniqueId(&id));
        CHECK(write(channel[1], &id, sizeof id) == sizeof id);
    } else {
        CHECK(read(channel[0], &id, sizeof id) == sizeof id);
    }
    return ncclCommInitRank(&comm, 2, id, rank);
}

/* The ranks have fallen back, so their engine must be the one that encrypts. */
static void encryption(int second_encrypts) {
    int channel[2], status;
    CHECK(pipe(channel) == 0);
    for (int rank = 0; rank < 2; rank++) {
        if (fork() != 0) continue;
        alarm(60);
        setenv("NCCL_STUB_TIMEOUT", second_encrypts ? "50" : "2", 1);
        ncclResult_t result = join(rank, rank == 0 || second_encrypts, channel);
        CHECK((result == ncclSuccess) == second_encrypts);
        if (rank == 1 && !second_encrypts) SAYS("ENCRYPT");
        _exit(0);
    }
    while (wait(&status) > 0) CHECK(status == 0);
}

int main(void) {
    const char *value;
    int length;
    encryption(1);
    encryption(0);
    CHECK(ncclLLA2ACalcSlots(100, 16) == 200);
    OK(ncclParamGetParameter("NCCL_DEBUG", &value, &length));
    FAILS(ncclParamGetParameter("NO_SUCH_KEY", &value, &length), ncclInvalidArgument, "NCCL failed");
    setenv("NCCL_STUB_BACKEND", "cpu", 1);
    FAILS(ncclParamGetParameter("NCCL_DEBUG", &value, &length), ncclInvalidUsage, "the backend is set to cpu");
    puts("ok");
    return 0;
}
