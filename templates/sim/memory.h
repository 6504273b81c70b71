// Checks on every access. Kernels are compiled with -fsanitize=thread only for its hooks, which are defined here.
// Unlike AddressSanitizer's, they skip variables whose address stays private and never merge a write with a read.

namespace sim {
namespace {

constexpr u32 MAX_LDS = 256 << 10;
constexpr u8 POISON = 0xff;  // NaN in every floating-point type

alignas(16) char dynamic_lds[MAX_LDS];
char* lds;
u64 lds_bytes;
Region constants;  // the kernel's library, which holds its tables

// A stamp is a time, which barriers advance, and a thread's number. Each byte of LDS keeps the stamp of its last
// write and of the earliest read that no barrier has since put in order.
u32 written[MAX_LDS], first_read[MAX_LDS];
u32 now, block_synchronised, wave_synchronised;  // the running wave's: waves run one at a time between barriers
u32 wave_began;

u32 advance_time() { return now += MAX_THREADS; }

// Whether an access that left this stamp is known to precede what the current thread does now.
bool is_ordered(u32 stamp) {
  return stamp < block_synchronised || stamp % MAX_THREADS == current->number ||
         (stamp >= wave_began && stamp < wave_synchronised);
}

const char* verb(bool is_write) { return is_write ? "write" : "read"; }

void find_race(u32 offset, u32 size, bool is_write) {
  for (u32 byte = offset; byte < offset + size; ++byte) {
    bool after_write = !is_ordered(written[byte]), is_read_ordered = is_ordered(first_read[byte]);
    if (after_write || (is_write && !is_read_ordered))
      fault("LDS race: a %s at offset %u, which thread %u %s with no barrier in between", verb(is_write), byte,
            (after_write ? written : first_read)[byte] % MAX_THREADS, after_write ? "wrote" : "read");
    // Another wave's read has to stay on record, and so has another lane's until the wave next synchronises.
    if (!is_write && is_read_ordered) first_read[byte] = now | current->number;
  }
}

inline __attribute__((always_inline)) void check_lds(u64 offset, u32 size, bool is_write) {
  if (offset + size > lds_bytes)
    fault("out of bounds: a %s of %u bytes at offset %lu of %lu bytes of LDS", verb(is_write), size, offset, lds_bytes);
  u32 stamp = now | current->number, floor = block_synchronised, is_recent = 0;
  u32 *writes = written + offset, *reads = first_read + offset;
  for (u32 i = 0; i < size; ++i) is_recent |= (writes[i] >= floor) | (is_write & (reads[i] >= floor));
  if (is_recent || (!is_write && wave_synchronised > wave_began)) find_race(offset, size, is_write);
  for (u32 i = 0; i < size; ++i) {
    if (is_write) writes[i] = stamp;
    else reads[i] = reads[i] < floor ? stamp : reads[i];
  }
}

bool contains(const Region& region, u64 address, u64 size) {
  return address - region.address < region.bytes && address + size - region.address <= region.bytes;
}

[[noreturn]] void refuse(u64 address, u64 size, bool is_write) {
  Region nearest = {(u64)lds, lds_bytes};
  auto distance = [&](const Region& region) {
    return !region.bytes ? ~0ul : address < region.address ? region.address - address
           : address + size > region.address + region.bytes ? address + size - region.address - region.bytes : 0;
  };
  char name[32] = "LDS";
  for (u32 i = 0; i < launch.region_count; ++i)
    if (distance(launch.regions[i]) < distance(nearest)) {
      nearest = launch.regions[i];
      snprintf(name, sizeof name, "argument %u", i);
    }
  fault("%s: a %s of %lu bytes at address %#lx, which is offset %ld of %s (%lu bytes)",
        distance(nearest) ? "out of bounds" : "read-only memory", verb(is_write), size, address,
        address - nearest.address, name, nearest.bytes);
}

void check_global(u64 address, u64 size, bool is_write) {
  for (u32 i = 0; i < launch.region_count; ++i)
    if (contains(launch.regions[i], address, size) && launch.regions[i].is_written >= is_write) return;
  if (is_write || !contains(constants, address, size)) refuse(address, size, is_write);
}

void check_alignment(u64 address, u64 size, bool is_write) {
  if (address & (size - 1)) fault("misaligned: a %s of %lu bytes at address %#lx", verb(is_write), size, address);
}

inline __attribute__((always_inline)) void check(const void* pointer, u64 size, bool is_write, bool is_aligned) {
  u64 address = (u64)pointer;
  if (address - (u64)stacks < MAX_THREADS * STACK_BYTES) return;
  if (is_aligned) check_alignment(address, size, is_write);
  if (address - (u64)lds < lds_bytes) check_lds(address - (u64)lds, size, is_write);
  else check_global(address, size, is_write);
}

void reset_lds() {
  if (lds_bytes) memset(lds, POISON, lds_bytes);
  memset(written, 0, lds_bytes * sizeof *written);
  memset(first_read, 0, lds_bytes * sizeof *first_read);
  now = 0;
  block_synchronised = advance_time();
}

}  // namespace

char* lds_base() { return lds; }

// The hardware checks each dword of `voffset` alone against the range, reading zeros or dropping the write.
void buffer_access(BufferResource buffer, int voffset, int soffset, void* value, u32 size, bool is_store) {
  u64 offset = (u32)voffset, inside = offset >= buffer.bytes ? 0 : buffer.bytes - offset < size ? buffer.bytes - offset : size;
  if (!is_store) memset(value, 0, size);
  if (!inside) return;
  // Generations disagree on these, so a kernel may not depend on them.
  if (inside < size && inside % 4) fault("a buffer %s at offset %lu has a dword partly out of range", verb(is_store), offset);
  if (soffset < 0 || offset + soffset + inside > buffer.bytes)
    fault("out of bounds: soffset %d takes a buffer %s at offset %lu out of a range of %u bytes", soffset, verb(is_store),
          offset, buffer.bytes);
  char* address = buffer.base + offset + soffset;
  check_global((u64)address, inside, is_store);
  is_store ? memcpy(address, value, inside) : memcpy(value, address, inside);
}

// An asynchronous copy lands as late as it may. Until then its destination holds poison.
void land_later(u32 destination, const void* data, u32 size) {
  if (current->copy_count == MAX_COPIES) fault("more than %u asynchronous copies are in flight", MAX_COPIES);
  AsyncCopy& copy = current->copies[current->copy_count++] = {destination, size, current->copy_group};
  memcpy(copy.data, data, size);
  check_alignment(destination, size, true);
  check_lds(destination, size, true);
  memset(lds + destination, POISON, size);
}

void copy_async(u32 destination, const void* source, u32 size, u32 source_size) {
  if (size > 16 || source_size > size) fault("cp.async of %u bytes from %u", size, source_size);
  char data[16] = {};
  if (source_size) {
    check_alignment((u64)source, size, false);
    check_global((u64)source, source_size, false);
    memcpy(data, source, source_size);
  }
  land_later(destination, data, size);
}

void commit_copies() { ++current->copy_group; }

void wait_for_copies(u32 groups_left) {
  u32 kept = 0;
  for (u32 i = 0; i < current->copy_count; ++i) {
    AsyncCopy& copy = current->copies[i];
    if (copy.group + groups_left >= current->copy_group) {
      current->copies[kept++] = copy;
    } else {
      check_lds(copy.destination, copy.size, true);
      memcpy(lds + copy.destination, copy.data, copy.size);
    }
  }
  current->copy_count = kept;
}

}  // namespace sim

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))
#define SIM_HOOKS(size)                                                                                \
  SIM_EXPORT void __tsan_read##size(void* address) { sim::check(address, size, false, true); }         \
  SIM_EXPORT void __tsan_write##size(void* address) { sim::check(address, size, true, true); }         \
  SIM_EXPORT void __tsan_unaligned_read##size(void* address) { sim::check(address, size, false, false); } \
  SIM_EXPORT void __tsan_unaligned_write##size(void* address) { sim::check(address, size, true, false); }

SIM_HOOKS(1) SIM_HOOKS(2) SIM_HOOKS(4) SIM_HOOKS(8) SIM_HOOKS(16)
SIM_EXPORT void __tsan_read_range(void* address, long size) { sim::check(address, size, false, false); }
SIM_EXPORT void __tsan_write_range(void* address, long size) { sim::check(address, size, true, false); }
SIM_EXPORT void __tsan_init() {}
SIM_EXPORT void __tsan_func_entry(void*) {}
SIM_EXPORT void __tsan_func_exit() {}
SIM_EXPORT void* __tsan_memmove(void* to, const void* from, long size) {
  __tsan_read_range((void*)from, size), __tsan_write_range(to, size);
  return memmove(to, from, size);
}
SIM_EXPORT void* __tsan_memcpy(void* to, const void* from, long size) { return __tsan_memmove(to, from, size); }
SIM_EXPORT void* __tsan_memset(void* to, int byte, long size) { return __tsan_write_range(to, size), memset(to, byte, size); }

// A GPU gives some number for these, where the host would stop the process.
SIM_EXPORT void __ubsan_handle_divrem_overflow(void*, void*, void*) { sim::fault("an integer division by zero"); }
