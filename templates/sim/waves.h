// Operations that the lanes of a wave do together. Each lane leaves its operands and waits; the last one serves all.

namespace sim {
namespace {

struct Place {
  int row, column;
};

// Where in A a lane's element belongs. B is the transpose of this, except in mma.sync.
Place place_in_a(Matrix matrix, int lane, int element) {
  switch (matrix.family) {
    case MFMA:
      if (matrix.k == 128 && matrix.a != E2M1) return {lane % 16, element / 16 * 64 + lane / 16 * 16 + element % 16};
      return {lane % matrix.m, lane / matrix.m * (matrix.m * matrix.k / 64) + element};
    case WMMA_RDNA3:
      return {lane % 16, element};
    case WMMA_RDNA4:
      return {lane % 16, matrix.a >= I8 ? lane / 16 * 8 + element : element / 4 * 8 + lane / 16 * 4 + element % 4};
    case WMMA_GFX125:
      return {lane % 16, (element / (matrix.k / 4) * 2 + lane / 16) * (matrix.k / 4) + element % (matrix.k / 4)};
    default:
      int packed = matrix.a >= I8 ? 4 : 2, word = element / packed;
      return {lane / 4 + word % 2 * 8, (word / 2 * 4 + lane % 4) * packed + element % packed};
  }
}

Place place_in_b(Matrix matrix, int lane, int element) {
  int packed = matrix.b >= I8 ? 4 : 2;  // in a register
  if (matrix.family == MMA_SYNC) return {(element / packed * 4 + lane % 4) * packed + element % packed, lane / 4};
  matrix.a = matrix.b;
  Place transposed = place_in_a(matrix, lane, element);
  return {transposed.column, transposed.row};
}

Place place_in_d(Matrix matrix, int lane, int element) {
  switch (matrix.family) {
    case MFMA:
      return {(element / 4 * (64 / matrix.n) + lane / matrix.n) * 4 + element % 4, lane % matrix.n};
    case WMMA_RDNA3:
      return {element * 2 + lane / 16, lane % 16};
    case WMMA_RDNA4:
    case WMMA_GFX125:
      return {lane / 16 * 8 + element, lane % 16};
    default:
      return {lane / 4 + element / 2 * 8, lane % 4 * 2 + element % 2};
  }
}

// One operand's places as row-major offsets, lane after lane.
struct LaneMap {
  u32 lanes, elements;
  u16 offsets[2048];

