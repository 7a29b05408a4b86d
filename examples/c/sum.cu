// Sums a file's 32-bit words on the GPU in two ways: after reading the whole file, and with a
// kernel that fetches the words as it uses them.
//
//     nvcc -arch=native sum.cu $(gpuio config) -o sum && ./sum FILE_OR_URI
#include <cstdio>
#include <gpuio.hpp>
#include <gpuio/device.cuh>

template <class Words> __global__ void sum(Words words, long long count, unsigned long long *total) {
    unsigned long long partial = 0;
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        partial += words[i];
    atomicAdd(total, partial);
}

static void check(cudaError_t status) {
    if (status) throw std::runtime_error(cudaGetErrorString(status));
}

template <class Words> unsigned long long sum_of(Words words, long long count) {
    unsigned long long *total, result;
    check(cudaMalloc(&total, sizeof result));
    check(cudaMemset(total, 0, sizeof result));
    sum<<<512, 256>>>(words, count, total);
    check(cudaGetLastError());
    check(cudaMemcpy(&result, total, sizeof result, cudaMemcpyDeviceToHost));
    check(cudaFree(total));
    return result;
}

int main(int arguments, char **argument) try {
    if (arguments != 2) throw std::invalid_argument("give the name of a file");
    gpuio::context context;
    gpuio::file file = context.open(argument[1]);
    const long long count = file.size() / sizeof(unsigned);

    unsigned *words;
    check(cudaMalloc(&words, count * sizeof *words));
    file.read(0, words, count * sizeof *words);
    std::printf("Read whole: %llu\n", sum_of(words, count));
    check(cudaFree(words));

    gpuio::proxy<unsigned> proxy = context.proxy<unsigned>(argument[1], count);
    gpuio::view<unsigned> view = proxy.view();
    const unsigned long long fetched = sum_of(view.array(), count);
    view.end(); // This throws if a fetch failed.
    std::printf("On demand: %llu\n", fetched);
} catch (const std::exception &error) {
    std::fprintf(stderr, "sum: %s\n", error.what());
    return 1;
}
