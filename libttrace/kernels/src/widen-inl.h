// Converts to double precision, and checks values. Included once per instruction set.
#if defined(TTRACE_WIDEN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TTRACE_WIDEN_INL_H
#undef TTRACE_WIDEN_INL_H
#else
#define TTRACE_WIDEN_INL_H
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ttrace::HWY_NAMESPACE {
namespace {

/// Small enough for a few buffers of this many doubles to stay in the L1 cache.
constexpr std::int64_t kChunk = 512;
using Chunk = std::array<double, kChunk>;

/// The elements that are widened in one step.
constexpr std::size_t kWidenStep = 4 * kDoubleLanes;

struct WidenOptions {
  double weight = 1;
  double mask = kNaN;       ///< Values at or below it become minus infinity, unless accumulating.
  bool accumulate = false;  ///< Add to the output instead of overwriting it.
};

template <DType kType, bool kAccumulate, bool kMasks>
HWY_INLINE void widen_steps(const std::byte* data, std::size_t size, const WidenOptions& options,
                            double* out) {
  const Doubles tag;
  const auto weight = hn::Set(tag, options.weight);
  const auto mask = hn::Set(tag, options.mask);
  for (const double* end = out + size; out != end;) {
    prefetch<kWidenStep * kSize<kType>>(data + (kChunk * kSize<kType>));
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kWidenStep; i += kDoubleLanes) {
      const auto value = load_doubles<kType>(data + (i * kSize<kType>));
      auto result = hn::Mul(value, weight);
      if constexpr (kAccumulate) result = hn::Add(result, hn::LoadU(tag, out + i));
      if constexpr (kMasks)
        result = hn::IfThenElse(hn::Le(value, mask), hn::Set(tag, -kInfinity), result);
      hn::StoreU(result, tag, out + i);
    }
    data += kWidenStep * kSize<kType>;
    out += kWidenStep;
  }
}

/// `size` must be a multiple of the step.
template <DType kType>
void widen_vectors(const std::byte* data, std::size_t size, const WidenOptions& options,
                   double* out) {
  if (options.accumulate) return widen_steps<kType, true, false>(data, size, options, out);
  if constexpr (is_floating(kType)) {
    if (!std::isnan(options.mask)) return widen_steps<kType, false, true>(data, size, options, out);
  }
  widen_steps<kType, false, false>(data, size, options, out);
}

inline auto widen_function(DType dtype) {
  switch (stored_as(dtype)) {
    case DType::f64: return widen_vectors<DType::f64>;
    case DType::f32: return widen_vectors<DType::f32>;
    case DType::f16: return widen_vectors<DType::f16>;
    case DType::bf16: return widen_vectors<DType::bf16>;
    case DType::e4m3: return widen_vectors<DType::e4m3>;
    case DType::e5m2: return widen_vectors<DType::e5m2>;
    case DType::i64: return widen_vectors<DType::i64>;
    case DType::i32: return widen_vectors<DType::i32>;
    case DType::i16: return widen_vectors<DType::i16>;
    case DType::i8: return widen_vectors<DType::i8>;
    default: return widen_vectors<DType::u8>;
  }
}

/// Touches no memory beyond `size` elements, on either side.
inline void widen_into(Values values, std::int64_t index, std::size_t size,
                       const WidenOptions& options, double* out) {
  const auto function = widen_function(values.dtype);
  const std::size_t rest = size % kWidenStep;
  const std::size_t whole = size - rest;
  function(values.at(index).data, whole, options, out);
  if (rest == 0) return;
  std::array<std::byte, kWidenStep * sizeof(double)> stored = {};
  std::array<double, kWidenStep> widened = {};
  std::memcpy(stored.data(), values.at(index + static_cast<std::int64_t>(whole)).data,
              rest * size_of(values.dtype));
  if (options.accumulate) std::copy_n(out + whole, rest, widened.data());
  function(stored.data(), kWidenStep, options, widened.data());
  std::copy_n(widened.data(), rest, out + whole);
}

inline void widen_values(Values values, std::span<double> out) {
  widen_into(values, 0, out.size(), {}, out.data());
}

/// Whether no element has all of `exponent_bits` set, as NaN and infinity do.
template <typename Bits>
bool none_saturated(Bits exponent_bits, const std::byte* data, std::int64_t count) {
  const hn::ScalableTag<Bits> tag;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(tag));
  const auto pattern = hn::Set(tag, exponent_bits);
  for (; count >= lanes; count -= lanes, data += lanes * sizeof(Bits)) {
    hwy::Prefetch(data + kPrefetchBytes);
    if (!hn::AllFalse(tag, hn::Eq(hn::And(load_as<Bits>(tag, data), pattern), pattern)))
      return false;
  }
  for (; count > 0; --count, data += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, data, sizeof(Bits));
    if ((bits & exponent_bits) == exponent_bits) return false;
  }
  return true;
}

inline bool values_are_finite(Values values, std::int64_t count) {
  switch (stored_as(values.dtype)) {
    case DType::f64: return none_saturated<std::uint64_t>(0x7ffULL << 52U, values.data, count);
    case DType::f32: return none_saturated<std::uint32_t>(0xffU << 23U, values.data, count);
    case DType::f16: return none_saturated<std::uint16_t>(0x7c00, values.data, count);
    case DType::bf16: return none_saturated<std::uint16_t>(0x7f80, values.data, count);
    case DType::e4m3: return none_saturated<std::uint8_t>(0x7f, values.data, count);
    case DType::e5m2: return none_saturated<std::uint8_t>(0x7c, values.data, count);
    default: return true;
  }
}

/// `size` must be a multiple of the lanes.
template <typename Tag>
bool vectors_fit(Tag tag, const void* values, std::size_t size, DType dtype) {
  using Lane = hn::TFromD<Tag>;
  const bool rounds = Rounding<Tag>::changes_values(dtype);
  const Rounding<Tag> round(rounds ? dtype : DType::bf16);
  for (std::size_t i = 0; i < size; i += hn::Lanes(tag)) {
    const std::byte* next = static_cast<const std::byte*>(values) + (i * sizeof(Lane));
    hwy::Prefetch(next + kPrefetchBytes);
    const auto value = load_as<Lane>(tag, next);
    if (!hn::AllTrue(tag, hn::Eq(rounds ? round(value) : value, value))) return false;
  }
  return true;
}

inline bool values_fit(Values values, std::int64_t count, DType dtype) {
  std::int64_t at = 0;
  if (values.dtype == DType::f32) {
    at = count - (count % static_cast<std::int64_t>(kFloatLanes));
    if (!vectors_fit(Floats(), values.data, static_cast<std::size_t>(at), dtype)) return false;
  }
  HWY_ALIGN Chunk chunk;  // NOLINT(*-member-init): filled before it is read
  for (; at < count; at += kChunk) {
    const auto size = static_cast<std::size_t>(std::min(kChunk, count - at));
    const std::size_t padded = hwy::RoundUpTo(size, kDoubleLanes);
    widen_into(values, at, size, {}, chunk.data());
    std::fill(chunk.data() + size, chunk.data() + padded, 0);
    if (!vectors_fit(Doubles(), chunk.data(), padded, dtype)) return false;
  }
  return true;
}

}  // namespace
}  // namespace ttrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