  void fill(Matrix matrix, Place (*place)(Matrix, int, int), u32 rows, u32 columns, u32 distinct_lanes) {
    lanes = distinct_lanes, elements = rows * columns / lanes;
    for (u32 i = 0; i < rows * columns; ++i) {
      Place at = place(matrix, i / elements, i % elements);
      offsets[i] = at.row * columns + at.column;
    }
  }
};

Matrix mapped;  // the last instruction, which is nearly always the next one too
LaneMap a_map, b_map, d_map;

void map_lanes(Matrix matrix) {
  if (!memcmp(&matrix, &mapped, sizeof matrix)) return;
  mapped = matrix;
  u32 wave = matrix.family == MFMA ? 64 : 32, operand_lanes = matrix.family == WMMA_RDNA3 ? 16 : wave;
  a_map.fill(matrix, place_in_a, matrix.m, matrix.k, operand_lanes);
  b_map.fill(matrix, place_in_b, matrix.k, matrix.n, operand_lanes);
  d_map.fill(matrix, place_in_d, matrix.m, matrix.n, wave);
}

float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }

float from_half(u16 half, bool flushes) {
  u32 sign = (half & 0x8000) << 16, rest = half & 0x7fff;
  if (rest >= 0x400) return from_bits(sign | ((rest << 13) + (rest >= 0x7c00 ? 224 << 23 : 112 << 23)));
  return from_bits(sign | __builtin_bit_cast(u32, flushes ? 0 : rest * 0x1p-24f));
}

// Bytes are exact as floats, and so is one instruction's sum of their products.
void gather(float* to, const LaneMap& map, Element type, Fiber* lanes, const void* Fiber::*operand) {
  bool flushes = mapped.flushes_subnormals;
  const u16* offset = map.offsets;
  for (u32 lane = 0; lane < map.lanes; ++lane) {
    const void* from = lanes[lane].*operand;
    if (map.lanes < launch.wave && memcmp(from, lanes[lane + 16].*operand, map.elements * (type >= I8 ? 1 : 2)))
      fault("WMMA needs the same operand in lanes %u and %u", lane, lane + 16);
    for (u32 i = 0; i < map.elements; ++i) {
      const u16* halves = (const u16*)from;
      to[*offset++] = type == F16    ? from_half(halves[i], flushes)
                      : type == BF16 ? from_bits((flushes && !(halves[i] & 0x7f80) ? 0 : halves[i]) << 16)
                      : type == F32  ? ((const float*)from)[i]
                      : type == I8   ? ((const signed char*)from)[i]
                      : type == U8   ? ((const u8*)from)[i]
                      : type == E2M1 ? decoded(type, ((const u8*)from)[i / 2] >> i % 2 * 4 & 15)
                                     : decoded(type, ((const u8*)from)[i]);
    }
  }
}

// A lane's scale serves 32 neighbours along K, of the row that it feeds.
double scale_of(Fiber* lanes, const void* Fiber::*operand, u32 row, u32 k) {
  u32 power = ((const u8*)(lanes[k / 32 * 16 + row].*operand))[32];
  return power == 255 ? __builtin_nan("") : __builtin_ldexp(1, (int)power - 127);
}

void serve_multiply(Fiber* lanes) {
  typedef float Floats __attribute__((vector_size(16)));
  alignas(16) static float a[2048], b[2048], product[1024];
  Matrix matrix = lanes->matrix;
  map_lanes(matrix);
  gather(a, a_map, matrix.a, lanes, &Fiber::a);
  gather(b, b_map, matrix.b, lanes, &Fiber::b);
  for (u32 at = 0; matrix.is_scaled && at < 256; ++at) {
    double sum = 0;
    for (u32 k = 0, i = at / 16, j = at % 16; k < 128; ++k)
      sum += a[i * 128 + k] * b[k * 16 + j] * scale_of(lanes, &Fiber::a, i, k) * scale_of(lanes, &Fiber::b, j, k);
    product[at] = sum;
  }
  for (u32 i = 0; !matrix.is_scaled && i < matrix.m; i += 2)
    for (u32 j = 0; j < matrix.n; j += 8) {
      Floats upper[2] = {}, lower[2] = {};
      for (u32 k = 0; k < matrix.k; ++k) {
        const Floats* row = (const Floats*)(b + k * matrix.n + j);
        float above = a[i * matrix.k + k], below = a[(i + 1) * matrix.k + k];
        upper[0] += above * row[0], upper[1] += above * row[1], lower[0] += below * row[0], lower[1] += below * row[1];
      }
      memcpy(product + i * matrix.n + j, upper, sizeof upper);
      memcpy(product + (i + 1) * matrix.n + j, lower, sizeof lower);
    }
  const u16* offset = d_map.offsets;
  for (u32 lane = 0; lane < d_map.lanes; ++lane)
    for (u32 i = 0; i < d_map.elements; ++i) {
      if (matrix.a == I8 || matrix.a == U8) ((u32*)lanes[lane].d)[i] += (int)product[*offset++];
      else ((float*)lanes[lane].d)[i] += product[*offset++];
    }
}

// ldmatrix: each 8 lanes give the rows of one 8 x 8 matrix, and each lane gets two neighbouring elements of each.
void serve_load_matrices(Fiber* lanes) {
  u32 count = lanes->source >> 1, is_transposed = lanes->source & 1;
  for (u32 lane = 0; lane < 32; ++lane)
    for (u32 element = 0; element < 2 * count; ++element) {
      u32 across = lane / 4, along = lane % 4 * 2 + element % 2;
      const u16* row = (const u16*)(lds + lanes[element / 2 * 8 + (is_transposed ? along : across)].offered);
      ((u16*)lanes[lane].d)[element] = row[is_transposed ? across : along];
    }
}

// ds_read_b64_tr_b16: each 16 lanes give the rows of a 4 x 16 matrix in quarters, and each lane gets a column.
void serve_transpose(Fiber* lanes) {
  for (u32 lane = 0; lane < 64; ++lane)
    for (u32 row = 0; row < 4; ++row)
      ((u16*)lanes[lane].d)[row] = ((const u16*)(lds + lanes[lane / 16 * 16 + row * 4 + lane % 16 / 4].offered))[lane % 4];
}

void serve_read_lane(Fiber* lanes, u32 count) {
  u32 first = 0;
  while (lanes[first].state != AT_READ_LANE) ++first;
  for (u32 lane = first; lane < count; ++lane) {
    u32 source = lanes[lane].source == FIRST_LANE ? first : lanes[lane].source & (launch.wave - 1);
    lanes[lane].received = source < count && lanes[source].state == AT_READ_LANE ? lanes[source].offered : ~0u;
  }
}

// Serves the lanes that wait for one another, if any do, and makes them ready.
bool serve(Fiber* lanes, u32 count) {
  State state = DONE;
  for (u32 lane = 0; lane < count; ++lane) state = lanes[lane].state < state ? lanes[lane].state : state;
  if (state >= AT_BLOCK_BARRIER) return false;
  if (state >= AT_LOAD_MATRICES)
    for (u32 lane = 0; lane < launch.wave; ++lane)
      if (lane >= count || lanes[lane].state != state) fault("lane %u takes no part in its wave's matrix instruction", lane);
  if (state == AT_READ_LANE) serve_read_lane(lanes, count);
  if (state == AT_WAVE_BARRIER) wave_synchronised = advance_time();
  if (state == AT_LOAD_MATRICES) serve_load_matrices(lanes);
  if (state == AT_TRANSPOSE) serve_transpose(lanes);
  if (state == AT_MULTIPLY) serve_multiply(lanes);
  for (u32 lane = 0; lane < count; ++lane)
    if (lanes[lane].state == state) lanes[lane].state = READY;
  return true;
}

}  // namespace

