/* Prints every size, offset and number that a compiled program carries, to compare two headers. */
#include <nccl.h>
#include <stddef.h>
#include <stdio.h>

#define SHOW(value) printf("%s %lld\n", #value, (long long)(value));
#define CONFIG(field) SHOW(offsetof(ncclConfig_t, field)) SHOW(config.field)
#define CALL(field) SHOW(offsetof(ncclCollConfig_t, field)) SHOW(call.field)

int main(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclCollConfig_t call = NCCL_COLLCONFIG_INITIALIZER;
    ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
    CONFIG(size) CONFIG(magic) CONFIG(blocking) CONFIG(cgaClusterSize) CONFIG(minCTAs) CONFIG(maxCTAs) CONFIG(netName)
    CONFIG(splitShare) CONFIG(trafficClass) CONFIG(commName) CONFIG(collnetEnable) CONFIG(CTAPolicy)
    CONFIG(shrinkShare) CONFIG(nvlsCTAs) CONFIG(nChannelsPerNetPeer) CONFIG(nvlinkCentricSched) CONFIG(graphUsageMode)
    CONFIG(numRmaCtx) CONFIG(maxP2pPeers) CONFIG(graphStreamOrdering) CONFIG(launchOrderImplicit) CONFIG(numRmaSig)
    CONFIG(rmaEagerInit) CONFIG(hostCftMode) CONFIG(nvlsHostMode)
    CALL(size) CALL(magic) CALL(ext) CALL(minCTAs) CALL(maxCTAs) CALL(nvlsCTAs) CALL(cgaClusterSize) CALL(algSelection)
    CALL(forceAlgSelection) CALL(CTAPolicy) CALL(userProfilerTag) CALL(launchCompletionEvent)
    SHOW(estimate.size) SHOW(estimate.magic) SHOW(estimate.estimatedTime) SHOW(sizeof(ncclWaitSignalDesc_t))
    SHOW(sizeof(ncclUniqueId)) SHOW(_Alignof(ncclUniqueId)) SHOW(sizeof(ncclResult_t)) SHOW(sizeof(ncclRedOp_t))
    SHOW(ncclSuccess) SHOW(ncclUnhandledCudaError) SHOW(ncclSystemError) SHOW(ncclInternalError)
    SHOW(ncclInvalidArgument) SHOW(ncclInvalidUsage) SHOW(ncclRemoteError) SHOW(ncclInProgress) SHOW(ncclTimeout)
    SHOW(ncclInt8) SHOW(ncclUint8) SHOW(ncclInt32) SHOW(ncclUint32) SHOW(ncclInt64) SHOW(ncclUint64) SHOW(ncclFloat16)
    SHOW(ncclFloat32) SHOW(ncclFloat64) SHOW(ncclBfloat16) SHOW(ncclFloat8e4m3) SHOW(ncclFloat8e5m2)
    SHOW(ncclChar) SHOW(ncclInt) SHOW(ncclHalf) SHOW(ncclFloat) SHOW(ncclDouble) SHOW(ncclNumTypes) SHOW(ncclNumResults)
    SHOW(ncclSum) SHOW(ncclProd) SHOW(ncclMax) SHOW(ncclMin) SHOW(ncclAvg) SHOW(ncclNumOps) SHOW(ncclMaxRedOp)
    SHOW(ncclScalarDevice) SHOW(ncclScalarHostImmediate) SHOW(ncclStatGpuMemTotal)
    SHOW(NCCL_SPLIT_NOCOLOR) SHOW(NCCL_SHRINK_DEFAULT) SHOW(NCCL_SHRINK_ABORT) SHOW(NCCL_REVOKE_DEFAULT)
    SHOW(NCCL_CTA_POLICY_EFFICIENCY) SHOW(NCCL_CTA_POLICY_ZERO) SHOW(NCCL_WIN_COLL_SYMMETRIC) SHOW(NCCL_SUSPEND_MEM)
    SHOW(NCCL_WIN_STRICT_ORDERING) SHOW(NCCL_VERSION(2, 8, 4)) SHOW(NCCL_VERSION(2, 28, 9))
    return 0;
}
