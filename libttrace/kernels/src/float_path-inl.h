// Decides which blocks FP32 can compare, and how. Read once for each instruction set.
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

using BlockFunction = void (*)(const std::byte*, const std::byte*, std::size_t, const Treatment&,
                               BlockSums&);

/// One for each kind of `Care`. FP8 comes with a scale and without masks, integers with neither.
struct BlockFunctions {
  BlockFunction plain = nullptr;
  BlockFunction scales = nullptr;
  BlockFunction masks = nullptr;
};

template <DType kR, DType kC>
constexpr BlockFunctions floating_functions() {
  if constexpr (kSize<kR> > 1 && kSize<kC> > 1) {
    return {float_block<kR, kC, Care::none>, float_block<kR, kC, Care::scales>,
            float_block<kR, kC, Care::masks>};
  } else {
    return {.scales = float_block<kR, kC, Care::scales>};
  }
}

template <DType kR>
HWY_INLINE BlockFunctions functions_against(DType candidate) {
  if constexpr (!HWY_NATIVE_FMA) {
    return {};  // A product that is rounded before the subtraction would lose the difference.
  } else if constexpr (number_format(kR).mantissa == 0) {
    return {candidate == kR ? float_block<kR, kR, Care::none> : nullptr};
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

/// Compares the blocks of two single addends. Each block is first tried in the way that suited the
/// one before, so a tensor full of masks or of tiny values is read once.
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
    if (moderate(weight_) && moderate(ratio_)) choose(0);
  }

  [[nodiscard]] bool usable() const { return function_ != nullptr; }

  /// Returns false, and adds nothing, if the block needs double precision.
  HWY_INLINE bool add(std::int64_t r_index, std::int64_t c_index, std::size_t size, Sums& sums) {
    if (size < kFloatLanes) return false;
    const std::byte* r = address(reference_, r_index);
    const std::byte* c = address(candidate_, c_index);
    BlockSums block;  // NOLINT(*-member-init): filled before it is read
    for (unsigned tried = 0;;) {
      function_(r, c, size, treatment_, block);
      const bool in_range = block.dd + block.rr < ceiling_;
      if (HWY_LIKELY(in_range && !block.vanished && !block.lone_mask)) break;
      tried |= 1U << way_;
      unsigned next = way_ | kMagnified;
      if (!in_range) next = way_ == next ? way_ & ~kMagnified : kMasked;
      if (block.lone_mask || (tried & (1U << next)) != 0 || !choose(next)) return false;
    }
    sums.dd += unit_ * block.dd;
    sums.dr += unit_ * block.dr;
    sums.rr += unit_ * block.rr;
    return true;
  }

 private:
  // A way to compare a block is a set of these flags.
  static constexpr unsigned kMasked = 1;
  static constexpr unsigned kMagnified = 2;

  /// Lifts the squares of round-off at 1e-30 into FP32's range.
  static constexpr double kGain = 0x1p80;

  /// Positive, and within FP32's range even with the gain.
  static bool moderate(double factor) { return factor > 0x1p-40 && factor < 0x1p40; }

  /// Returns false, and changes nothing, if these formats cannot be compared that way.
  HWY_INLINE bool choose(unsigned way) {
    const bool masked = (way & kMasked) != 0;
    const bool magnified = (way & kMagnified) != 0;
    const bool plain = way == 0 && ratio_ == 1 && functions_.plain != nullptr;
    const BlockFunction with_care = masked ? functions_.masks : functions_.scales;
    if (!plain && with_care == nullptr) return false;
    way_ = way;
    function_ = plain ? functions_.plain : with_care;
    unit_ = weight_ * weight_ * (magnified ? 1 / (kGain * kGain) : 1);
    const double gain = magnified ? kGain : 1;
    // A block that does not look for masks is lifted above the ceiling by one.
    const double mask =
        masked ? kInfinity : gain * std::max(reference_mask_, ratio_ * candidate_mask_);
    ceiling_ = std::min<double>(mask * mask / 4, std::numeric_limits<float>::max());
    if (plain) return true;
    const auto factor = static_cast<float>(ratio_ * gain);
    treatment_ = {static_cast<float>(reference_mask_), static_cast<float>(candidate_mask_),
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

  unsigned way_ = 0;
  BlockFunction function_ = nullptr;
  Treatment treatment_;
  double ceiling_ = 0;
  double unit_ = 1;
};

}  // namespace
}  // namespace ttrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
