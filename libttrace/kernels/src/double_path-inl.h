// Compares any operands in double precision. Included once per instruction set.
#if defined(TTRACE_DOUBLE_PATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TTRACE_DOUBLE_PATH_INL_H
#undef TTRACE_DOUBLE_PATH_INL_H
#else
#define TTRACE_DOUBLE_PATH_INL_H
#endif

#include <cmath>

#include "ttrace/row_difference.h"
#include "widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ttrace::HWY_NAMESPACE {
namespace {

/// One tensor against one tensor. Only then are masks and integers beyond 2^53 treated specially.
inline bool is_plain_pair(const Operands& operands) {
  return operands.reference.size() == 1 && operands.candidate.size() == 1 &&
         operands.reference.front().weight == 1 && operands.moments.empty() &&
         !operands.round_reference;
}

/// `size` must be a multiple of twice the lanes. With `kFinite` nothing is checked, so a NaN or an
/// infinity makes the sums non-finite.
template <bool kFinite>
HWY_INLINE Sums sum_vectors(const double* rs, const double* cs, std::size_t size) {
  const Doubles tag;
  auto even = zero_sums(tag);
  auto odd = zero_sums(tag);
  std::int64_t non_finite = 0;
  const auto add = [&](std::size_t i, VectorSums<Doubles>& sums) HWY_ATTR {
    auto r = hn::LoadU(tag, rs + i);
    auto c = hn::LoadU(tag, cs + i);
    if constexpr (!kFinite) {
      const auto finite = hn::And(hn::IsFinite(r), hn::IsFinite(c));
      const auto same = hn::Or(hn::Eq(r, c), hn::And(hn::IsNaN(r), hn::IsNaN(c)));
      non_finite +=
          static_cast<std::int64_t>(kDoubleLanes - hn::CountTrue(tag, hn::Or(finite, same)));
      r = hn::IfThenElseZero(finite, r);
      c = hn::IfThenElseZero(finite, c);
    }
    sums.add(r, hn::Sub(c, r));
  };
  for (std::size_t i = 0; i < size; i += 2 * kDoubleLanes) {
    add(i, even);
    add(i + kDoubleLanes, odd);
  }
  return {lane_sum(tag, hn::Add(even.dd, odd.dd)), lane_sum(tag, hn::Add(even.dr, odd.dr)),
          lane_sum(tag, hn::Add(even.rr, odd.rr)), non_finite};
}

HWY_INLINE Sums sum_doubles(const double* rs, const double* cs, std::size_t size) {
  Sums sums;
  const std::size_t whole = size - (size % (2 * kDoubleLanes));
  if (whole > 0) {
    sums = sum_vectors<true>(rs, cs, whole);
    if (!std::isfinite(sums.dd + sums.rr)) sums = sum_vectors<false>(rs, cs, whole);
  }
  for (std::size_t i = whole; i < size; ++i) {
    const double r = rs[i];
    const double c = cs[i];
    if (std::isfinite(r) && std::isfinite(c)) {
      sums.dd += (c - r) * (c - r);
      sums.dr += (c - r) * r;
      sums.rr += r * r;
    } else if (r != c && !(std::isnan(r) && std::isnan(c))) {
      ++sums.non_finite;
    }
  }
  return sums;
}

/// Widens a sum, and pads it with zeros to whole vectors.
inline void widen_sum(std::span<const Addend> addends, std::int64_t index, std::size_t size,
                      bool masks, Chunk& out) {
  for (std::size_t k = 0; k < addends.size(); ++k) {
    const auto& [values, weight] = addends[k];
    widen_into(values, index, size, {weight, masks ? mask_limit(values.dtype) : kNaN, k > 0},
               out.data());
  }
  for (std::size_t i = size; i % kDoubleLanes != 0; ++i) out[i] = 0;
}

inline void round_chunk(Rounding<Doubles> round, std::size_t size, Chunk& chunk) {
  const Doubles tag;
  for (std::size_t i = 0; i < size; i += kDoubleLanes) {
    hn::Store(round(hn::Load(tag, &chunk[i])), tag, &chunk[i]);
  }
}

/// Zeroes the elements whose moments disagree, and returns how many those are.
inline std::int64_t drop_disagreeing(std::span<const MomentPair> moments, std::int64_t r_index,
                                     std::int64_t c_index, std::size_t size, Chunk& rs, Chunk& cs) {
  const Doubles tag;
  // NOLINTBEGIN(*-member-init): filled before they are read
  HWY_ALIGN Chunk reference_moment;
  HWY_ALIGN Chunk candidate_moment;
  HWY_ALIGN Chunk kept;
  // NOLINTEND(*-member-init)
  // Candidates that are not finite always stay, so this keeps the padding out of the count.
  for (std::size_t i = size; i % kDoubleLanes != 0; ++i) cs[i] = kNaN;
  std::size_t dropped = 0;
  for (const MomentPair& moment : moments) {
    widen_sum(std::array{Addend{moment.reference}}, r_index, size, false, reference_moment);
    widen_sum(std::array{Addend{moment.candidate, moment.scale}}, c_index, size, false,
              candidate_moment);
    const auto agreement = hn::Set(tag, moment.agreement);
    const bool first = &moment == &moments.front();
    const bool last = &moment == &moments.back();
    for (std::size_t i = 0; i < size; i += kDoubleLanes) {
      const auto expected = hn::Load(tag, &reference_moment[i]);
      const auto gap = hn::Abs(hn::Sub(hn::Load(tag, &candidate_moment[i]), expected));
      auto keep = hn::Le(gap, hn::Mul(agreement, hn::Abs(expected)));
      if (!first) keep = hn::And(keep, hn::MaskFromVec(hn::Load(tag, &kept[i])));
      if (!last) {
        hn::Store(hn::VecFromMask(tag, keep), tag, &kept[i]);
        continue;
      }
      const auto c = hn::Load(tag, &cs[i]);
      const auto drop = hn::AndNot(keep, hn::IsFinite(c));
      dropped += hn::CountTrue(tag, drop);
      hn::Store(hn::IfThenZeroElse(drop, hn::Load(tag, &rs[i])), tag, &rs[i]);
      hn::Store(hn::IfThenZeroElse(drop, c), tag, &cs[i]);
    }
  }
  return static_cast<std::int64_t>(dropped);
}

inline std::int64_t drop_fills(double limit, std::size_t size, Chunk& rs, Chunk& cs) {
  std::int64_t dropped = 0;
  for (std::size_t i = 0; i < size; ++i) {
    if (!((rs[i] >= limit && cs[i] >= limit) || (rs[i] <= -limit && cs[i] <= -limit))) continue;
    rs[i] = cs[i] = 0;
    ++dropped;
  }
  return dropped;
}

/// As `add_row_differences`. The run is widened in chunks, whatever its rows are.
HWY_NOINLINE inline RunTotal add_rows_in_double(const Operands& operands, const RowRun& run,
                                                Sums* row) {
  const bool plain_pair = is_plain_pair(operands);
  const Values reference = operands.reference.front().values;
  const Values candidate = operands.candidate.front().values;
  const bool wide_integers =
      plain_pair && reference.dtype == DType::i64 && candidate.dtype == DType::i64;
  std::optional<Rounding<Doubles>> rounding;
  if (operands.round_reference && Rounding<Doubles>::changes_values(*operands.round_reference)) {
    rounding = Rounding<Doubles>(*operands.round_reference);
  }
  // NOLINTBEGIN(*-member-init): filled before they are read
  HWY_ALIGN Chunk rs;
  HWY_ALIGN Chunk cs;
  // NOLINTEND(*-member-init)
  Sums total;
  std::int64_t count = run.size;
  auto row_rest = static_cast<std::size_t>(run.row_length - run.column);
  for (std::int64_t at = 0; at < run.size; at += kChunk) {
    const auto size = static_cast<std::size_t>(std::min(kChunk, run.size - at));
    const std::int64_t r_index = run.reference + at;
    const std::int64_t c_index = run.candidate + at;
    widen_sum(operands.reference, r_index, size, plain_pair, rs);
    widen_sum(operands.candidate, c_index, size, plain_pair, cs);
    if (rounding) round_chunk(*rounding, size, rs);
    if (!operands.moments.empty()) {
      count -= drop_disagreeing(operands.moments, r_index, c_index, size, rs, cs);
    }
    if (operands.fill_limit) count -= drop_fills(*operands.fill_limit, size, rs, cs);
    for (std::size_t i = 0; i < size;) {
      const std::size_t length = std::min(row_rest, size - i);
      Sums sums = sum_doubles(&rs[i], &cs[i], length);
      // Doubles cannot tell neighbouring integers apart beyond 2^53.
      if (wide_integers && sums.dd == 0 &&
          std::memcmp(reference.at(r_index).data + (8 * i), candidate.at(c_index).data + (8 * i),
                      8 * length) != 0) {
        sums.dd = 1;
      }
      *row += sums;
      total += sums;
      i += length;
      row_rest -= length;
      if (row_rest == 0) {
        ++row;
        row_rest = static_cast<std::size_t>(run.row_length);
      }
    }
  }
  return {total, count};
}

}  // namespace
}  // namespace ttrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
