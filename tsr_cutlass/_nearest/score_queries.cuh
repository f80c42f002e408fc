// Scoring: a warp takes a query, and finds which points the first pass leaves in doubt.
//
// It measures the best points of the k best groups exactly. Their worst distance rules out every
// score above a threshold. If few points are left, it measures those too, and the query is done.
// Otherwise the query is listed for recovery.
#pragma once

#include "least_scores.cuh"
#include "ranking.cuh"
#include "vectors.cuh"

namespace tsr::nearest {

// The metric's sum over the channels. Eight lanes share it, and a negative point gives zero.
TSR_DEVICE double sum_of_terms(SearchParams const& p, int query, int point) {
  Vectors const queries(p.queries.source, p.width), points(p.points.source, p.width);
  double sum = 0;
  if (point >= 0) {
    double const query_factor = p.queries.factors[query], factor = p.points.factors[point];
    auto add = [&](auto const& q, auto const& x) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        add_term(p.metric != kEuclidean, sum, __dmul_rn(q.values[i], query_factor),
                 __dmul_rn(x.values[i], factor));
      }
    };
    int const first = threadIdx.x % kSharers * 4;
    if (queries.is_plain && points.is_plain) {
#pragma unroll 4
      for (int column = first; column < p.width; column += 4 * kSharers) {
        add(queries.plain_four(query, column), points.plain_four(point, column));
      }
    } else {
#pragma unroll 1
      for (int column = first; column < p.width; column += 4 * kSharers) {
        add(queries.four(query, column), points.four(point, column));
      }
    }
  }
  return sum_over_sharers(sum);
}

// Each lane brings a point, or a negative number, and gets its key.
TSR_DEVICE Key measure(SearchParams const& p, int query, int point) {
  int const lane = threadIdx.x % 32;
  if (point >= p.points.rows) point = -1;
  double found = 0;
  for (unsigned left = __ballot_sync(kWholeWarp, point >= 0); left;) {
    int const first = (__ffs(left) - 1) / 4 * 4;
    left &= ~(0xfu << first);
    double sum = sum_of_terms(p, query, __shfl_sync(kWholeWarp, point, first + lane / kSharers));
    sum = __shfl_sync(kWholeWarp, sum, lane % 4 * kSharers);
    if (lane / 4 * 4 == first) found = sum;
  }
  return point < 0 ? kNoKey : key_of(distance_of(p.metric, found), point);
}

// No point with a score above this has a distance as small as the key's. It is NaN or inf if the
// key rules out nothing.
TSR_DEVICE float threshold_of(SearchParams const& p, int query, Key key) {
  double x = value_of(key);
  x += fabs(x) * kKeyRounding + (p.metric == kCosine ? 2 * kDotRounding : kLeastKey);
  Threshold const line = p.thresholds[query];
  double const score = line.slope * (p.metric == kEuclidean ? x * x / 2 : x) + line.offset;
  // A point whose slack was clipped scores about -kLargestScore, and must stay in doubt.
  return score < kLargestScore ? __double2float_ru(fmax(score, -kLargestScore / 2)) : INFINITY;
}

TSR_DEVICE int best_of(SearchParams const& p, int group, float least) {
  return (p.groups_in_tile == 1 ? group : group / 4) * kSearchTile +
         (__float_as_uint(least) & 0xff);
}

TSR_DEVICE int member_of(SearchParams const& p, int group, int i) {
  if (p.groups_in_tile == 1) return group * kSearchTile + i;
  return group / 4 * kSearchTile + i / 2 * 8 + group % 4 * 2 + i % 2;
}

