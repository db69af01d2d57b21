// Decides which blocks FP32 can compare, and how. Included once per instruction set.
#if defined(TTRACE_FLOAT_PATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TTRACE_FLOAT_PATH_INL_H
#undef TTRACE_FLOAT_PATH_INL_H
#else
#define TTRACE_FLOAT_PATH_INL_H
#endif

#include "float_block-inl.h"
#include "ttrace/row_difference.h"

HWY_BEFORE_NAMESPACE();
namespace ttrace::HWY_NAMESPACE {
namespace {

using BlockFunction = void (*)(const std::byte*, const std::byte*, std::size_t, const BlockOptions&,
                               BlockSums&);

/// One for each kind of `Preprocess`. FP8 comes with a scale and without masks, integers with
/// neither.
struct BlockFunctions {
  BlockFunction plain = nullptr;
  BlockFunction scales = nullptr;
  BlockFunction masks = nullptr;
};

template <DType kR, DType kC>
constexpr BlockFunctions floating_functions() {
  if constexpr (kSize<kR> > 1 && kSize<kC> > 1) {
    return {float_block<kR, kC, Preprocess::none>, float_block<kR, kC, Preprocess::scales>,
            float_block<kR, kC, Preprocess::masks>};
  } else {
    return {.scales = float_block<kR, kC, Preprocess::scales>};
  }
}

template <DType kR>
HWY_INLINE BlockFunctions functions_against(DType candidate) {
  if constexpr (!HWY_NATIVE_FMA) {
    return {};  // A product that is rounded before the subtraction would lose the difference.
  } else if constexpr (!is_floating(kR)) {
    return {candidate == kR ? float_block<kR, kR, Preprocess::none> : nullptr};
  } else {
    switch (candidate) {
      case DType::f32: return floating_functions<kR, DType::f32>();
      case DType::bf16: return floating_functions<kR, DType::bf16>();
      case DType::f16: return floating_functions<kR, DType::f16>();
      case DType::e4m3: return floating_functions<kR, DType::e4m3>();
      case DType::e5m2: return floating_functions<kR, DType::e5m2>();
      default: return {};
    }
  }
}

HWY_INLINE BlockFunctions block_functions(DType reference, DType candidate) {
  candidate = stored_as(candidate);
  switch (stored_as(reference)) {
    case DType::f32: return functions_against<DType::f32>(candidate);
    case DType::bf16: return functions_against<DType::bf16>(candidate);
    case DType::f16: return functions_against<DType::f16>(candidate);
    case DType::e4m3: return functions_against<DType::e4m3>(candidate);
    case DType::e5m2: return functions_against<DType::e5m2>(candidate);
    case DType::i16: return functions_against<DType::i16>(candidate);
    case DType::i8: return functions_against<DType::i8>(candidate);
    case DType::u8: return functions_against<DType::u8>(candidate);
    default: return {};
  }
}

/// Compares two tensors block by block in FP32. Each block is first tried in the mode that suited
/// the one before, so a tensor full of masks or of tiny values is read once.
class FloatPath {
 public:
  HWY_INLINE FloatPath(const Addend& reference, const Addend& candidate, bool masks)
      : reference_(reference.values),
        candidate_(candidate.values),
        functions_(block_functions(reference_.dtype, candidate_.dtype)),
        weight_(reference.weight),
        ratio_(weight_ == 1 ? candidate.weight : candidate.weight / weight_),
        reference_mask_(masks ? mask_limit(reference_.dtype) : -kInfinity),
        candidate_mask_(masks ? mask_limit(candidate_.dtype) : -kInfinity) {
    if (is_safe_factor(weight_) && is_safe_factor(ratio_)) choose(0);
  }

  [[nodiscard]] bool usable() const { return function_ != nullptr; }

  /// Returns false, and adds nothing, if the block needs double precision.
  HWY_INLINE bool add(std::int64_t r_index, std::int64_t c_index, std::size_t size, Sums& sums) {
    if (size < kFloatLanes) return false;
    const std::byte* r = reference_.at(r_index).data;
    const std::byte* c = candidate_.at(c_index).data;
    BlockSums block;  // NOLINT(*-member-init): filled before it is read
    for (unsigned tried = 0;;) {
      function_(r, c, size, options_, block);
      const bool in_range = block.dd + block.rr < ceiling_;
      if (HWY_LIKELY(in_range && !block.underflowed && !block.one_sided_mask)) break;
      tried |= 1U << mode_;
      unsigned next = mode_ | kAmplified;
      if (!in_range) next = mode_ == next ? mode_ & ~kAmplified : kMasked;
      if (block.one_sided_mask || (tried & (1U << next)) != 0 || !choose(next)) return false;
    }
    sums.dd += unit_ * block.dd;
    sums.dr += unit_ * block.dr;
    sums.rr += unit_ * block.rr;
    return true;
  }

 private:
  // A mode is a set of these flags.
  static constexpr unsigned kMasked = 1;
  static constexpr unsigned kAmplified = 2;

  /// Lifts the squares of round-off at 1e-30 into FP32's range.
  static constexpr double kGain = 0x1p80;

  /// Positive, and within FP32's range even with the gain.
  static bool is_safe_factor(double factor) { return factor > 0x1p-40 && factor < 0x1p40; }

  /// Returns false, and changes nothing, if these dtypes cannot be compared in that mode.
  HWY_INLINE bool choose(unsigned mode) {
    const bool masked = (mode & kMasked) != 0;
    const bool amplified = (mode & kAmplified) != 0;
    const bool plain = mode == 0 && ratio_ == 1 && functions_.plain != nullptr;
    const BlockFunction preprocessing = masked ? functions_.masks : functions_.scales;
    if (!plain && preprocessing == nullptr) return false;
    mode_ = mode;
    function_ = plain ? functions_.plain : preprocessing;
    unit_ = weight_ * weight_ * (amplified ? 1 / (kGain * kGain) : 1);
    const double gain = amplified ? kGain : 1;
    // In a mode that ignores masks, a single masked value takes the sums above the ceiling.
    const double mask =
        masked ? kInfinity : gain * std::max(reference_mask_, ratio_ * candidate_mask_);
    ceiling_ = std::min<double>(mask * mask / 4, std::numeric_limits<float>::max());
    if (plain) return true;
    const auto factor = static_cast<float>(ratio_ * gain);
    options_ = {static_cast<float>(reference_mask_), static_cast<float>(candidate_mask_),
                static_cast<float>(gain), factor, static_cast<float>((ratio_ * gain) - factor)};
    return true;
  }

  Values reference_;
  Values candidate_;
  BlockFunctions functions_;
  double weight_;  ///< The reference's. It is factored out of the sums.
  double ratio_;
  double reference_mask_;
  double candidate_mask_;

  unsigned mode_ = 0;
  BlockFunction function_ = nullptr;
  BlockOptions options_;
  double ceiling_ = 0;
  double unit_ = 1;
};

}  // namespace
}  // namespace ttrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
