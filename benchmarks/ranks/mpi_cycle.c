// Times Open MPI's all-reduce of 64 MiB of floats, and prints the seconds of each round.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char** arguments) {
  const int floats = 16 << 20;
  float* values = calloc(floats, sizeof(float));
  int rank;
  MPI_Init(&count, &arguments);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int round = 0; round < 12; ++round) {
    for (int i = 0; i < floats; ++i) ++values[i];
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, values, floats, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (!rank && round >= 2) printf("took %f\n", seconds);
  }
  return MPI_Finalize();
}
