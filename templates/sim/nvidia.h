// NVIDIA's intrinsics, and a function for each PTX instruction, named as it is with underscores for dots.

namespace sim::ptx {

#define SIM_MMA(name, Result, a_type, b_type, depth)                                                                  \
  SIM_UNCHECKED Four<Result> name(u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, Result c0, Result c1, Result c2, Result c3) { \
    u32 a[] = {a0, a1, a2, a3}, b[] = {b0, b1};                                                                      \
    Four<Result> d = {c0, c1, c2, c3};                                                                               \
    multiply({MMA_SYNC, a_type, b_type, 16, 8, depth}, a, b, &d);                                                    \
    return d;                                                                                                        \
  }
#define SIM_LDMATRIX(name, count, transposed) \
  SIM_UNCHECKED Four<u32> name(u32 row) {     \
    Four<u32> d;                              \
    load_matrices(d.at, count, transposed, row); \
    return d;                                 \
  }

// Results come back by value, so that the kernel's registers stay out of checked memory.
template <class T>
struct Four {
  T at[4];
};

SIM_MMA(mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32, float, F16, F16, 16)
SIM_MMA(mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32, float, BF16, BF16, 16)
SIM_MMA(mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32, int, I8, I8, 32)
SIM_MMA(mma_sync_aligned_m16n8k32_row_col_f32_e4m3_e4m3_f32, float, E4M3, E4M3, 32)
SIM_MMA(mma_sync_aligned_m16n8k32_row_col_f32_e4m3_e5m2_f32, float, E4M3, E5M2, 32)
SIM_MMA(mma_sync_aligned_m16n8k32_row_col_f32_e5m2_e4m3_f32, float, E5M2, E4M3, 32)
SIM_MMA(mma_sync_aligned_m16n8k32_row_col_f32_e5m2_e5m2_f32, float, E5M2, E5M2, 32)
SIM_UNCHECKED Four<float> mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32(u32 a0, u32 a1, u32 b, float c0, float c1, float c2, float c3) {
  u32 a[] = {a0, a1};
  Four<float> d = {c0, c1, c2, c3};
  multiply({MMA_SYNC, F16, F16, 16, 8, 8}, a, &b, &d);
  return d;
}
SIM_LDMATRIX(ldmatrix_sync_aligned_m8n8_x1_shared_b16, 1, false)
SIM_LDMATRIX(ldmatrix_sync_aligned_m8n8_x2_shared_b16, 2, false)
SIM_LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_shared_b16, 4, false)
SIM_LDMATRIX(ldmatrix_sync_aligned_m8n8_x1_trans_shared_b16, 1, true)
SIM_LDMATRIX(ldmatrix_sync_aligned_m8n8_x2_trans_shared_b16, 2, true)
SIM_LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16, 4, true)

template <class Address>
void cp_async_ca_shared_global(u32 to, Address from, u32 size, u32 source_size = ~0u) {
  copy_async(to, (const void*)from, size, source_size == ~0u ? size : source_size);
}
#define cp_async_cg_shared_global cp_async_ca_shared_global
inline void cp_async_commit_group() { commit_copies(); }
inline void cp_async_wait_group(u32 groups_left) { wait_for_copies(groups_left); }
inline void cp_async_wait_all() { commit_copies(), wait_for_copies(0); }

inline float ex2_approx_ftz_f32(float x) { return x < -126 ? 0 : exp2f(x); }
inline float rcp_approx_ftz_f32(float x) { return flushed(1 / flushed(x)); }
inline float cvt_f32_f16(u16 x) { return __builtin_bit_cast(_Float16, x); }
inline u16 cvt_rn_f16_f32(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
inline u16 cvt_rn_f16_f64(double x) { return __builtin_bit_cast(u16, (_Float16)x); }
inline u16 cvt_rn_bf16_f32(float x) { return to_bfloat16(x); }
inline u32 cvt_rn_f16x2_f32(float high, float low) { return cvt_rn_f16_f32(high) << 16 | cvt_rn_f16_f32(low); }
inline u32 cvt_rn_bf16x2_f32(float high, float low) { return cvt_rn_bf16_f32(high) << 16 | cvt_rn_bf16_f32(low); }
inline u32 cvt_rn_f16x2_e4m3x2(u16 x) { return cvt_rn_f16x2_f32(decoded(E4M3, x >> 8), decoded(E4M3, x & 255)); }
inline u16 cvt_rn_satfinite_e4m3x2_f32(float high, float low) {
  auto code = [](float x) { return encoded(E4M3, x > 448 ? 448 : x < -448 ? -448 : x); };
  return code(high) << 8 | code(low);
}

constexpr int statement = 0;

}  // namespace sim::ptx

#define __align__(bytes) __attribute__((aligned(bytes)))

inline sim::u64 __cvta_generic_to_shared(const void* address) { return (const char*)address - sim::lds_base(); }
inline void __syncwarp(unsigned = ~0u) { sim::wave_barrier(); }
inline bool __any_sync(unsigned, bool holds) { return sim::ballot(holds) != 0; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (((sim::u64)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class T>
T __shfl_sync(unsigned, T value, int source) {
  if constexpr (sizeof(T) == 8) {
    sim::u64 bits = __builtin_bit_cast(sim::u64, value), high = sim::read_lane(bits >> 32, source & 31);
    return __builtin_bit_cast(T, high << 32 | sim::read_lane(bits, source & 31));
  } else if constexpr (sizeof(T) == 4) {
    return __builtin_bit_cast(T, sim::read_lane(__builtin_bit_cast(sim::u32, value), source & 31));
  } else {
    return sim::read_lane(value, source & 31);
  }
}
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int mask) { return __shfl_sync(lanes, value, sim::lane() ^ mask); }

// The source's Nth `asm(...)` or `asm volatile(...)` becomes SIM_PTX_N, a call that toolchain/sim_compiler.py defines.
#define SIM_JOIN(a, b) a##b
#define SIM_PTX(number) SIM_JOIN(SIM_PTX_, number)
#define statement(...) statement, SIM_PTX(__COUNTER__)
#define volatile(...) , SIM_PTX(__COUNTER__)
#define asm sim::ptx::statement
