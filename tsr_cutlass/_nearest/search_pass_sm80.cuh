// The search's first pass on mma.sync, in the GEMM's sm80.cuh. A warp has all of a tile's columns.
#pragma once

#include "least_scores.cuh"
#include "sm80.cuh"

namespace tsr::sm80 {

template <class Emitted, class Tree>
struct SearchPass {
  using Base = Frame<Emitted, Tree>;
  using SharedStorage = typename Base::SharedStorage;
  static_assert(Base::Warp::Shape::kN == kSearchTile);

  static TSR_DEVICE void run(SearchPassParams const& params) {
    begin_kernel();
    Tile const at = rasterize(blockIdx.x, params.tiles_down, params.n / kSearchTile, 2 * kBand);
    Tile const corner = {0, at.row * kTile, at.column * kSearchTile};
    int const stages = blocks_of(params.k, Base::kDepth), lane = threadIdx.x % 32;
    typename Base::Sums sums;
    Base::multiply(params, corner, 0, stages, sums, [&](Base& gemm) {
      typename Base::Fragments fragments[2];
      gemm.read(fragments[0], 0);
      gemm.multiply_stages(fragments, sums, stages);
    });
    float const* const biases = params.search.biases + corner.column + lane % 4 * 2;
    int const first = corner.row + Base::warp_down() * Base::Warp::Shape::kM + lane / 4;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < 2 * Base::kStrips; ++r) {
      nearest::visit_row<kSearchTile / 32>(params.search, first + 8 * r, at.column, [&](int i) {
        return __ldg(biases + i / 2 * 8 + i % 2) - sums[i / 2 * Base::kStrips * 4 + 2 * r + i % 2];
      });
    }
  }
};

}  // namespace tsr::sm80
