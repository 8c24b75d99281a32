// The kernel that my_add.c launches. It includes nothing, and NVRTC builds it for each dtype that it is called with.

template <typename T>
__global__ void add(const T *self, const T *other, T alpha, T *out, int64_t count) {
    int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
    if (i < count) out[i] = self[i] + alpha * other[i];
}
