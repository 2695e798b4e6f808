// One step of a boosting trainer: each rank holds some rows, and all come to the same best split.
//
//     cmake -S . -B build -DCMAKE_PREFIX_PATH=FOLDER && cmake --build build
//     nccl-stub run -n 3 -- build/best_split
#include <nccl_stub.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr int ROWS = 1200, FEATURES = 6, BINS = 8;

struct Split {
    std::int64_t gain;
    std::int32_t feature, bin;
};

static ncclComm_t comm;

static void check(ncclResult_t result) {
    if (result == ncclSuccess) return;
    std::fprintf(stderr, "%s\n", ncclGetLastError(comm));
    std::exit(1);
}

static void keep_best(void *total, const void *next, size_t count, void *) {
    auto *best = static_cast<Split *>(total);
    auto *other = static_cast<const Split *>(next);
    for (size_t index = 0; index < count; index++)
        if (other[index].gain > best[index].gain) best[index] = other[index];
}

static int bin_of(int row, int feature) { return (row >> feature) % BINS; }

int main() {
    int rank, ranks;
    check(ncclStubCommInitFromEnv(&comm, nullptr));
    check(ncclCommUserRank(comm, &rank));
    check(ncclCommCount(comm, &ranks));

    // These buffers are on the host. On a GPU the same calls take device buffers and a stream.
    std::vector<std::int64_t> histogram(FEATURES * BINS);
    for (int row = rank; row < ROWS; row += ranks) {
        int gradient = bin_of(row, 4) <= 2 ? 5 : -3;
        for (int feature = 0; feature < FEATURES; feature++) histogram[feature * BINS + bin_of(row, feature)] += gradient;
    }
    check(ncclAllReduce(histogram.data(), histogram.data(), histogram.size(), ncclInt64, ncclSum, comm, nullptr));

    // Each rank searches its share of the features.
    Split best{-1, -1, -1};
    for (int feature = rank; feature < FEATURES; feature += ranks) {
        std::int64_t left = 0;
        for (int bin = 0; bin < BINS; bin++) {
            left += histogram[feature * BINS + bin];
            if (left * left > best.gain) best = {left * left, feature, bin};
        }
    }
    ncclRedOp_t best_of;
    check(ncclStubRedOpCreate(&best_of, keep_best, nullptr, sizeof best, comm));
    check(ncclAllReduce(&best, &best, sizeof best, ncclUint8, best_of, comm, nullptr));

    ncclStubBackend_t backend;
    const char *reason;
    check(ncclStubCommBackend(comm, &backend, &reason));
    if (rank == 0) std::printf("%d ranks (%s) split feature %d at bin %d\n", ranks, reason, best.feature, best.bin);
    check(ncclCommDestroy(comm));
}
