// What a simulated kernel and the simulator's runtime say to one another.
//
// toolchain/sim_compiler.py joins these files into two programs. A kernel is interface.h, language.h, amd.h or
// nvidia.h, and its source. The runtime is interface.h, fibers.h, memory.h, waves.h and launch.h.

namespace sim {

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long u64;

struct Xyz {
  u32 x, y, z;
};

enum Family : u8 { MFMA, WMMA_RDNA3, WMMA_RDNA4, WMMA_GFX125, MMA_SYNC };
enum Element : u8 { F16, BF16, F32, I8, U8, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E2M1 };

// D (m x n) += A (m x k) B (k x n), spread over the lanes of a wave.
struct Matrix {
  Family family;
  Element a, b;
  u8 m, n, k;
  bool flushes_subnormals;
  bool is_scaled;  // each operand's 32 bytes are followed by a power of two
};

struct BufferResource {
  char* base;
  u32 bytes, flags;
};

#pragma GCC visibility push(default)

// These never change while a fiber lives, which lets the compiler call them once.
__attribute__((const)) Xyz thread_index();
__attribute__((const)) Xyz block_index();
__attribute__((const)) Xyz block_size();
__attribute__((const)) Xyz grid_size();
__attribute__((const)) int lane();
__attribute__((const)) char* lds_base();

[[noreturn]] void fault(const char* format, ...);

// A float of 8 or 4 bits, from its definition, and the code of the nearest one. That overflows as the cards' do.
float decoded(Element type, u32 code);
u32 encoded(Element type, float x);

// Each waits for the other threads that take part.
void block_barrier();
void wave_barrier();
constexpr int FIRST_LANE = -1;
u32 read_lane(u32 offered, int source);
u64 ballot(bool holds);  // a bit for each lane
void multiply(Matrix matrix, const void* a, const void* b, void* d);
void load_matrices(u32* d, int count, bool transposed, u32 row);
void read_transposed(u16* d, u32 from);

void buffer_access(BufferResource buffer, int voffset, int soffset, void* value, u32 size, bool is_store);

void land_later(u32 destination, const void* data, u32 size);
void copy_async(u32 destination, const void* source, u32 size, u32 source_size);
void commit_copies();
void wait_for_copies(u32 groups_left);

#pragma GCC visibility pop

}  // namespace sim
