// Compares one block of two tensors in FP32. Included once per instruction set.
#if defined(TTRACE_FLOAT_BLOCK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TTRACE_FLOAT_BLOCK_INL_H
#undef TTRACE_FLOAT_BLOCK_INL_H
#else
#define TTRACE_FLOAT_BLOCK_INL_H
#endif

#include <algorithm>

#include "lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ttrace::HWY_NAMESPACE {
namespace {

/// Few enough elements for FP32 sums to keep six digits.
constexpr std::int64_t kFloatBlock = 1024;
/// In a sum above this, squares that underflowed or were flushed to 0 are negligible.
constexpr float kUnderflowLimit = 0x1p-96F;

/// What is applied to the values before they are compared. `masks` also scales, and is slowest.
enum class Preprocess { none, scales, masks };
struct BlockOptions {
  float reference_mask = 0;  ///< See `mask_limit`.
  float candidate_mask = 0;
  float gain = 1;  ///< Multiplies the reference. A power of two.
  /// The candidate's factor as a high and a low part: rounded to one float, it would add a bias.
  float factor = 1;
  float factor_rest = 0;
};

struct BlockSums {
  float dd;
  float dr;
  float rr;
  bool underflowed;     ///< The squares of some nonzero values were lost.
  bool one_sided_mask;  ///< An element is masked on one side only.
};

template <Preprocess kPreprocess>
class FloatAccumulator {
 public:
  using Vector = hn::Vec<Floats>;

  HWY_INLINE explicit FloatAccumulator(const BlockOptions& options)
      : options_(options),
        first_(zero_sums(Floats())),
        second_(first_),
        any_d_(hn::Zero(Floats())),
        any_r_(any_d_),
        one_sided_(hn::FirstN(Floats(), 0)) {}

  /// Two accumulators alternate, to hide the latency of the additions.
  template <std::size_t kSet>
  HWY_INLINE void add(Vector r, Vector c) {
    const Floats tag;
    if constexpr (kPreprocess == Preprocess::masks) {
      const auto r_masked = hn::Le(r, hn::Set(tag, options_.reference_mask));
      const auto c_masked = hn::Le(c, hn::Set(tag, options_.candidate_mask));
      one_sided_ = hn::Or(one_sided_, hn::Xor(r_masked, c_masked));
      r = hn::IfThenZeroElse(r_masked, r);
      c = hn::IfThenZeroElse(c_masked, c);
    }
    Vector d;
    if constexpr (kPreprocess != Preprocess::none) {
      r = hn::Mul(r, hn::Set(tag, options_.gain));
      d = hn::MulAdd(c, hn::Set(tag, options_.factor_rest),
                     hn::MulSub(c, hn::Set(tag, options_.factor), r));
    } else {
      d = hn::Sub(c, r);
    }
    (kSet == 0 ? first_ : second_).add(r, d);
    any_d_ = hn::Or(any_d_, d);
    any_r_ = hn::Or(any_r_, r);
  }

  HWY_INLINE void finish(BlockSums& sums) const {
    const Floats tag;
    sums.dd = lane_sum(tag, hn::Add(first_.dd, second_.dd));
    sums.dr = lane_sum(tag, hn::Add(first_.dr, second_.dr));
    sums.rr = lane_sum(tag, hn::Add(first_.rr, second_.rr));
    sums.underflowed =
        (sums.dd < kUnderflowLimit && !hn::AllTrue(tag, hn::Eq(any_d_, hn::Zero(tag)))) ||
        (sums.rr < kUnderflowLimit && !hn::AllTrue(tag, hn::Eq(any_r_, hn::Zero(tag))));
    sums.one_sided_mask = kPreprocess == Preprocess::masks && !hn::AllFalse(tag, one_sided_);
  }

 private:
  const BlockOptions& options_;
  VectorSums<Floats> first_;
  VectorSums<Floats> second_;
  Vector any_d_;
  Vector any_r_;
  hn::Mask<Floats> one_sided_;
};

/// The block must fill at least one vector.
template <DType kR, DType kC, Preprocess kPreprocess>
void float_block(const std::byte* r, const std::byte* c, std::size_t size,
                 const BlockOptions& options, BlockSums& sums) {
  const Floats tag;
  FloatAccumulator<kPreprocess> accumulator(options);
  std::size_t i = 0;
  for (; i + (2 * kFloatLanes) <= size; i += 2 * kFloatLanes) {
    const std::byte* rs = r + (i * kSize<kR>);
    const std::byte* cs = c + (i * kSize<kC>);
    prefetch<2 * kFloatLanes * kSize<kR>>(rs + kPrefetchBytes);
    prefetch<2 * kFloatLanes * kSize<kC>>(cs + kPrefetchBytes);
    if constexpr (kR == DType::bf16 && kC == DType::bf16) {
      // Sums need no order, and the even and odd elements come apart without a shuffle.
      const hn::RebindToUnsigned<Floats> words;
      const auto upper = hn::Set(words, 0xffff0000U);
      const auto r_pairs = load_as<std::uint32_t>(tag, rs);
      const auto c_pairs = load_as<std::uint32_t>(tag, cs);
      accumulator.template add<0>(hn::BitCast(tag, hn::ShiftLeft<16>(r_pairs)),
                                  hn::BitCast(tag, hn::ShiftLeft<16>(c_pairs)));
      accumulator.template add<1>(hn::BitCast(tag, hn::And(r_pairs, upper)),
                                  hn::BitCast(tag, hn::And(c_pairs, upper)));
    } else {
      accumulator.template add<0>(load_floats<kR>(tag, rs), load_floats<kC>(tag, cs));
      accumulator.template add<1>(load_floats<kR>(tag, rs + (kFloatLanes * kSize<kR>)),
                                  load_floats<kC>(tag, cs + (kFloatLanes * kSize<kC>)));
    }
  }
  // The last vector ends with the block, and its lanes that were already counted are zeroed.
  for (; i < size; i += kFloatLanes) {
    const std::size_t start = std::min(i, size - kFloatLanes);
    const auto counted = hn::FirstN(tag, i - start);
    accumulator.template add<0>(
        hn::IfThenZeroElse(counted, load_floats<kR>(tag, r + (start * kSize<kR>))),
        hn::IfThenZeroElse(counted, load_floats<kC>(tag, c + (start * kSize<kC>))));
  }
  accumulator.finish(sums);
}

}  // namespace
}  // namespace ttrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
