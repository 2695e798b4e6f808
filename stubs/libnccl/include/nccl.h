/* NCCL's C interface, as nccl-stub's drop-in libnccl.so.2 offers it.
 *
 * Buffers may be host or CUDA memory. With host buffers, pass a null stream.
 * The parts between "generated" lines come from the library's own listing of its entry points. To renew them:
 *     NCCL_STUB_BLESS=1 cargo test -p nccl-stub-dropin header
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* Programs written for NCCL expect its header to bring in CUDA's. Without a toolkit, two handle types are enough. */
#ifdef __has_include
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#endif
#endif
#ifndef CUDART_VERSION
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Only the drop-in has this symbol. It holds nccl-stub's own version. */
extern const char nccl_stub_drop_in[];

/* generated: version */
#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 7
#define NCCL_VERSION_CODE 23207
/* end of generated */
#define NCCL_SUFFIX ""
#define NCCL_VERSION(major, minor, patch) \
    ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))

/* Handles */

typedef struct ncclComm *ncclComm_t;
#define NCCL_COMM_NULL NULL

typedef struct ncclWindow_vidmem *ncclWindow_t;
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

/* Numbers */

typedef enum {
    ncclSuccess, ncclUnhandledCudaError, ncclSystemError, ncclInternalError, ncclInvalidArgument, ncclInvalidUsage,
    ncclRemoteError, ncclInProgress, ncclTimeout, ncclNumResults
} ncclResult_t;

typedef enum {
    ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64, ncclFloat16, ncclFloat32, ncclFloat64,
    ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2, ncclNumTypes,
    ncclChar = ncclInt8, ncclInt = ncclInt32, ncclHalf = ncclFloat16, ncclFloat = ncclFloat32, ncclDouble = ncclFloat64
} ncclDataType_t;

/* Values from ncclNumOps up are pre-multiplied sums. */
typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps, ncclMaxRedOp = INT_MAX } ncclRedOp_t;

typedef enum { ncclScalarDevice, ncclScalarHostImmediate } ncclScalarResidence_t;

#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

/* Settings. Start each from its initializer. On the CPU backend only `blocking` has an effect. */

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL

typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cgaClusterSize, minCTAs, maxCTAs;
    const char *netName;
    int splitShare, trafficClass;
    const char *commName;
    int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched, graphUsageMode;
    int numRmaCtx, maxP2pPeers, graphStreamOrdering, launchOrderImplicit, numRmaSig, rmaEagerInit, hostCftMode;
    int nvlsHostMode;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                                      \
    {sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, INT_MIN,     \
     INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,        \
     INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN}

typedef struct {
    size_t size;
    unsigned magic, version;
    struct ncclConfigExt *ext;
    int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
    const char *algSelection;
    int forceAlgSelection, CTAPolicy;
    uint64_t userProfilerTag;
    cudaEvent_t launchCompletionEvent; /* Must be null on the CPU backend. */
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                                                  \
    {sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, 1, \
     INT_MIN, 0, NULL}

typedef struct {
    size_t size;
    unsigned magic, version;
    float estimatedTime;
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, -1.0f}

/* Functions. ncclGroupSimulateEnd ends its group without running it, and returns ncclInvalidUsage. */

/* generated: functions */
ncclResult_t ncclGetVersion(int *version);
ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
const char *ncclGetErrorString(ncclResult_t result);
const char *ncclGetLastError(ncclComm_t comm);
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config);
ncclResult_t ncclCommInitAll(ncclComm_t *comms, int ranks, const int *devices);
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state);
ncclResult_t ncclCommCount(ncclComm_t comm, int *ranks);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank);
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device);
ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclRedOp_t op,
    ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduce(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclRedOp_t op, int root,
    ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAllGather(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclComm_t comm,
    cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclRedOp_t op,
    ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t data_type, int peer, ncclComm_t comm,
    cudaStream_t stream);
ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t data_type, int peer, ncclComm_t comm,
    cudaStream_t stream);
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t data_type,
    ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config);
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int excluded_count, ncclComm_t *child,
    ncclConfig_t *config, int flags);
ncclResult_t ncclMemAlloc(void **buffer, size_t bytes);
ncclResult_t ncclMemFree(void *buffer);
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **registration);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void *registration);
ncclResult_t ncclAlltoAll(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclComm_t comm,
    cudaStream_t stream);
ncclResult_t ncclGather(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclScatter(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t data_type, int root, ncclComm_t comm,
    cudaStream_t stream);
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int ranks, int rank, int id_count, ncclUniqueId *ids,
    ncclConfig_t *config);
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id);
ncclResult_t ncclCommGrow(ncclComm_t comm, int ranks, const ncclUniqueId *id, int rank, ncclComm_t *grown,
    ncclConfig_t *config);
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes, ncclWindow_t *window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *estimate);
ncclResult_t ncclAllReduceConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclRedOp_t op,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclReduceConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclRedOp_t op,
    int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclBroadcastConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclAllGatherConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclComm_t comm,
    cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclReduceScatterConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type,
    ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclAlltoAllConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclComm_t comm,
    cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclGatherConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclScatterConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);

