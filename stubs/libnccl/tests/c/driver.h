/* The CUDA driver, loaded at run time so that the tests need no toolkit. */
#include <dlfcn.h>

static void *driver;

/* Calls the driver. Every argument is cast to a pointer-sized integer or is a pointer. */
#define CUDA(name, ...) CHECK(((int (*)(void *, ...))dlsym(driver, #name))((void *)__VA_ARGS__) == 0)

/* Makes device 0 current, and gives a stream that does not wait for the default one. */
static inline cudaStream_t start_cuda(void) {
    void *context;
    cudaStream_t stream;
    CHECK(driver = dlopen("libcuda.so.1", RTLD_NOW));
    CUDA(cuInit, 0L);
    CUDA(cuDevicePrimaryCtxRetain, &context, 0L);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuStreamCreate, &stream, 1L);
    return stream;
}
