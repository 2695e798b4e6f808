/* Assertions and waits for the C tests. */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                                                         \
    do {                                                                                                         \
        if (!(condition)) {                                                                                      \
            fprintf(stderr, "%s:%d: not %s\nlast error: %s\n", __FILE__, __LINE__, #condition,                   \
                    ncclGetLastError(NULL));                                                                     \
            _exit(1);                                                                                            \
        }                                                                                                        \
    } while (0)

#define OK(call) CHECK((call) == ncclSuccess)
#define SAYS(words) CHECK(strstr(ncclGetLastError(NULL), words))

/* The call fails with `code`, and the last error has `words` in it. */
#define FAILS(call, code, words) \
    do {                         \
        CHECK((call) == code);   \
        SAYS(words);             \
    } while (0)

static inline ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state;
    OK(ncclCommGetAsyncError(comm, &state));
    return state;
}

/* How a call that returned `result` ends. */
static inline ncclResult_t settled(ncclResult_t result, ncclComm_t comm) {
    if (result != ncclSuccess && result != ncclInProgress) return result;
    while ((result = state_of(comm)) == ncclInProgress) usleep(50);
    return result;
}
