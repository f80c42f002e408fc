// Reads one panel of an operand as it lies in memory: any real type, either way round.
#pragma once

#include <type_traits>

#include "element_types.cuh"

namespace tsr::casting {

// A step is one panel by kCastDepth of K, and a thread takes kRows by kRun of that.
constexpr int kRows = 4, kRun = 8;
constexpr int kRowGroups = kTile / kRows, kRuns = kCastDepth / kRun;
constexpr int kThreads = kRowGroups * kRuns;
static_assert(kThreads == kCastThreads);

// The build for float32 operands has no code for the other types.
template <class Act>
TSR_DEVICE void with_type_of(Matrix const& x, Act&& act) {
  if constexpr (kAnyType) {
    with_real_type(x.dtype, act);
  } else {
    act(float());
  }
}

// Such a type has no more significant bits than FP16.
TSR_DEVICE bool is_narrow(Matrix const& x) {
  return kAnyType && x.dtype != kFloat32 && x.dtype != kFloat64;
}

// One thread's rows and run in a step. Lanes lie along the source's contiguous axis.
struct Place {
  unsigned group, run;

  TSR_DEVICE explicit Place(Matrix const& source) {
    unsigned const t = afresh(threadIdx.x);
    bool const along_k = source.column_stride == 1;
    group = along_k ? t / kRuns : t % 8 + t / 64 * 8;
    run = along_k ? t % kRuns : t / 8 % 8;
  }
};

struct Panel {
  Operand const& operand;
  int number;         // among all of the operand's
  int rows;           // that lie in the matrix
  int64_t first_row;  // among the rows of all its matrices
  int64_t origin;     // that row's offset in the source

  TSR_DEVICE Panel(CastJob const& call, Operand const& x, int number) : operand(x), number(number) {
    int const matrix = call.batch.rank ? number / x.panels : 0, within = number - matrix * x.panels;
    rows = extent(x.rows, within);
    first_row = int64_t(matrix) * x.rows + within * kTile;
    origin = within * kTile * x.source.row_stride;
#pragma unroll 1
    for (int d = 0; d < call.batch.rank; ++d) {
      if (!x.index_strides[d]) continue;
      origin += matrix / x.index_strides[d] % call.batch.shape[d] * x.source.batch_strides[d];
    }
  }

  TSR_DEVICE Survey& survey() const { return operand.surveys[number]; }

  // Where a row lies in the arrays that are padded to whole panels.
  TSR_DEVICE int64_t slot(int row) const { return int64_t(number) * kTile + row; }
};

TSR_DEVICE int panels_to_cast(Operand const& x) { return x.prepared ? 0 : x.matrices * x.panels; }

// A and B take turns, from their last panels back, so the GEMM finds its first ones in L2.
TSR_DEVICE Panel panel_in_turn(CastJob const& call, int turns_done) {
  int const in_a = panels_to_cast(call.a), in_b = panels_to_cast(call.b), pairs = min(in_a, in_b);
  int const turn = in_a + in_b - 1 - turns_done;
  bool const paired = turn < 2 * pairs, is_a = paired ? turn % 2 : in_a > in_b;
  return {call, is_a ? call.a : call.b, paired ? turn / 2 : turn - pairs};
}

// A thread's values while their loads are under way. Nothing touches them until they are unpacked.
struct Fetched {
  unsigned words[kRows * kRun];
  bool by_columns;  // or else by rows
};

// The type that a value waits in.
template <class T>
using Waiting = std::conditional_t<std::is_same_v<T, double>, float, T>;

// Walks kRows rows of a panel along K, a run at a time. Entries outside the matrix read as zero.
class Cursor {
 public:
  TSR_DEVICE Cursor(Panel const& panel, int row, int k)
      : source(panel.operand.source), rows(panel.rows - row) {
    int size;
    with_type_of(source, [&](auto type) { size = sizeof type; });
    down = source.row_stride * size, across = source.column_stride * size;
    next = static_cast<char const*>(source.data) + panel.origin * size + row * down + k * across;
    along_k = source.column_stride == 1;
    unsigned const alignment = min((along_k ? kRun : kRows) * size, 16);
    unsigned const offsets = reinterpret_cast<uintptr_t>(next) | (along_k ? down : across);
    in_packs = rows >= kRows && (offsets & (alignment - 1)) == 0;
  }

  // As with `afresh`: or else the compiler keeps an address for each of a step's loads.
  TSR_DEVICE void advance(int depth) {
    next += depth * across;
    asm volatile("" : "+l"(next), "+l"(down), "+l"(across));
    __builtin_assume(__isGlobal(next));
  }

  // `left` is what remains of K from here on.
  TSR_DEVICE void fetch(Fetched& to, int left) const {
    if (!kAnyType || source.dtype == kFloat32) return fetch_as<float>(to, left);
    if constexpr (kAnyType) {
      if (source.dtype == kFloat64) return fetch_as<double>(to, left);
      if (source.dtype == kFloat16 || source.dtype == kBfloat16)
        return fetch_as<uint16_t>(to, left);
      fetch_as<uint8_t>(to, left);
    }
  }

  TSR_DEVICE void unpack(Fetched const& from, float (&x)[kRows][kRun]) const {
    with_type_of(source, [&](auto type) {
      Waiting<decltype(type)> values[kRows * kRun];
      memcpy(values, from.words, sizeof values);
      if (from.by_columns) {
#pragma unroll
        for (int j = 0; j < kRows * kRun; ++j) x[j % kRows][j / kRows] = as_float32(values[j]);
        keep_branch();
      } else {
#pragma unroll
        for (int j = 0; j < kRows * kRun; ++j) x[j / kRun][j % kRun] = as_float32(values[j]);
      }
    });
  }

 private:
  // Moves cost half as much as the selections that would replace them.
  static TSR_DEVICE void keep_branch() { asm volatile(""); }

  template <class T>
  static TSR_DEVICE Waiting<T> waiting(T x) {
    if constexpr (std::is_same_v<T, double>) return as_float32(x);
    return x;
  }

  template <class T, int Length>
  TSR_DEVICE void fetch_packs(Fetched& to, int64_t apart) const {
    char const* from = next;
#pragma unroll
    for (int j = 0; j < kRows * kRun; j += Length, from += apart) {
      if constexpr (std::is_same_v<T, double>) {
        auto const pack = *reinterpret_cast<Packed<T, Length> const*>(from);
#pragma unroll
        for (int i = 0; i < Length; ++i)
          to.words[j + i] = __float_as_uint(as_float32(pack.values[i]));
      } else {
        constexpr int kWords = Length * sizeof(T) / 4;
        auto const pack = *reinterpret_cast<Packed<unsigned, kWords> const*>(from);
#pragma unroll
        for (int i = 0; i < kWords; ++i) to.words[j / Length * kWords + i] = pack.values[i];
      }
    }
  }

  template <class T>
  TSR_DEVICE void fetch_as(Fetched& to, int left) const {
    bool const packed = in_packs && left >= kRun;
    to.by_columns = packed && !along_k;
    if (packed) return along_k ? fetch_packs<T, kRun>(to, down) : fetch_packs<T, kRows>(to, across);
    Waiting<T> values[kRows * kRun];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      char const* from = next + r * down;
      int const length = r < rows ? left : 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i, from += across)
        values[r * kRun + i] = waiting(i < length ? *reinterpret_cast<T const*>(from) : T());
    }
    memcpy(to.words, values, sizeof values);
  }

  Matrix const& source;
  char const* next;
  int64_t down, across;  // in bytes
  int rows;
  bool along_k, in_packs;
};

}  // namespace tsr::casting
