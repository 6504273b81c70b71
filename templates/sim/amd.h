// AMD's builtins. SIM_GENERATION is the architecture's major number, and SIM_FLUSHES is set for gfx90a.
// SIM_FNUZ or SIM_OCP is defined for one that has fp8.

namespace sim {

template <class T, int count>
using Vector __attribute__((vector_size(count * sizeof(T)))) = T;

inline void expect_plain(bool is_plain) {
  if (!is_plain) fault("the simulator has no broadcast, swizzle or clamp modifiers");
}

}  // namespace sim

#define SIM_MFMA(name, Operand, Result, element, size, depth)                                                     \
  SIM_UNCHECKED Result __builtin_amdgcn_mfma_##name(Operand a, Operand b, Result d, int cbsz, int abid, int blgp) { \
    expect_plain(!(cbsz | abid | blgp));                                                                          \
    multiply({MFMA, element, element, size, size, depth, SIM_FLUSHES}, &a, &b, &d);                               \
    return d;                                                                                                     \
  }
#define SIM_WMMA(name, family, Operand, element)                                    \
  SIM_UNCHECKED Float8 __builtin_amdgcn_wmma_##name(Operand a, Operand b, Float8 d) { \
    multiply({family, element, element, 16, 16, 16}, &a, &b, &d);                   \
    return d;                                                                       \
  }
#define SIM_WMMA_INT(name, family, Operand)                                                                          \
  SIM_UNCHECKED Int8 __builtin_amdgcn_wmma_##name(bool a_signed, Operand a, bool b_signed, Operand b, Int8 d, bool clamp) { \
    expect_plain(!clamp);                                                                                            \
    multiply({family, a_signed ? I8 : U8, b_signed ? I8 : U8, 16, 16, 16}, &a, &b, &d);                              \
    return d;                                                                                                        \
  }
#define SIM_LONG_WMMA(name, Operand, element)                                                                        \
  SIM_UNCHECKED Float8 __builtin_amdgcn_wmma_##name(bool a_negated, Operand a, bool b_negated, Operand b, short d_modifier, \
                                                    Float8 d, bool, bool) {                                          \
    expect_plain(!(a_negated | b_negated | d_modifier));                                                             \
    multiply({WMMA_GFX125, element, element, 16, 16, 32}, &a, &b, &d);                                               \
    return d;                                                                                                        \
  }
#define SIM_BUFFER(bits, Value)                                                                                      \
  SIM_UNCHECKED Value __builtin_amdgcn_raw_buffer_load_b##bits(BufferResource buffer, int voffset, int soffset, int) { \
    Value value;                                                                                                     \
    buffer_access(buffer, voffset, soffset, &value, sizeof value, false);                                            \
    return value;                                                                                                    \
  }                                                                                                                  \
  SIM_UNCHECKED void __builtin_amdgcn_raw_buffer_store_b##bits(Value value, BufferResource buffer, int voffset,      \
                                                               int soffset, int) {                                   \
    buffer_access(buffer, voffset, soffset, &value, sizeof value, true);                                             \
  }