void block_barrier() { wait_at(AT_BLOCK_BARRIER); }
void wave_barrier() { wait_at(AT_WAVE_BARRIER); }

float decoded(Element type, u32 code) {
  bool is_fnuz = type == E4M3_FNUZ || type == E5M2_FNUZ;
  int fraction_bits = type == E2M1 ? 1 : type == E4M3 || type == E4M3_FNUZ ? 3 : 2, sign = type == E2M1 ? 8 : 128;
  int bias = (sign >> fraction_bits) / 2 - !is_fnuz, size = code % sign, one = 1 << fraction_bits, exponent = size / one;
  if (is_fnuz ? code == 128 : type == E4M3 ? size == 127 : size > 124) return __builtin_nanf("");
  float number = __builtin_ldexpf(size % one + (exponent ? one : 0), (exponent ? exponent : 1) - bias - fraction_bits);
  return (type == E5M2 && size == 124 ? __builtin_inff() : number) * (code & sign ? -1 : 1);
}

u32 encoded(Element type, float x) {
  u32 last = type == E4M3 ? 126 : type == E5M2 ? 123 : 127, code = 0;
  double size = __builtin_fabs(x), step = decoded(type, last) - decoded(type, last - 1);
  for (; code <= last; ++code) {
    double middle = code < last ? (double(decoded(type, code)) + decoded(type, code + 1)) / 2 : decoded(type, code) + step / 2;
    if (size < middle || (size == middle && code % 2 == 0)) break;
  }
  if (last == 127 && code % 128 == 0) return code;
  return (x != x ? 127 : code) | __builtin_bit_cast(u32, x) >> 31 << 7;
}

u32 read_lane(u32 offered, int source) {
  current->offered = offered, current->source = source;
  wait_at(AT_READ_LANE);
  return current->received;
}

u64 ballot(bool holds) {
  u32 half = u32(holds) << lane() % 32;
  for (int distance = 1; distance < 32; distance *= 2) half |= read_lane(half, lane() ^ distance);
  return launch.wave == 32 ? half : read_lane(half, 0) | u64(read_lane(half, 32)) << 32;
}

void multiply(Matrix matrix, const void* a, const void* b, void* d) {
  current->matrix = matrix, current->a = a, current->b = b, current->d = d;
  wait_at(AT_MULTIPLY);
}

void load_matrices(u32* d, int count, bool transposed, u32 row) {
  if (lane() < 8 * count) check_alignment(row, 16, false), check_lds(row, 16, false);
  current->d = d, current->offered = row, current->source = count << 1 | transposed;
  wait_at(AT_LOAD_MATRICES);
}

void read_transposed(u16* d, u32 from) {
  check_alignment(from, 8, false), check_lds(from, 8, false);
  current->d = d, current->offered = from;
  wait_at(AT_TRANSPOSE);
}

}  // namespace sim