/* The same again, for profilers that replace the names above. */
ncclResult_t pncclGetVersion(int *version);
ncclResult_t pncclGetUniqueId(ncclUniqueId *id);
const char *pncclGetErrorString(ncclResult_t result);
const char *pncclGetLastError(ncclComm_t comm);
ncclResult_t pncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank);
ncclResult_t pncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config);
ncclResult_t pncclCommInitAll(ncclComm_t *comms, int ranks, const int *devices);
ncclResult_t pncclCommFinalize(ncclComm_t comm);
ncclResult_t pncclCommDestroy(ncclComm_t comm);
ncclResult_t pncclCommAbort(ncclComm_t comm);
ncclResult_t pncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state);
ncclResult_t pncclCommCount(ncclComm_t comm, int *ranks);
ncclResult_t pncclCommUserRank(ncclComm_t comm, int *rank);
ncclResult_t pncclCommCuDevice(ncclComm_t comm, int *device);
ncclResult_t pncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclRedOp_t op,
    ncclComm_t comm, cudaStream_t stream);
ncclResult_t pncclReduce(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclRedOp_t op,
    int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t pncclBroadcast(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream);
ncclResult_t pncclAllGather(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclComm_t comm,
    cudaStream_t stream);
ncclResult_t pncclReduceScatter(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclRedOp_t op,
    ncclComm_t comm, cudaStream_t stream);
ncclResult_t pncclSend(const void *send, size_t count, ncclDataType_t data_type, int peer, ncclComm_t comm,
    cudaStream_t stream);
ncclResult_t pncclRecv(void *recv, size_t count, ncclDataType_t data_type, int peer, ncclComm_t comm,
    cudaStream_t stream);
ncclResult_t pncclGroupStart(void);
ncclResult_t pncclGroupEnd(void);
ncclResult_t pncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t data_type,
    ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t pncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);
ncclResult_t pncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config);
ncclResult_t pncclCommShrink(ncclComm_t comm, int *excluded, int excluded_count, ncclComm_t *child,
    ncclConfig_t *config, int flags);
ncclResult_t pncclMemAlloc(void **buffer, size_t bytes);
ncclResult_t pncclMemFree(void *buffer);
ncclResult_t pncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **registration);
ncclResult_t pncclCommDeregister(ncclComm_t comm, void *registration);
ncclResult_t pncclAlltoAll(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclComm_t comm,
    cudaStream_t stream);
ncclResult_t pncclGather(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream);
ncclResult_t pncclScatter(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream);
ncclResult_t pncclBcast(void *buffer, size_t count, ncclDataType_t data_type, int root, ncclComm_t comm,
    cudaStream_t stream);
ncclResult_t pncclCommInitRankScalable(ncclComm_t *comm, int ranks, int rank, int id_count, ncclUniqueId *ids,
    ncclConfig_t *config);
ncclResult_t pncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id);
ncclResult_t pncclCommGrow(ncclComm_t comm, int ranks, const ncclUniqueId *id, int rank, ncclComm_t *grown,
    ncclConfig_t *config);
ncclResult_t pncclCommRevoke(ncclComm_t comm, int flags);
ncclResult_t pncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes, ncclWindow_t *window, int flags);
ncclResult_t pncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
ncclResult_t pncclGroupSimulateEnd(ncclSimInfo_t *estimate);
ncclResult_t pncclAllReduceConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclRedOp_t op,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t pncclReduceConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclRedOp_t op,
    int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t pncclBroadcastConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t pncclAllGatherConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t pncclReduceScatterConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type,
    ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t pncclAlltoAllConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, ncclComm_t comm,
    cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t pncclGatherConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t pncclScatterConfig(const void *send, void *recv, size_t count, ncclDataType_t data_type, int root,
    ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config);
/* end of generated */

/* These need NVIDIA's library. On the CPU backend they return ncclInvalidUsage. */

#define NCCL_SUSPEND_MEM 1

typedef enum {
    ncclStatGpuMemSuspend, ncclStatGpuMemSuspended, ncclStatGpuMemPersist, ncclStatGpuMemTotal
} ncclCommMemStat_t;

typedef struct {
    int opCnt, peer, sigIdx, ctx;
} ncclWaitSignalDesc_t;

ncclResult_t ncclCommSuspend(ncclComm_t, int);
ncclResult_t ncclCommResume(ncclComm_t);
ncclResult_t ncclCommMemStats(ncclComm_t, ncclCommMemStat_t, uint64_t *);
ncclResult_t ncclWinGetUserPtr(ncclComm_t, ncclWindow_t, void **);
ncclResult_t ncclPutSignal(const void *, size_t, ncclDataType_t, int, ncclWindow_t, size_t, int, int, unsigned,
    ncclComm_t, cudaStream_t);
ncclResult_t ncclSignal(int, int, int, unsigned, ncclComm_t, cudaStream_t);
ncclResult_t ncclWaitSignal(int, ncclWaitSignalDesc_t *, ncclComm_t, cudaStream_t);

#ifdef __cplusplus
}
#endif
#endif
