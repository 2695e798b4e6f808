/* The operators of nccl_stub.h, on host buffers. */
#include "check.h"
#include <nccl_stub.h>

enum { RANKS = 3, COUNT = 100003 };

#define EACH(rank) for (int rank = 0; rank < RANKS; rank++)

static ncclComm_t comms[RANKS];

static void bitwise(void) {
    ncclRedOp_t ops[] = {ncclStubBitAnd, ncclStubBitOr, ncclStubBitXor};
    unsigned char expected[] = {0x80, 0x87, 0x86}, values[RANKS];
    float real = 1;
    for (int index = 0; index < 3; index++) {
        OK(ncclGroupStart());
        EACH(rank) {
            values[rank] = 0x80 | 1 << rank | (rank == 2);
            OK(ncclAllReduce(&values[rank], &values[rank], 1, ncclUint8, ops[index], comms[rank], NULL));
        }
        OK(ncclGroupEnd());
        EACH(rank) CHECK(values[rank] == expected[index]);
    }
    FAILS(ncclAllReduce(&real, &real, 1, ncclFloat, ncclStubBitOr, comms[0], NULL), ncclInvalidArgument, "integers");
}

/* Decimal digits, joined in order. Its size is no power of two. */
typedef struct {
    int64_t digits, scale, index;
} number;

static void append(void *total, const void *next, size_t count, void *context) {
    number *left = total;
    const number *right = next;
    CHECK(context == comms && (uintptr_t)total % 8 == 0 && (uintptr_t)next % 8 == 0);
    for (size_t i = 0; i < count; i++) {
        CHECK(left[i].index == right[i].index);
        left[i].digits = left[i].digits * right[i].scale + right[i].digits;
        left[i].scale *= right[i].scale;
    }
}

static void custom(size_t count) {
    static number numbers[RANKS][COUNT];
    ncclRedOp_t op;
    OK(ncclGroupStart());
    EACH(rank) {
        for (size_t i = 0; i < count; i++) numbers[rank][i] = (number){rank + 1, 10, (int64_t)i};
        OK(ncclStubRedOpCreate(&op, append, comms, sizeof(number), comms[rank]));
        OK(ncclAllReduce(numbers[rank], numbers[rank], 3 * count, ncclInt64, op, comms[rank], NULL));
        OK(ncclRedOpDestroy(op, comms[rank]));
    }
    OK(ncclGroupEnd());
    EACH(rank) for (size_t i = 0; i < count; i++) CHECK(numbers[rank][i].digits == 123);

    OK(ncclStubRedOpCreate(&op, append, comms, sizeof(number), comms[0]));
    FAILS(ncclAllReduce(numbers, numbers, 25, ncclUint8, op, comms[0], NULL), ncclInvalidArgument, "whole elements");
    FAILS(ncclStubRedOpCreate(&op, NULL, NULL, 1, comms[0]), ncclInvalidArgument, "null");
    FAILS(ncclStubRedOpCreate(&op, append, NULL, 0, comms[0]), ncclInvalidArgument, "element size");
}

int main(void) {
    int local_rank;
    setenv("NCCL_STUB_RANK", "2", 1);
    setenv("NCCL_STUB_RANKS", "3", 1);
    setenv("NCCL_STUB_JOB", "0123456789abcdef0123456789abcdef", 1);
    CHECK(ncclStubLocalRank(&local_rank) == ncclSuccess && local_rank == 2);
    OK(ncclCommInitAll(comms, RANKS, NULL));
    bitwise();
    custom(1);
    custom(COUNT);
    EACH(rank) OK(ncclCommDestroy(comms[rank]));
    puts("ok");
    return 0;
}
