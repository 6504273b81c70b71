// The part of HIP's language that dnnjit's kernels use. It replaces hiprtc's built-in header, whose parsing takes
// most of a small kernel's compile time and whose contents change between ROCm releases.

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))

#define DNNJIT_BOUNDS(threads, waves, ...) \
  __attribute__((amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(waves)))
#define __launch_bounds__(...) DNNJIT_BOUNDS(__VA_ARGS__, 1, )

#define DNNJIT_BUILTIN static __device__ __forceinline__

struct dim3 {
  unsigned x, y, z;
};
#define DNNJIT_XYZ(builtin) (dim3{builtin##_x(), builtin##_y(), builtin##_z()})
#define threadIdx DNNJIT_XYZ(__builtin_amdgcn_workitem_id)
#define blockIdx DNNJIT_XYZ(__builtin_amdgcn_workgroup_id)
#define blockDim DNNJIT_XYZ(__builtin_amdgcn_workgroup_size)

extern "C" __device__ __attribute__((const)) unsigned long __ockl_get_num_groups(unsigned);
#define gridDim \
  (dim3{(unsigned)__ockl_get_num_groups(0), (unsigned)__ockl_get_num_groups(1), (unsigned)__ockl_get_num_groups(2)})

DNNJIT_BUILTIN void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DNNJIT_BUILTIN unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long)a * b >> 32; }

// C's mathematical functions, from ROCm's device library.
#define DNNJIT_MATH(name, PARAMETERS, ...)                                                    \
  extern "C" __device__ __attribute__((const)) float __ocml_##name##_f32(PARAMETERS(float));  \
  extern "C" __device__ __attribute__((const)) double __ocml_##name##_f64(PARAMETERS(double)); \
  DNNJIT_BUILTIN float name##f(PARAMETERS(float)) { return __ocml_##name##_f32(__VA_ARGS__); } \
  DNNJIT_BUILTIN double name(PARAMETERS(double)) { return __ocml_##name##_f64(__VA_ARGS__); }
#define DNNJIT_X(T) T x
#define DNNJIT_XY(T) T x, T y
#define DNNJIT_XYW(T) T x, T y, T w
#define DNNJIT_UNARY(name) DNNJIT_MATH(name, DNNJIT_X, x)
#define DNNJIT_BINARY(name) DNNJIT_MATH(name, DNNJIT_XY, x, y)

DNNJIT_UNARY(fabs) DNNJIT_UNARY(floor) DNNJIT_UNARY(ceil) DNNJIT_UNARY(rint) DNNJIT_UNARY(trunc)
DNNJIT_UNARY(sqrt) DNNJIT_UNARY(rsqrt) DNNJIT_UNARY(exp) DNNJIT_UNARY(exp2) DNNJIT_UNARY(expm1)
DNNJIT_UNARY(log) DNNJIT_UNARY(log2) DNNJIT_UNARY(log1p) DNNJIT_UNARY(sin) DNNJIT_UNARY(cos) DNNJIT_UNARY(tan)
DNNJIT_UNARY(tanh) DNNJIT_UNARY(erf) DNNJIT_UNARY(erfc) DNNJIT_UNARY(log10) DNNJIT_BINARY(atan2)
DNNJIT_BINARY(pow) DNNJIT_BINARY(fmod) DNNJIT_BINARY(fmin) DNNJIT_BINARY(fmax) DNNJIT_BINARY(copysign)
DNNJIT_MATH(fma, DNNJIT_XYW, x, y, w)
