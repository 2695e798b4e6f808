/* What nccl-stub's libnccl.so.2 offers beyond NCCL's interface. NVIDIA's library has none of it.
 *
 * It goes with either nccl.h, ours or NVIDIA's. Errors come as NCCL's do, with their message in ncclGetLastError.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef NCCL_STUB_H_
#define NCCL_STUB_H_

#include <nccl.h>

#ifdef __cplusplus
extern "C" {
#endif

/* This process's rank among those that its launcher started on this host, or 0 if no launcher says.
 * It is the usual choice of CUDA device. */
ncclResult_t ncclStubLocalRank(int *rank);

/* Joins the job that a launcher started: nccl-stub run, mpirun, torchrun, srun and others. With no launcher, it makes a
 * world of one. Otherwise it is like ncclCommInitRankConfig: choose the device first, and the config may be null. */
ncclResult_t ncclStubCommInitFromEnv(ncclComm_t *comm, ncclConfig_t *config);

typedef enum { ncclStubBackendCpu, ncclStubBackendNccl } ncclStubBackend_t;

/* What carries the communicator's device buffers, which is the same on every rank. If `reason` is not null, it is given
 * one line that says why, which lasts as long as the communicator. */
ncclResult_t ncclStubCommBackend(ncclComm_t comm, ncclStubBackend_t *backend, const char **reason);

/* The rank at fault for the error that ncclCommGetAsyncError reports, or -1 if there is no error or no such rank.
 * Of two ranks that disagree, it is the higher. */
ncclResult_t ncclStubCommFaultyRank(ncclComm_t comm, int *rank);

/* After a failure, makes a communicator of the ranks that call this, in their old order. A rank that has died or was
 * named by a timeout is left out at once. Otherwise it is like ncclCommShrink with NCCL_SHRINK_ABORT.
 * The survivors may be one collective apart, so their first task is to agree on where to resume. */
ncclResult_t ncclStubCommShrink(ncclComm_t comm, ncclComm_t *survivors, ncclConfig_t *config);

/* Operators for integers, on host or device buffers. */
#define ncclStubBitAnd ((ncclRedOp_t)0x100)
#define ncclStubBitOr ((ncclRedOp_t)0x101)
#define ncclStubBitXor ((ncclRedOp_t)0x102)

/* Folds `count` elements of `next` into `total`, both in host memory. It is called on parts of the buffers, and must be
 * associative. `total` always comes from lower ranks than `next`. It must not throw, or use the communicator. */
typedef void (*ncclStubReducer_t)(void *total, const void *next, size_t count, void *context);

/* Makes an operator for host buffers whose elements have `element_size` bytes. A call's count and type then only say how
 * long its buffers are, which must be whole elements. ncclRedOpDestroy frees the operator. */
ncclResult_t ncclStubRedOpCreate(ncclRedOp_t *op, ncclStubReducer_t reducer, void *context, size_t element_size,
    ncclComm_t comm);

#ifdef __cplusplus
}
#endif
#endif
