// A kernel reads the window and the device communicator that NVIDIA's library made through the drop-in.
// It needs nvcc, and NVIDIA's headers from 2.28.
#include <nccl.h>
#include <nccl_device.h>

#include "check.h"

__global__ void mark(ncclDevComm comm, ncclWindow_t window) {
    *static_cast<int *>(ncclGetLsaPointer(window, 0, comm.lsaRank)) = 40 + comm.nRanks;
}

int main() {
    ncclComm_t comm;
    ncclWindow_t window;
    ncclDevComm on_device;
    void *buffer;
    int value;
    CHECK(cudaSetDevice(0) == cudaSuccess);
    OK(ncclCommInitAll(&comm, 1, nullptr));
    OK(ncclMemAlloc(&buffer, 1 << 21));
    OK(ncclCommWindowRegister(comm, buffer, 1 << 21, &window, NCCL_WIN_COLL_SYMMETRIC));
#ifdef NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
    ncclDevCommRequirements requirements = {};
#endif
    requirements.lsaBarrierCount = 1;
    OK(ncclDevCommCreate(comm, &requirements, &on_device));
    CHECK(ncclTeamWorld(comm).nRanks == 1);

    mark<<<1, 1>>>(on_device, window);
    CHECK(cudaMemcpy(&value, buffer, sizeof value, cudaMemcpyDeviceToHost) == cudaSuccess && value == 41);

    OK(ncclDevCommDestroy(comm, &on_device));
    OK(ncclCommWindowDeregister(comm, window));
    OK(ncclMemFree(buffer));
    OK(ncclCommDestroy(comm));
    puts("ok");
}
