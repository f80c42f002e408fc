// Recovery, for the queries that have many points in doubt: it measures whole tiles in FP64.
//
// A warp takes kRecoveredQueries over one slice of the points, with two points to a lane, and keeps
// a ranking for each query. So memory is bounded, however many points tie. `join_slices` joins the
// slices.
#pragma once

#include "cp_async.cuh"
#include "ranking.cuh"
#include "vectors.cuh"

namespace tsr::nearest {

constexpr int kStep = 64, kChunk = 16;  // the points and the channels that a warp takes at a time

struct WarpMemory {
  Packed<float, 4> points[2][kStep][kChunk / 4 + 1];  // the padding spreads the rows over the banks
  alignas(16) double queries[kRecoveredQueries][2 * kChunk];  // and then each lane's sums
};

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

// Starts to copy a chunk of a step's points.
TSR_DEVICE void fetch_points(SearchParams const& p, int first, int column, WarpMemory& shared) {
  Vectors const points(p.points.source, p.width);
  int const lane = threadIdx.x % 32, own = column + lane % 4 * 4;
  auto& to = shared.points[column / kChunk % 2];
  if (points.is_plain) {
#pragma unroll
    for (int i = lane / 4; i < kStep; i += 8) {
      float const* const from = points.row(min(first + i, p.points.rows - 1)) + own;
      cp_async_if_less<16>(shared_address(&to[i][lane % 4]), from, own, p.width);
    }
  } else {
#pragma unroll 1
    for (int i = lane / 4; i < kStep; i += 8) {
      to[i][lane % 4] = points.four(min(first + i, p.points.rows - 1), own);
    }
  }
  cp_async_commit();
}

// Lane i brings query i. The sums are for the points `first` + lane, and 32 further.
template <bool IsDot, int Queries>
TSR_DEVICE void sum_terms(SearchParams const& p, int query, int first, WarpMemory& shared,
                          double (&sums)[kRecoveredQueries][2]) {
  Vectors const queries(p.queries.source, p.width);
  int const lane = threadIdx.x % 32, last = p.points.rows - 1;
  double const factors[] = {p.points.factors[min(first + lane, last)],
                            p.points.factors[min(first + 32 + lane, last)]};
  __syncwarp();
  fetch_points(p, first, 0, shared);
#pragma unroll 1
  for (int column = 0; column < p.width; column += kChunk) {
    __syncwarp();
    if (column + kChunk < p.width) fetch_points(p, first, column + kChunk, shared);
    if (column % (2 * kChunk) == 0) {
#pragma unroll
      for (int i = lane / 8; i < Queries; i += 4) {
        int const own = __shfl_sync(kWholeWarp, query, i);
        auto const four = queries.four(own, column + lane % 8 * 4);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          shared.queries[i][lane % 8 * 4 + j] = four.values[j] * p.queries.factors[own];
        }
      }
    }
    column + kChunk < p.width ? cp_async_wait<1>() : cp_async_wait<0>();
    __syncwarp();
#pragma unroll 1
    for (int four = 0; four < kChunk / 4; ++four) {
      double x[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto const own = shared.points[column / kChunk % 2][32 * half + lane][four];
#pragma unroll
        for (int j = 0; j < 4; ++j) x[half][j] = __dmul_rn(own.values[j], factors[half]);
      }
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
#pragma unroll
        for (int i = 0; i < Queries; ++i) {
          auto const q = reinterpret_cast<double2 const&>(
              shared.queries[i][column % (2 * kChunk) + 4 * four + j]);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            add_term(IsDot, sums[i][half], q.x, x[half][j]);
            add_term(IsDot, sums[i][half], q.y, x[half][j + 1]);
          }
        }
      }
    }
  }
}

TSR_DEVICE void recover(SearchParams const& p) {
  __shared__ WarpMemory memories[kRecoveryWarps];
  int const warp = warp_uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  WarpMemory& shared = memories[warp];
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
      for (int first = tile * kSearchTile; first < last; first += kStep) {
        double sums[kRecoveredQueries][2] = {};
        auto sum = [&](auto is_dot) {
          count > 4 ? sum_terms<is_dot, kRecoveredQueries>(p, own.query, first, shared, sums)
                    : sum_terms<is_dot, 4>(p, own.query, first, shared, sums);
        };
        p.metric == kEuclidean ? sum(std::false_type()) : sum(std::true_type());
#pragma unroll 1
        for (int half = 0, point = first + lane; half < 2; ++half, point += 32) {
          __syncwarp();
#pragma unroll
          for (int i = 0; i < kRecoveredQueries; ++i)
            shared.queries[i][lane] = half ? sums[i][1] : sums[i][0];
#pragma unroll 1
          for (int i = 0; i < count; ++i) {
            Ranking ranking{all.keys(p, listed + i, slice), p.k,
                            __shfl_sync(kWholeWarp, own.limit, i)};
            ranking.offer(point < last
                              ? key_of(distance_of(p.metric, shared.queries[i][lane]), point)
                              : kNoKey);
            if (lane == i) own.limit = ranking.limit;
          }
        }
      }
    }
  }
}

TSR_DEVICE void join_slices(SearchParams const& p) {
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
