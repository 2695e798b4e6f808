/* An MPI behind the interface that main.rs loads. Counts are of floats, for one rank's block. */
#include <mpi.h>
#include <stddef.h>

void peer_start(int rank, int ranks, const char *folder) {
  (void)rank, (void)ranks, (void)folder;
  MPI_Init(NULL, NULL);
}

void peer_stop(void) { MPI_Finalize(); }

void peer_run(int collective, const float *send, float *recv, size_t count) {
  int n = (int)count;
  switch (collective) {
  case 0: MPI_Allreduce(send, recv, n, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break;
  case 1: MPI_Allreduce(MPI_IN_PLACE, recv, n, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break;
  case 2: MPI_Allgather(send, n, MPI_FLOAT, recv, n, MPI_FLOAT, MPI_COMM_WORLD); break;
  case 3: MPI_Reduce_scatter_block(send, recv, n, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break;
  case 4: MPI_Bcast(recv, n, MPI_FLOAT, 0, MPI_COMM_WORLD); break;
  default: MPI_Alltoall(send, n, MPI_FLOAT, recv, n, MPI_FLOAT, MPI_COMM_WORLD);
  }
}
