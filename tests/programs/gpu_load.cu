// Alternates 3 s of work in 4 GiB with 3 s of rest, twice, and prints each phase's start.
#include <chrono>
#include <cstdio>
#include <unistd.h>

__global__ void work(float *data) {
    float value = data[blockIdx.x * 1024 + threadIdx.x];
    for (int i = 0; i < 20000; i++) value = value * 1.0001f + 0.5f;
    data[blockIdx.x * 1024 + threadIdx.x] = value;
}

static long long now() { return std::chrono::system_clock::now().time_since_epoch().count(); }

int main() {
    cudaFree(0);
    for (int round = 0; round < 2; round++) {
        printf("idle %lld\n", now());
        sleep(3);
        float *data;
        cudaMalloc(&data, 4ull << 30);
        long long start = now();
        printf("busy %lld\n", start);
        while (now() - start < 3000000000) {
            work<<<8192, 1024>>>(data);
            cudaDeviceSynchronize();
        }
        cudaFree(data);
    }
    return cudaGetLastError();
}
