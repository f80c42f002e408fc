// One square block of the FP64 engine: a cp.async pipeline that feeds FP64 Tensor Cores.
#pragma once

#include "fp64_stage.cuh"
#include "mma.cuh"

namespace tsr::fp64 {

constexpr int kStepsInChain = kFp64Chain / kDepth;

// `T` is the type of the operands. Warps stand 2 down by 4 across.
template <class T, int Side, int Stages>
struct Block {
  static constexpr int kDown = Side / 2 / 16, kAcross = Side / 4 / 8;  // a warp's instructions
  static constexpr bool kIsWhole = Side == kTile;
  static constexpr int kPairs = 2 * kDown * kAcross;  // of neighbouring sums, in a thread
  static constexpr int kSquareBytes = kSquare * sizeof(T),
                       kOperandBytes = Side / kDepth * kSquareBytes;
  static constexpr int kStageBytes = 2 * kOperandBytes;

  struct SharedStorage {
    char stages[Stages * kStageBytes];        // each has A, and then B
    double2 totals[kPairs][kUtilityThreads];  // the registers hold only a chain's sums
  };

  RawParams const& params;
  SharedStorage& shared;
  double sums[kDown][kAcross][4] = {};
  T a[2][8], b[kAcross][4];  // widened only when their turn comes, which spares registers
  int a_offset, b_offset;    // of this thread's first entries, in a stage

  TSR_DEVICE double* pair(int n) { return sums[n / 2 / kAcross][n / 2 % kAcross] + n % 2 * 2; }

  // The entry `rows` below and `k` after the one at `first`.
  TSR_DEVICE T entry(Matrix const& x, int first, int rows, int k) const {
    int const offset =
        (first ^ offset_in_square<T>(x, rows % kDepth, k)) + rows / kDepth * kSquareBytes;
    return *reinterpret_cast<T const*>(shared.stages + offset);
  }

  TSR_DEVICE void load_a(int stage, int i) {
#pragma unroll
    for (int n = 0; n < 8; ++n)
      a[i % 2][n] = entry(params.a, stage + a_offset, 16 * i + n % 2 * 8, n / 2 * 4);
  }

  TSR_DEVICE void load_b(int stage, int j) {
#pragma unroll
    for (int n = 0; n < 4; ++n) b[j][n] = entry(params.b, stage + b_offset, 8 * j, 4 * n);
  }

  static TSR_DEVICE void promote_finite(double& total, double& part) {
    promote(total, part);
    // The total keeps an inf or a NaN. An integer test spares the FP64 units, which mma shares.
    constexpr int kExponent = 0x7ff00000;
    if ((__double2hiint(total) & kExponent) == kExponent) part = 0;
  }

  TSR_DEVICE void end_chain() {
#pragma unroll
    for (int n = 0; n < kPairs; ++n) {
      double2 totals = shared.totals[n][threadIdx.x];
      promote_finite(totals.x, pair(n)[0]), promote_finite(totals.y, pair(n)[1]);
      shared.totals[n][threadIdx.x] = totals;
    }
  }

  // Starts with its first fragments loaded, and loads those of the next step. The barrier comes
  // before the last instructions, so that they hide those loads. `stage` is an offset in bytes.
  template <class Fetch>
  TSR_DEVICE void step(int& stage, Fetch fetch) {
    int const current = stage, previous = (stage ? stage : Stages * kStageBytes) - kStageBytes;
    stage = stage == (Stages - 1) * kStageBytes ? 0 : stage + kStageBytes;
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      bool const last = i + 1 == kDown;
      if (last) cp_async_wait<Stages - 2>(), __syncthreads();
      load_a(last ? stage : current, last ? 0 : i + 1);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        mma_fp64(sums[i][j], a[i % 2], b[j]);
        if (last) load_b(stage, j);
        // Two warps share a Tensor Core. While one of them fetches, the other multiplies.
        if (i == 0 && j == 0 && threadIdx.x < kUtilityThreads / 2) fetch(previous);
        if (i == kDown / 2 - 1 && j == 1 && threadIdx.x >= kUtilityThreads / 2) fetch(previous);
      }
    }
  }

  TSR_DEVICE void multiply(Tile at, Slice slice) {
    Fetcher<T, Side> from_a(params, params.a, at.batch, at.row, params.m, slice);
    Fetcher<T, Side> from_b(params, params.b, at.batch, at.column, params.n, slice);
    unsigned const stages = __cvta_generic_to_shared(shared.stages), t = opaque(threadIdx.x);
    auto fetch = [&](int stage, bool wanted = true) {
      if (wanted) from_a.fetch(params.a, stages + stage);
      if (wanted) from_b.fetch(params.b, stages + stage + kOperandBytes);
      cp_async_commit();
    };
    int const steps = blocks_of(slice.end - slice.begin, kDepth);
    __syncthreads();  // the block before this one may still be read
#pragma unroll 1
    for (int n = 0; n < Stages - 1; ++n) fetch(n * kStageBytes, n < steps);
#pragma unroll
    for (int n = 0; n < kPairs; ++n) {
      if (steps > kStepsInChain) shared.totals[n][t] = {};
    }
    a_offset = t / 32 % 2 * (kOperandBytes / 2) + offset_in_square<T>(params.a, t % 32 / 4, t % 4);
    b_offset =
        (4 + t / 64) * (kOperandBytes / 4) + offset_in_square<T>(params.b, t % 32 / 4, t % 4);
    cp_async_wait<Stages - 2>(), __syncthreads();
    load_a(0, 0);
#pragma unroll
    for (int j = 0; j < kAcross; ++j) load_b(0, j);

#pragma unroll 1
    for (int left = steps, stage = 0; left > 0;) {
#pragma unroll 1
      for (int const end = max(left - kStepsInChain, 0); left > end; --left)
        step(stage, [&](int free) { fetch(free, kIsWhole || left >= Stages); });
      if (left > 0) end_chain();
    }
    cp_async_wait<0>();
  }

  TSR_DEVICE void write(Tile at, Slice slice) {
    unsigned const t = opaque(threadIdx.x);
    int const row = t / 32 % 2 * (Side / 2) + t % 32 / 4, column = t / 64 * (Side / 4) + t % 4 * 2;
    if (slice.end - slice.begin > kFp64Chain) {
#pragma unroll
      for (int n = 0; n < kPairs; ++n) {
        double2 const totals = shared.totals[n][t];
        pair(n)[0] += totals.x, pair(n)[1] += totals.y;
      }
    }
    write_block(params, at, slice, [&](auto const& writer) {
#pragma unroll
      for (int n = 0; n < kPairs; ++n) {
        double const values[] = {pair(n)[0], pair(n)[1]};
        writer.write(row + n / 2 / kAcross * 16 + n % 2 * 8, column + n / 2 % kAcross * 8, values);
      }
    });
  }
};

}  // namespace tsr::fp64
