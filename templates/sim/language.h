// The language that HIP and CUDA share, for the host's compiler.

#define __global__ __attribute__((noinline))  // or it would lose its checks inside its unchecked entry
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
// All fibers run on one host thread, so a library's thread-local block is exactly its kernel's LDS.
#define __shared__ thread_local

#define threadIdx sim::thread_index()
#define blockIdx sim::block_index()
#define blockDim sim::block_size()
#define gridDim sim::grid_size()

// For functions that hand the runtime the addresses of their own variables, which need no checks.
#define SIM_UNCHECKED static inline __attribute__((noinline, no_sanitize("thread")))

inline void __syncthreads() { sim::block_barrier(); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (sim::u64)a * b >> 32; }

#define SIM_UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define SIM_BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
SIM_UNARY(fabs) SIM_UNARY(floor) SIM_UNARY(ceil) SIM_UNARY(rint) SIM_UNARY(trunc) SIM_UNARY(sqrt) SIM_UNARY(exp)
SIM_UNARY(exp2) SIM_UNARY(expm1) SIM_UNARY(log) SIM_UNARY(log2) SIM_UNARY(log1p) SIM_UNARY(sin) SIM_UNARY(cos)
SIM_UNARY(tan) SIM_UNARY(tanh) SIM_UNARY(erf) SIM_UNARY(erfc) SIM_UNARY(log10) SIM_BINARY(atan2)
SIM_BINARY(pow) SIM_BINARY(fmod) SIM_BINARY(fmin) SIM_BINARY(fmax) SIM_BINARY(copysign)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline float rsqrtf(float x) { return rsqrt(x); }

namespace sim {

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

inline u16 to_bfloat16(float x) {
  u32 bits = __builtin_bit_cast(u32, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <int...>
struct Positions {};
template <int count, int... position>
constexpr auto positions() {
  if constexpr (count == 0) return Positions<position...>{};
  else return positions<count - 1, count - 1, position...>();
}

// Calls a kernel with arguments that are each in the low bytes of their own slot, or with one table of slots.
template <class... Parameters, int... position>
__attribute__((always_inline)) inline void enter(void (*kernel)(Parameters...), const u64* slots, Positions<position...>) {
  kernel(*(const Parameters*)(slots + position)...);
}

template <class... Parameters>
constexpr int count_parameters(void (*)(Parameters...)) { return (0 + ... + ((sizeof(Parameters) + 7) / 8)); }

template <class... Parameters>
constexpr auto positions_of(void (*)(Parameters...)) { return positions<sizeof...(Parameters)>(); }

}  // namespace sim

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))
#define SIM_ENTRY(name)                                                            \
  SIM_EXPORT constexpr int sim_count_##name = sim::count_parameters(name);         \
  SIM_EXPORT __attribute__((no_sanitize("thread"))) void sim_enter_##name(const sim::u64* slots) { \
    sim::enter(name, slots, sim::positions_of(name));                              \
  }
