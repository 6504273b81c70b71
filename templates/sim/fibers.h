// A fiber for each GPU thread. Only making one takes system calls: `_setjmp` and `_longjmp` leave signals alone.

#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include <link.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace sim {
namespace {

constexpr u32 MAX_THREADS = 1024, MAX_COPIES = 128;
constexpr u64 STACK_BYTES = 512 << 10, GUARD_BYTES = 64 << 10;

// Past READY, in the order in which a wave's divergent lanes are served.
enum State : u8 { READY, AT_READ_LANE, AT_WAVE_BARRIER, AT_LOAD_MATRICES, AT_TRANSPOSE, AT_MULTIPLY, AT_BLOCK_BARRIER, DONE };

struct AsyncCopy {
  u32 destination, size, group;
  char data[16];
};

struct Fiber {
  State state;
  bool has_started;
  u32 number;  // within the block
  Xyz index;
  // What it brings to the operation that it waits at.
  Matrix matrix;
  const void *a, *b;
  void* d;
  u32 offered, received;
  int source;
  jmp_buf resume, start;
  u32 copy_count, copy_group;
  AsyncCopy copies[MAX_COPIES];
};

// A pointer argument's memory.
struct Region {
  u64 address, bytes, is_written;
};

// One launch, as runtime/devices/sim.py lays it out.
struct Launch {
  void (*enter)(const u64* slots);
  const u64* slots;
  const Region* regions;
  u32 region_count, wave, is_reversed, dynamic_lds_bytes;
  Xyz grid, block;
};

Launch launch;
Xyz block;
Fiber fibers[MAX_THREADS];
Fiber* current;
u32 fiber_count;
char* stacks;
jmp_buf host;
char message[1024];

Fiber* next_ready();

// Runs `next` or, without one, goes back to the host.
[[noreturn]] void jump_to(Fiber* next) {
  if (!next) _longjmp(host, 1);
  current = next;
  bool has_started = next->has_started;
  next->has_started = true;
  _longjmp(has_started ? next->resume : next->start, 1);
}

void wait_at(State state) {
  current->state = state;
  if (!_setjmp(current->resume)) jump_to(next_ready());
}

// This frame outlives every kernel that the fiber runs, so a fiber that a fault abandons can start again.
void fiber_main() {
  if (!_setjmp(current->start)) _longjmp(host, 1);
  launch.enter(launch.slots);
  current->state = DONE;
  jump_to(next_ready());
}

void make_fiber(u32 number) {
  char* stack = stacks + number * STACK_BYTES;
  mprotect(stack, GUARD_BYTES, PROT_NONE);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES - number % 64 * 1088;  // Staggered, or they would share a few cache sets.
  makecontext(&context, fiber_main, 0);
  current = &fibers[number];
  current->number = number;
  if (!_setjmp(host)) setcontext(&context);
}

bool make_fibers(u32 count) {
  if (!stacks) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
    void* memory = mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED) return false;
    stacks = (char*)memory;
  }
  while (fiber_count < count) make_fiber(fiber_count++);
  return true;
}

}  // namespace

Xyz thread_index() { return current->index; }
Xyz block_index() { return block; }
Xyz block_size() { return launch.block; }
Xyz grid_size() { return launch.grid; }
int lane() { return current->number & (launch.wave - 1); }

void fault(const char* format, ...) {
  Xyz thread = current->index;
  int length = snprintf(message, sizeof message, "block (%u, %u, %u), thread (%u, %u, %u): ", block.x, block.y, block.z,
                        thread.x, thread.y, thread.z);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + length, sizeof message - length, format, arguments);
  va_end(arguments);
  jump_to(nullptr);
}

}  // namespace sim