TSR_DEVICE void score_query(SearchParams const& p, int query, Key (&lists)[2][kLargestK]) {
  constexpr int kMostDoubts = 2 * kLargestK, kInFlight = 4;
  int const lane = threadIdx.x % 32, members = kSearchTile / p.groups_in_tile;
  Record const* const records = p.records + int64_t(query) * p.groups;
  auto for_records = [&](auto act) {
    auto read = [&](int group) { return group < p.groups ? records[group] : Record{NAN, NAN}; };
#pragma unroll 1
    for (int group = lane; group - lane < p.groups;) {
      Record own[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) own[i] = read(group + 32 * i);
#pragma unroll 1
      for (int i = 0; i < kInFlight && group - lane < p.groups; ++i, group += 32) {
        act(group, own[0]);
#pragma unroll
        for (int j = 1; j < kInFlight; ++j) own[j - 1] = own[j];
      }
    }
  };
  auto key_in = [&](int group, Record x) {
    return group < p.groups ? key_of(x.least, group) : kNoKey;
  };

  Ranking groups{lists[0], p.k, kNoKey}, points{lists[1], p.k, kNoKey};
  groups.clear(), points.clear();
  bool const is_unranked = isnan(p.queries.factors[query]);
  for_records([&](int group, Record x) { groups.offer(key_in(group, x)); });
  for (int i = lane; i - lane < p.k; i += 32) {
    Key const key = i < p.k ? groups.keys[i] : kNoKey;
    int const best = key == kNoKey ? -1 : best_of(p, unsigned(key), value_of(key));
    points.offer(is_unranked ? key_of(NAN, i) : measure(p, query, best));
  }
  if (is_unranked) return points.write(p, query);

  float const threshold = threshold_of(p, query, points.limit);
  int* const doubts = reinterpret_cast<int*>(lists[0]);
  int count = 0, cost = 0;
  for_records([&](int group, Record x) {
    bool const is_whole = x.second <= threshold;
    bool const is_doubt = is_whole || x.least <= threshold && key_in(group, x) > groups.limit;
    unsigned const all = __ballot_sync(kWholeWarp, is_doubt);
    if (!all || count > kMostDoubts) return;
    int const place = count + __popc(all & (1u << lane) - 1);
    if (is_doubt && place < kMostDoubts) doubts[place] = group;
    count += __popc(all),
        cost += __popc(all) + members * __popc(__ballot_sync(kWholeWarp, is_whole));
  });
  if (count > kMostDoubts || cost > p.most_measured || threshold == INFINITY) {
    // Recovery sums in another order, so a distance may round the other way there. A sum of
    // products may cancel, and then differ by more.
    bool const has_limit = threshold < INFINITY && p.metric == kEuclidean;
    Key const limit = has_limit ? points.limit + (Key(4) << 32) : kNoKey;
    if (lane == 0) p.doubtful[atomicAdd(p.doubtful_count, 1)] = {limit, threshold, query};
    return;
  }
  __syncwarp();
  for (int i = lane; i - lane < count; i += 32) {
    int const group = i < count ? doubts[i] : -1;
    Record const x = group < 0 ? Record{NAN, NAN} : records[group];
    int const best = best_of(p, group, x.least);
    // The first step measures these groups' best points, and the others all the rest of one group.
    unsigned whole = __ballot_sync(kWholeWarp, x.second <= threshold);
    int point = group >= 0 && key_in(group, x) > groups.limit ? best : -1;
    for (int member = lane;; member += 32) {
      points.offer(measure(p, query, point));
      if (member >= members) member = lane, whole &= whole - 1;
      if (!whole) break;
      point = member_of(p, __shfl_sync(kWholeWarp, group, __ffs(whole) - 1), member);
      if (point == __shfl_sync(kWholeWarp, best, __ffs(whole) - 1)) point = -1;
    }
  }
  points.write(p, query);
}

// For k = 1, eight lanes can finish a query if its best point leaves no other in doubt. Returns
// whether they did.
TSR_DEVICE bool settles_at_once(SearchParams const& p, int query) {
  Record const* const records = p.records + int64_t(query) * p.groups;
  Record all = {INFINITY, INFINITY};
  int group = 0;
  auto see = [&](Record x, int own) {
    if (x.least < all.least || x.least == all.least && own < group) group = own;
    merge(all, x);
  };
#pragma unroll 4
  for (int own = threadIdx.x % kSharers; own < p.groups; own += kSharers) see(records[own], own);
#pragma unroll
  for (int lanes = 1; lanes < kSharers; lanes *= 2) {
    see({shuffle_xor(all.least, lanes), shuffle_xor(all.second, lanes)}, shuffle_xor(group, lanes));
  }
  int const best = min(best_of(p, group, all.least), p.points.rows - 1);
  Key key = key_of(distance_of(p.metric, sum_of_terms(p, query, best)), best);
  bool const settles = all.second > threshold_of(p, query, key);
  if (settles && threadIdx.x % kSharers == 0) write_neighbour(p, query, key);
  return settles;
}

// A warp takes one query, or four if most will settle at once.
TSR_DEVICE void score(SearchParams const& p) {
  __shared__ Key lists[kScoreWarps][2][kLargestK];
  int const warp = warp_uniform(threadIdx.x / 32);
  int const first = (blockIdx.x * kScoreWarps + warp) * p.queries_in_warp;
  begin_kernel();
  if (first >= p.queries.rows) return;
  unsigned left = 1;  // a bit for each query's first lane
  if (p.queries_in_warp > 1) {
    int const query = first + threadIdx.x % 32 / kSharers;
    bool const settles = settles_at_once(p, min(query, p.queries.rows - 1));
    left = __ballot_sync(kWholeWarp, !settles && query < p.queries.rows) & 0x01010101;
  }
#pragma unroll 1
  for (; left; left &= left - 1) score_query(p, first + __ffs(left) / kSharers, lists[warp]);
}

}  // namespace tsr::nearest
