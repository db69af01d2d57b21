// Loads numbers of any dtype into vectors. Included once per instruction set.
#if defined(TTRACE_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TTRACE_LANES_INL_H
#undef TTRACE_LANES_INL_H
#else
#define TTRACE_LANES_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "ttrace/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace ttrace::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Doubles = hn::ScalableTag<double>;
constexpr std::size_t kFloatLanes = hn::MaxLanes(Floats());
constexpr std::size_t kDoubleLanes = hn::MaxLanes(Doubles());
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

template <DType kType>
constexpr std::size_t kSize = size_of(kType);

/// The prefetch distance. The processor's own prefetching stops at the end of a page.
constexpr std::size_t kPrefetchBytes = 1024;

template <std::size_t kBytes>
HWY_INLINE void prefetch(const std::byte* data) {
  for (std::size_t line = 0; line < kBytes; line += 64) hwy::Prefetch(data + line);
}

/// Values at or below this count as minus infinity, as in an additive attention mask.
constexpr double mask_limit(DType dtype) {
  return is_floating(dtype) && size_of(dtype) > 1 ? -largest(dtype) : -kInfinity;
}

/// As many elements as `Tag` has lanes. They are loaded as bytes, because `h5repack` does not align
/// values even to their own size.
template <typename Stored, typename Tag>
HWY_INLINE auto load_as(Tag /*tag*/, const std::byte* data) {
  const hn::Rebind<Stored, Tag> stored;
#if HWY_TARGET == HWY_SCALAR
  Stored value;
  std::memcpy(&value, data, sizeof(value));
  return hn::Set(stored, value);
#else
  const hn::Repartition<std::uint8_t, decltype(stored)> bytes;
  return hn::BitCast(stored, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(data)));
#endif
}

template <typename Tag, typename Bits>
HWY_INLINE auto from_half(Tag tag, Bits bits) {
  const auto value = hn::PromoteTo(tag, hn::BitCast(hn::Rebind<hwy::float16_t, Tag>(), bits));
#if !HWY_NATIVE_FMA || !(HWY_ARCH_X86 || HWY_ARCH_ARM_A64)
  // Without an instruction for it, Highway converts infinity and NaN to finite numbers.
  const hn::RebindToUnsigned<Tag> words;
  const auto exponent = hn::Set(words, 0x7c00U);
  const auto wide = hn::PromoteTo(words, bits);
  const auto special =
      hn::BitCast(tag, hn::Or(hn::ShiftLeft<13>(wide), hn::Set(words, 0xffU << 23U)));
  return hn::IfThenElse(hn::RebindMask(tag, hn::Eq(hn::And(wide, exponent), exponent)),
                        hn::CopySign(special, value), value);
#else
  return value;
#endif
}

/// Exact for the dtypes of up to 16 bits, and for FP32.
template <DType kType, typename Tag>
HWY_INLINE auto load_floats(Tag tag, const std::byte* data) {
  const hn::Rebind<std::uint16_t, Tag> halves;
  const hn::RebindToSigned<Tag> integers;
  if constexpr (kType == DType::f32) {
    return load_as<float>(tag, data);
  } else if constexpr (kType == DType::bf16) {
    const auto bits = hn::PromoteTo(integers, load_as<std::uint16_t>(tag, data));
    return hn::BitCast(tag, hn::ShiftLeft<16>(bits));
  } else if constexpr (kType == DType::f16) {
    return from_half(tag, load_as<std::uint16_t>(tag, data));
  } else if constexpr (kType == DType::e5m2) {
    return from_half(tag,
                     hn::ShiftLeft<8>(hn::PromoteTo(halves, load_as<std::uint8_t>(tag, data))));
  } else if constexpr (kType == DType::e4m3) {
    // Shifted so, the bits are those of an FP16 number 256 times as small, but for a second copy of
    // the sign in the exponent's top bit. That bit is cleared, unless NaN's ones carry into it.
    const auto extended =
        hn::PromoteTo(hn::Rebind<std::int16_t, Tag>(), load_as<std::int8_t>(tag, data));
    const auto bits = hn::ShiftLeft<7>(hn::BitCast(halves, extended));
    const auto flip = hn::And(hn::Add(bits, hn::Set(halves, 0x80)), hn::Set(halves, 0x4000));
    return hn::Mul(from_half(tag, hn::Xor(bits, flip)), hn::Set(tag, 256));
  } else {
    using Byte = std::conditional_t<kType == DType::i8, std::int8_t, std::uint8_t>;
    using Stored = std::conditional_t<kType == DType::i16, std::int16_t, Byte>;
    return hn::ConvertTo(tag, hn::PromoteTo(integers, load_as<Stored>(tag, data)));
  }
}

