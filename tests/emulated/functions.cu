// CUDA's mathematical functions, for the test of the interpreter.

template <class T>
__device__ __noinline__ void evaluate(T x, T* out) {
  const T values[] = {sin(x),   cos(x),  exp(x), expm1(x), log(x),
                      log1p(x), tanh(x), erf(x), erfc(x),  rsqrt(x)};
  for (const T value : values) *out++ = value;
}

template <class T>
__device__ void evaluate_each(const T* x, T* out) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  evaluate(x[i], out + 10 * i);
}

extern "C" __global__ void in_float(const float* x, float* out) { evaluate_each(x, out); }
extern "C" __global__ void in_double(const double* x, double* out) { evaluate_each(x, out); }
