// The underflow check's summaries of a row and of a panel, and the test that clears a tile from its
// panels' samples alone. underflow_check.cuh explains the terms.
#pragma once

#include "gemm.cuh"

namespace tsr {

// What the cast has recorded of one row.
struct RowRecord {
  float top;
  int tiny;
  Sampled sampled;
};

TSR_DEVICE RowRecord read_record(Operand const& x, int panel, int row) {
  int64_t const at = int64_t(panel) * kTile + row;
  unsigned const sampled = reinterpret_cast<unsigned const*>(x.infos[panel].rows)[row];
  return {x.infos[panel].maxima[row], x.tiny[at], reinterpret_cast<Sampled const&>(sampled)};
}

// A row in units of its maximum.
struct NormalizedRow {
  float inverse, stretch;  // x * inverse * inverse * stretch is x in that unit. Zero for a zero row
  float need;

  TSR_DEVICE NormalizedRow(RowRecord const& row, float need_per_tiny) {
    float const root = own_root(row.top, guess_of(row.sampled)) * float(kSharedRoot);
    inverse = inverse_root(root_for(row.top, 0));
    stretch = row.top ? __fdividef(1, row.top * inverse * inverse) : 0;
    need = row.tiny * need_per_tiny * (root * inverse) * (root * inverse) * stretch;
  }
};

// A panel's records, spread over one warp. Reading comes apart from `summarise`, so that several
// panels' loads can be under way at once.
struct PanelRecords {
  RowRecord rows[kTile / 32];
  unsigned occupied;

  TSR_DEVICE void read(Operand const& x, int panel) {
    occupied = x.infos[panel].occupied;
#pragma unroll
    for (int i = 0; i < kTile / 32; ++i) rows[i] = read_record(x, panel, 32 * i + threadIdx.x % 32);
  }
};

// The worst of a panel's non-zero rows.
struct Summary {
  float need, level;
  int filled, tiny;
  unsigned occupied;
};

// Of no rows at all.
TSR_DEVICE Summary empty_summary(unsigned occupied) { return {0, 1, kSamples, 0, occupied}; }

// Of the rows that a warp's lanes hold.
template <int Rows>
TSR_DEVICE Summary summarise(RowRecord const (&rows)[Rows], unsigned occupied,
                             float need_per_tiny) {
  Summary own = empty_summary(occupied);
#pragma unroll
  for (RowRecord const& record : rows) {
    NormalizedRow const row(record, need_per_tiny);
    float const level =
        __int_as_float(record.sampled.level << 23) * row.inverse * row.inverse * row.stretch;
    own.need = fmaxf(own.need, row.need), own.tiny = max(own.tiny, record.tiny);
    if (record.top != 0)
      own.level = fminf(own.level, level), own.filled = min(own.filled, int(record.sampled.filled));
  }
  return {warp_max(own.need), warp_min(own.level), __reduce_min_sync(kWholeWarp, own.filled),
          __reduce_max_sync(kWholeWarp, own.tiny), own.occupied};
}

TSR_DEVICE Summary summarise(PanelRecords const& panel, float need_per_tiny) {
  return summarise(panel.rows, panel.occupied, need_per_tiny);
}

// Run by one thread, while other warps merge other rows of the same panel.
TSR_DEVICE void merge_into(Summary& all, Summary const& some) {
  atomicMax(reinterpret_cast<int*>(&all.need), __float_as_int(some.need));
  atomicMin(reinterpret_cast<int*>(&all.level), __float_as_int(some.level));
  atomicMin(&all.filled, some.filled), atomicMax(&all.tiny, some.tiny);
}

// If two rows each have most of their samples at their level, some of those must coincide. That
// clears nearly every tile of dense data. A short row's samples may count a value twice.
TSR_DEVICE bool samples_clear(Summary const& a, Summary const& b, int k) {
  int const coinciding = max(a.filled + b.filled - kSamples, 0) / (k < kSamples ? 2 : 1);
  return !(a.occupied & b.occupied) || a.need + b.need <= coinciding * a.level * b.level;
}

}  // namespace tsr
