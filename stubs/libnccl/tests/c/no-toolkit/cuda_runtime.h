/* The little that NVIDIA's nccl.h needs from a CUDA toolkit. */
#include <stddef.h>
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
