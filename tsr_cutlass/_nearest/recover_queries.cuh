// Recovery, for the queries that have many points in doubt: it measures whole tiles in FP64.
//
// A warp takes kRecoveredQueries over one slice of the points, with two points to a lane, and keeps
// a ranking for each query. So memory is bounded, however many points tie. `merge` joins the
// slices.
#pragma once

#include "ranking.cuh"
#include "vectors.cuh"

namespace tsr::nearest {

constexpr int kChunk = 32;  // channels of the queries, in shared memory

// Fewer queries get more slices, so that they still fill the GPU.
struct Slicing {
  int queries, sets, tiles, slices;

  TSR_DEVICE explicit Slicing(SearchParams const& p) : queries(*p.doubtful_count) {
    sets = blocks_of(queries, kRecoveredQueries), tiles = blocks_of(p.points.rows, kSearchTile);
    slices = max(min(p.recovery_items / max(sets, 1), tiles), 1);
  }

  TSR_DEVICE Key* keys(SearchParams const& p, int listed, int slice) const {
    return static_cast<Key*>(p.rankings) + (int64_t(listed) * slices + slice) * p.k;
  }
};

// Lane i brings query i of `count`. The sums are for the points `first` + lane, and 32 further.
template <bool IsDot>
TSR_DEVICE void sum_terms(SearchParams const& p, int query, int count, int first,
                          double (&shared)[kRecoveredQueries][kChunk],
                          double (&sums)[kRecoveredQueries][2]) {
  Vectors const queries(p.queries.source, p.width), points(p.points.source, p.width);
  int const lane = threadIdx.x % 32;
  int const rows[] = {min(first + lane, p.points.rows - 1),
                      min(first + 32 + lane, p.points.rows - 1)};
  double const factors[] = {p.points.factors[rows[0]], p.points.factors[rows[1]]};
  Packed<float, 4> next[] = {points.four(rows[0], 0), points.four(rows[1], 0)};
#pragma unroll 1
  for (int column = 0; column < p.width; column += 4) {
    if (column % kChunk == 0) {
      __syncwarp();
#pragma unroll
      for (int i = lane / 8; i < kRecoveredQueries; i += 4) {
        int const own = __shfl_sync(kWholeWarp, query, i);
        auto const four = queries.four(own, column + lane % 8 * 4);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          shared[i][lane % 8 * 4 + j] = four.values[j] * p.queries.factors[own];
      }
      __syncwarp();
    }
    double x[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      x[i / 4][i % 4] = __dmul_rn(next[i / 4].values[i % 4], factors[i / 4]);
    next[0] = points.four(rows[0], column + 4), next[1] = points.four(rows[1], column + 4);
#pragma unroll
    for (int i = 0; i < kRecoveredQueries; ++i) {
      if (i % 4 == 0 && i >= count) break;
      auto const q = reinterpret_cast<Packed<double, 4> const&>(shared[i][column % kChunk]);
#pragma unroll
      for (int j = 0; j < 8; ++j) add_term(IsDot, sums[i][j % 2], q.values[j / 2], x[j % 2][j / 2]);
    }
  }
}

TSR_DEVICE void recover(SearchParams const& p) {
  __shared__ alignas(16) double shared[kRecoveryWarps][kRecoveredQueries][kChunk];
  static_assert(kChunk == 32, "the same memory holds a lane's sums");
  int const warp = warp_uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  begin_kernel();
  Slicing const all(p);
  for (int item = blockIdx.x * kRecoveryWarps + warp; item < all.sets * all.slices;
       item += gridDim.x * kRecoveryWarps) {
    int const listed = item % all.sets * kRecoveredQueries, slice = item / all.sets;
    int const count = min(all.queries - listed, kRecoveredQueries);
    Doubt own = p.doubtful[listed + min(lane % kRecoveredQueries, count - 1)];
    for (int i = 0; i < count; ++i) Ranking{all.keys(p, listed + i, slice), p.k}.clear();

    int const end = int64_t(slice + 1) * all.tiles / all.slices;
    for (int tile = int64_t(slice) * all.tiles / all.slices; tile < end; ++tile) {
      Record const* const records =
          p.records + int64_t(own.query) * p.groups + tile * p.groups_in_tile;
      bool is_doubt = false;
      for (int i = 0; i < p.groups_in_tile; ++i) is_doubt |= records[i].least <= own.threshold;
      if (!__any_sync(kWholeWarp, is_doubt)) continue;
      int const last = min(kSearchTile, p.points.rows - tile * kSearchTile) + tile * kSearchTile;
      for (int first = tile * kSearchTile; first < last; first += 64) {
        double sums[kRecoveredQueries][2] = {};
        p.metric == kInnerProduct
            ? sum_terms<true>(p, own.query, count, first, shared[warp], sums)
            : sum_terms<false>(p, own.query, count, first, shared[warp], sums);
#pragma unroll 1
        for (int half = 0, point = first + lane; half < 2; ++half, point += 32) {
          __syncwarp();
#pragma unroll
          for (int i = 0; i < kRecoveredQueries; ++i)
            shared[warp][i][lane] = half ? sums[i][1] : sums[i][0];
#pragma unroll 1
          for (int i = 0; i < count; ++i) {
            Ranking ranking{all.keys(p, listed + i, slice), p.k,
                            __shfl_sync(kWholeWarp, own.limit, i)};
            ranking.offer(point < last ? key_of(distance_of(p.metric, shared[warp][i][lane]), point)
                                       : kNoKey);
            if (lane == i) own.limit = ranking.limit;
          }
        }
      }
    }
  }
}

TSR_DEVICE void merge(SearchParams const& p) {
  __shared__ Key lists[kScoreWarps][kLargestK];
  int const warp = warp_uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  begin_kernel();
  Slicing const all(p);
  for (int listed = blockIdx.x * kScoreWarps + warp; listed < all.queries;
       listed += gridDim.x * kScoreWarps) {
    Ranking ranking{lists[warp], p.k, kNoKey};
    ranking.clear();
    for (int first = 0; first < all.slices; first += 32) {
      // A lane walks one slice's keys, which are in order.
      Key const* const keys = all.keys(p, listed, first + lane);
      for (int i = 0; i < p.k; ++i) {
        Key const key = first + lane < all.slices ? keys[i] : kNoKey;
        if (!__any_sync(kWholeWarp, key < ranking.limit)) break;
        ranking.offer(key);
      }
    }
    ranking.write(p, p.doubtful[listed].query);
  }
}

}  // namespace tsr::nearest