namespace sim {

typedef Vector<_Float16, 4> Half4;
typedef Vector<_Float16, 8> Half8;
typedef Vector<_Float16, 16> Half16;
typedef Vector<short, 2> Short2;
typedef Vector<short, 4> Short4;
typedef Vector<short, 8> Short8;
typedef Vector<short, 16> Short16;
typedef Vector<float, 4> Float4;
typedef Vector<float, 8> Float8;
typedef Vector<float, 16> Float16;
typedef Vector<int, 2> Int2;
typedef Vector<int, 4> Int4;
typedef Vector<int, 8> Int8;
typedef Vector<int, 16> Int16;
typedef Vector<u32, 2> Word2;
typedef Vector<u32, 4> Word4;

namespace builtins {

#if SIM_GENERATION == 9
SIM_MFMA(f32_16x16x4f32, float, Float4, F32, 16, 4)
SIM_MFMA(f32_32x32x2f32, float, Float16, F32, 32, 2)
SIM_MFMA(f32_16x16x16f16, Half4, Float4, F16, 16, 16)
SIM_MFMA(f32_32x32x8f16, Half4, Float16, F16, 32, 8)
SIM_MFMA(f32_16x16x8bf16, Short2, Float4, BF16, 16, 8)
SIM_MFMA(f32_32x32x4bf16, Short2, Float16, BF16, 32, 4)
SIM_MFMA(f32_16x16x16bf16_1k, Short4, Float4, BF16, 16, 16)
SIM_MFMA(f32_32x32x8bf16_1k, Short4, Float16, BF16, 32, 8)
SIM_MFMA(i32_16x16x16i8, int, Int4, I8, 16, 16)
SIM_MFMA(i32_32x32x8i8, int, Int16, I8, 32, 8)
SIM_MFMA(i32_16x16x32_i8, long, Int4, I8, 16, 32)
SIM_MFMA(i32_32x32x16_i8, long, Int16, I8, 32, 16)
SIM_MFMA(f32_16x16x32_f16, Half8, Float4, F16, 16, 32)
SIM_MFMA(f32_16x16x32_bf16, Short8, Float4, BF16, 16, 32)
SIM_MFMA(i32_16x16x64_i8, Int4, Int4, I8, 16, 64)
#elif SIM_GENERATION == 11
SIM_WMMA(f32_16x16x16_f16_w32, WMMA_RDNA3, Half16, F16)
SIM_WMMA(f32_16x16x16_bf16_w32, WMMA_RDNA3, Short16, BF16)
SIM_WMMA_INT(i32_16x16x16_iu8_w32, WMMA_RDNA3, Int4)
#elif SIM_GENERATION == 12
SIM_WMMA(f32_16x16x16_f16_w32_gfx12, WMMA_RDNA4, Half8, F16)
SIM_WMMA(f32_16x16x16_bf16_w32_gfx12, WMMA_RDNA4, Short8, BF16)
SIM_WMMA_INT(i32_16x16x16_iu8_w32_gfx12, WMMA_RDNA4, Int2)
SIM_LONG_WMMA(f32_16x16x32_f16, Half16, F16)
SIM_LONG_WMMA(f32_16x16x32_bf16, Short16, BF16)
SIM_UNCHECKED Int8 __builtin_amdgcn_wmma_i32_16x16x64_iu8(bool a_signed, Int8 a, bool b_signed, Int8 b, Int8 d, bool, bool) {
  multiply({WMMA_GFX125, a_signed ? I8 : U8, b_signed ? I8 : U8, 16, 16, 64}, &a, &b, &d);
  return d;
}
#endif

#if defined(SIM_FNUZ) || defined(SIM_OCP)
#ifdef SIM_FNUZ
constexpr Element fp8_type = E4M3_FNUZ, bf8_type = E5M2_FNUZ;
#else
constexpr Element fp8_type = E4M3, bf8_type = E5M2;
#endif
#define SIM_FP8_PRODUCT(first, second)                                                                                 \
  SIM_UNCHECKED Float4 __builtin_amdgcn_mfma_f32_16x16x32_##first##_##second(long a, long b, Float4 d, int, int, int) { \
    multiply({MFMA, first##_type, second##_type, 16, 16, 32}, &a, &b, &d);                                             \
    return d;                                                                                                          \
  }                                                                                                                    \
  SIM_UNCHECKED Float8 __builtin_amdgcn_wmma_f32_16x16x16_##first##_##second##_w32_gfx12(Int2 a, Int2 b, Float8 d) {   \
    multiply({WMMA_RDNA4, first##_type, second##_type, 16, 16, 16}, &a, &b, &d);                                       \
    return d;                                                                                                          \
  }
#define SIM_FP8(kind)                                                                                                 \
  SIM_FP8_PRODUCT(kind, fp8)                                                                                          \
  SIM_FP8_PRODUCT(kind, bf8)                                                                                          \
  inline float __builtin_amdgcn_cvt_f32_##kind(u32 x, int at) { return decoded(kind##_type, x >> 8 * at & 255); }     \
  inline Vector<float, 2> __builtin_amdgcn_cvt_pk_f32_##kind(u32 x, bool is_high) {                                   \
    return Vector<float, 2>{__builtin_amdgcn_cvt_f32_##kind(x, 2 * is_high), __builtin_amdgcn_cvt_f32_##kind(x, 2 * is_high + 1)}; \
  }                                                                                                                   \
  inline u32 __builtin_amdgcn_cvt_pk_##kind##_f32(float low, float high, u32 old, bool is_high) {                     \
    expect_plain(!is_high);                                                                                           \
    return old & 0xffff0000 | encoded(kind##_type, high) << 8 | encoded(kind##_type, low);                            \
  }
SIM_FP8(fp8)
SIM_FP8(bf8)

SIM_UNCHECKED Float4 __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(Int8 a, Int8 b, Float4 d, int a_format, int b_format,
                                                                      int a_byte, u32 a_scale, int b_byte, u32 b_scale) {
  auto element = [](int format) { return expect_plain(format < 2 || format == 4), format == 4 ? E2M1 : format ? E5M2 : E4M3; };
  struct { Int8 codes; u32 power; } first = {a, a_scale >> 8 * a_byte}, second = {b, b_scale >> 8 * b_byte};
  multiply({MFMA, element(a_format), element(b_format), 16, 16, 128, false, true}, &first, &second, &d);
  return d;
}
#endif

typedef BufferResource __amdgpu_buffer_rsrc_t;

SIM_UNCHECKED BufferResource __builtin_amdgcn_make_buffer_rsrc(void* base, short stride, int bytes, int flags) {
  // A 32-bit data format, and from RDNA on the range check of a raw buffer.
  constexpr u32 raw = SIM_GENERATION == 9 ? 0x00020000 : SIM_GENERATION == 10 ? 0x31014000 : 0x31004000;
  if (stride || flags != raw) fault("a raw buffer here has stride 0 and flags %#x, not %d and %#x", raw, stride, flags);
  return {(char*)base, (u32)bytes, raw};
}

SIM_BUFFER(8, u8)
SIM_BUFFER(16, u16)
SIM_BUFFER(32, u32)
SIM_BUFFER(64, Word2)
SIM_BUFFER(128, Word4)

inline int __builtin_amdgcn_readfirstlane(int value) { return read_lane(value, FIRST_LANE); }

// Each copy is a group of its own. Other loads count on a card too, but the compiler may move those, so none does here.
SIM_UNCHECKED void __builtin_amdgcn_raw_ptr_buffer_load_lds(BufferResource buffer, void* to, int size, int voffset,
                                                            int soffset, int offset, int) {
  expect_plain(size == 16 && !offset);
  u32 start = (char*)to - lds_base();
  if (start != read_lane(start, FIRST_LANE)) fault("lanes give a direct load different addresses in LDS");
  Word4 packet;
  buffer_access(buffer, voffset, soffset, &packet, sizeof packet, false);
  land_later(start + lane() * sizeof packet, &packet, sizeof packet);
  commit_copies();
}
inline void __builtin_amdgcn_s_waitcnt(int counts) {
  if (int loads = counts >> 14 << 4 | counts & 15; SIM_GENERATION == 9 && loads < 63) wait_for_copies(loads);
}
inline void __builtin_amdgcn_s_barrier() { block_barrier(); }
inline void __builtin_amdgcn_fence(int, const char*) {}
SIM_UNCHECKED Short4 __builtin_amdgcn_ds_read_tr16_b64_v4i16(Short4* from) {
  Short4 column;
  read_transposed((u16*)&column, (char*)from - lds_base());
  return column;
}

inline int __builtin_amdgcn_ds_bpermute(int byte, int value) { return read_lane(value, byte >> 2 & 63); }
inline int __builtin_amdgcn_readlane(int value, int source) { return read_lane(value, source); }
inline int __builtin_amdgcn_mov_dpp(int value, int control, int rows, int banks, bool) {
  int own = lane() % 16, kind = control & ~15, amount = control & 15;
  int source = control < 0x100                          ? (own & ~3) + (control >> own % 4 * 2 & 3)  // quad_perm
               : kind == 0x120                          ? own - amount & 15                         // row_ror
               : control == 0x141                       ? (own & 8) + 7 - own % 8                   // row_half_mirror
               : kind == 0x160 && SIM_GENERATION >= 10 ? own ^ amount                              // row_xmask
                                                        : -1;
  expect_plain(source >= 0 && rows == 15 && banks == 15);
  return read_lane(value, lane() - own + source);
}
inline int __builtin_amdgcn_ds_swizzle(int value, int masks) {  // and, or and exclusive or, within 32 lanes
  expect_plain(masks < 0x8000);
  return read_lane(value, lane() & 32 | ((lane() & masks | masks >> 5) ^ masks >> 10) & 31);
}
inline u32 __builtin_amdgcn_permlanex16(u32, u32 value, u32 low, u32 high, bool, bool) {
  return read_lane(value, ~lane() & 16 | ((u64)high << 32 | low) >> lane() % 16 * 4 & 15);
}
// The upper lanes of `first` change places with the lower lanes of `second`.
inline Word2 swapped(u32 first, u32 second, int distance) {
  bool is_upper = lane() & distance;
  u32 received = read_lane(is_upper ? first : second, lane() ^ distance);
  return is_upper ? Word2{received, second} : Word2{first, received};
}
inline Word2 __builtin_amdgcn_permlane16_swap(u32 first, u32 second, bool, bool) { return swapped(first, second, 16); }
inline Word2 __builtin_amdgcn_permlane32_swap(u32 first, u32 second, bool, bool) { return swapped(first, second, 32); }
inline u32 __builtin_amdgcn_ballot_w32(bool holds) { return ballot(holds); }
inline u64 __builtin_amdgcn_ballot_w64(bool holds) { return ballot(holds); }
inline void __builtin_amdgcn_wave_barrier() { wave_barrier(); }

static inline u32 __builtin_amdgcn_perm(u32 high, u32 low, u32 selector) {
  u64 bytes = (u64)high << 32 | low;
  u32 result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    u32 chosen = selector >> shift & 255;
    u32 byte = chosen < 8 ? bytes >> 8 * chosen : chosen < 12 ? -(bytes >> (16 * (chosen - 8) + 15) & 1) : -(chosen > 12);
    result |= (byte & 255) << shift;
  }
  return result;
}
inline u32 __builtin_amdgcn_alignbit(u32 high, u32 low, u32 shift) { return ((u64)high << 32 | low) >> (shift & 31); }
inline u32 __builtin_amdgcn_ubfe(u32 x, u32 offset, u32 width) { return x >> (offset & 31) & ((1u << (width & 31)) - 1); }
inline int __builtin_amdgcn_sbfe(int x, u32 offset, u32 width) {
  return width & 31 ? x >> (offset & 31) << (-width & 31) >> (-width & 31) : 0;
}
inline float __builtin_amdgcn_rcpf(float x) { return flushed(1 / flushed(x)); }
inline float quieted(float x) { volatile float one = 1; return x * one; }
#define __builtin_canonicalizef quieted  // g++ lacks it, and clang++ lets no function have its name
inline float __builtin_amdgcn_rsqf(float x) { return rsqrtf(x); }
inline float __builtin_amdgcn_exp2f(float x) { return x < -126 ? 0 : exp2f(x); }
inline float __builtin_amdgcn_logf(float x) { return log2f(x); }

// Hints to the compiler's and the hardware's schedulers.
inline void __builtin_amdgcn_sched_barrier(int) {}
inline void __builtin_amdgcn_sched_group_barrier(int, int, int) {}
inline void __builtin_amdgcn_s_setprio(short) {}

}  // namespace builtins
}  // namespace sim

using namespace sim::builtins;

#define __builtin_constant_p(x) true  // as it is for a card, once loops are unrolled
#define __bf16(x) sim::to_bfloat16(x)

// A kernel declares this instruction under the compiler's own name for it.
void sim_await_lds(short) __asm__("llvm.amdgcn.s.wait.dscnt");
void sim_await_lds(short) {}