template <DType kType>
HWY_INLINE auto load_doubles(const std::byte* data) {
  const Doubles tag;
  if constexpr (kType == DType::f64) {
    return load_as<double>(tag, data);
  } else if constexpr (kType == DType::i64) {
    return hn::ConvertTo(tag, load_as<std::int64_t>(tag, data));
  } else if constexpr (kType == DType::i32) {
    return hn::PromoteTo(tag, load_as<std::int32_t>(tag, data));
  } else {
    return hn::PromoteTo(tag, load_floats<kType>(hn::Rebind<float, Doubles>(), data));
  }
}

template <typename Tag>
HWY_INLINE auto lane_sum(Tag tag, hn::Vec<Tag> vector) {
  return hn::GetLane(hn::SumOfLanes(tag, vector));
}

template <typename Tag>
struct VectorSums {
  hn::Vec<Tag> dd;
  hn::Vec<Tag> dr;
  hn::Vec<Tag> rr;

  HWY_INLINE void add(hn::Vec<Tag> r, hn::Vec<Tag> d) {
    dd = hn::MulAdd(d, d, dd);
    dr = hn::MulAdd(d, r, dr);
    rr = hn::MulAdd(r, r, rr);
  }
};

/// Braces would not do: NEON's vectors have a constructor that leaves them undefined.
template <typename Tag>
HWY_INLINE VectorSums<Tag> zero_sums(Tag tag) {
  return {hn::Zero(tag), hn::Zero(tag), hn::Zero(tag)};
}

/// `round_to` for vectors.
template <typename Tag>
class Rounding {
 public:
  using Lane = hn::TFromD<Tag>;
  static constexpr int kMantissa = std::numeric_limits<Lane>::digits - 1;

  /// The dtype must be a floating one, and coarser than the lanes'.
  explicit Rounding(DType dtype)
      : shift_(kMantissa - dtype_info(dtype).mantissa),
        min_normal_(static_cast<Lane>(smallest_subnormal(dtype) / epsilon(dtype))),
        magic_(
            static_cast<Lane>(smallest_subnormal(dtype) / std::numeric_limits<Lane>::epsilon())) {}

  [[nodiscard]] static bool changes_values(DType dtype) {
    return is_floating(dtype) && dtype_info(dtype).mantissa < kMantissa;
  }

  HWY_INLINE hn::Vec<Tag> operator()(hn::Vec<Tag> value) const {
    const Tag tag;
    const hn::RebindToUnsigned<Tag> words;
    const auto lost = (hwy::MakeUnsigned<Lane>{1} << shift_) - 1;
    const auto size = hn::Abs(value);
    const auto bits = hn::BitCast(words, size);
    const auto odd = hn::And(hn::ShiftRightSame(bits, shift_), hn::Set(words, 1));
    const auto raised = hn::Add(hn::Add(bits, odd), hn::Set(words, lost / 2));
    const auto normal = hn::BitCast(tag, hn::AndNot(hn::Set(words, lost), raised));
    const auto subnormal = hn::Sub(hn::Add(size, hn::Set(tag, magic_)), hn::Set(tag, magic_));
    const auto is_normal = hn::Ge(size, hn::Set(tag, min_normal_));
    return hn::CopySignToAbs(hn::IfThenElse(is_normal, normal, subnormal), value);
  }

 private:
  int shift_;
  Lane min_normal_;
  Lane magic_;  ///< Its last bit is worth the dtype's smallest step.
};

}  // namespace
}  // namespace ttrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
