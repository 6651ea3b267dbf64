// launches long: kernels between barriers, each with its time by CUDA events, in ms.
// launches COUNT: that many empty kernels, and the time for each launch, in ns.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mpi.h>

__global__ void empty() {}

__global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    char *device, host[4096];
    cudaMalloc(&device, sizeof host);
    cudaMemcpy(device, host, sizeof host, cudaMemcpyHostToDevice);
    spin<<<1, 1>>>(1), empty<<<1, 1>>>();
    cudaDeviceSynchronize();
    cudaEvent_t before, after;
    cudaEventCreate(&before), cudaEventCreate(&after);
    for (int round = 0; !strcmp(argv[1], "long") && round < 20; round++) {
        MPI_Barrier(MPI_COMM_WORLD);
        if (round % 2 != rank) continue; // in turns, since they share the GPU
        float ms;
        cudaEventRecord(before), spin<<<132, 256>>>(200000000), cudaEventRecord(after);
        cudaDeviceSynchronize();
        cudaEventElapsedTime(&ms, before, after);
        printf("%d %f\n", rank, ms);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    int count = atoi(argv[1]);
    double start = MPI_Wtime();
    for (int i = 0; i < count; i++) empty<<<1, 1>>>();
    cudaDeviceSynchronize();
    if (count) printf("%f\n", (MPI_Wtime() - start) * 1e9 / count);
    return MPI_Finalize();
}
