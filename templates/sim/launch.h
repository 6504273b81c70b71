// Running blocks. A wave runs alone until all its lanes reach a barrier, so one that lacks a barrier is far ahead.

extern "C" void* __tls_get_addr(const sim::u64 (*module_and_offset)[2]);

namespace sim {
namespace {

u32 thread_count, wave_count;
u32 waves_begun, lanes_visited, lane_count;
Fiber* lanes;  // the running wave's

u32 in_order(u32 position, u32 count) { return launch.is_reversed ? count - 1 - position : position; }

void begin_wave() {
  u32 first = in_order(waves_begun++, wave_count) * launch.wave;
  lanes = fibers + first;
  lane_count = thread_count - first < launch.wave ? thread_count - first : launch.wave;
  lanes_visited = 0;
  wave_began = wave_synchronised = advance_time();
}

// Every thread is at the barrier or has returned. False when all have returned.
bool release_barrier() {
  Fiber *waiting = nullptr, *returned = nullptr;
  for (Fiber* fiber = fibers; fiber < fibers + thread_count; ++fiber) {
    (fiber->state == DONE ? returned : waiting) = fiber;
    fiber->state = READY;
  }
  if (waiting && returned) {
    current = waiting;
    fault("a barrier that thread %u never reaches", returned->number);
  }
  if (now > 1u << 31) {  // Stamps from before a barrier are all alike, so time can start again.
    memset(written, 0, sizeof written), memset(first_read, 0, sizeof first_read);
    now = 0;
  }
  block_synchronised = advance_time();
  waves_begun = 0;
  return waiting;
}

Fiber* next_ready() {
  for (;;) {
    while (lanes_visited < lane_count)
      if (Fiber* fiber = lanes + in_order(lanes_visited++, lane_count); fiber->state == READY) return fiber;
    if (serve(lanes, lane_count)) lanes_visited = 0;
    else if (waves_begun < wave_count || release_barrier()) begin_wave();
    else return nullptr;
  }
}

Xyz unflatten(u64 number, Xyz size) {
  return {u32(number % size.x), u32(number / size.x % size.y), u32(number / size.x / size.y)};
}

void run_block(u64 number) {
  block = unflatten(number, launch.grid);
  for (Fiber* fiber = fibers; fiber < fibers + thread_count; ++fiber)
    fiber->state = READY, fiber->has_started = false, fiber->copy_count = fiber->copy_group = 0;
  reset_lds();
  waves_begun = 0;
  begin_wave();
  if (!_setjmp(host)) jump_to(next_ready());
}

// Finds the constants of the library that holds the kernel, and the size and module number of its LDS.
int find_kernel_memory(dl_phdr_info* library, size_t, void* module) {
  Region image = {library->dlpi_addr, 0};
  u64 thread_local_bytes = 0;
  for (auto* segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; ++segment) {
    if (segment->p_type == PT_LOAD) image.bytes = segment->p_vaddr + segment->p_memsz;
    if (segment->p_type == PT_TLS) thread_local_bytes = segment->p_memsz;
  }
  if (!contains(image, (u64)launch.enter, 1)) return 0;
  constants = image, lds_bytes = thread_local_bytes;
  *(u64*)module = library->dlpi_tls_modid;
  return 1;
}

}  // namespace
}  // namespace sim

// Runs some blocks, and gives a fault's description or null. One call at a time.
SIM_EXPORT const char* sim_run(const sim::Launch* described, const sim::u64* blocks, sim::u32 count) {
  using namespace sim;
  launch = *described;
  thread_count = launch.block.x * launch.block.y * launch.block.z;
  wave_count = (thread_count + launch.wave - 1) / launch.wave;
  if (!make_fibers(thread_count)) return "no memory for the simulator's stacks";
  u64 module_and_offset[2] = {};
  dl_iterate_phdr(find_kernel_memory, module_and_offset);
  // Not in the callback: there it would take the loader's two locks in the opposite order to dlopen.
  lds = lds_bytes ? (char*)__tls_get_addr(&module_and_offset) : nullptr;
  if (launch.dynamic_lds_bytes) {
    if (lds_bytes) return "the simulator has no dynamic shared memory beside declared";
    lds_bytes = launch.dynamic_lds_bytes;
  }
  if (!lds) lds = dynamic_lds;
  if (lds_bytes > MAX_LDS) return "more LDS than any GPU has";
  for (u32 number = 0; number < thread_count; ++number) fibers[number].index = unflatten(number, launch.block);
  *message = 0;
  for (u32 i = 0; i < count && !*message; ++i) run_block(blocks[i]);
  return *message ? message : nullptr;
}
