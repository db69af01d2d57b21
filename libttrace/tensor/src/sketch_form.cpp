#include "ttrace/sketch_form.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "ttrace/error.h"

namespace ttrace {
namespace {

constexpr std::int64_t kShortestRow = 32;
/// Shorter rows take in the next dim, as those of one attention head or of a kernel do.
constexpr std::int64_t kLongRow = 256;
/// Halves of such a row, as a fused gate and value, begin at a multiple of the fold.
constexpr std::int64_t kRegularRow = std::int64_t{2} * kFoldLength;
/// An irregular row this long is a vocabulary, which has no fused parts.
constexpr std::int64_t kVocabulary = 1024;
/// Fewer rows than this give too few numbers to estimate an error from, unless each keeps its fold.
constexpr std::int64_t kFewRows = 256;
constexpr std::int64_t kParameterSamples = 256;
constexpr std::int64_t kMaskSamples = 4096;

int row_dims_of(const Shape& shape, bool activation) {
  // The first two dims of an activation count samples and tokens. So does a later one that is
  // longer than both.
  const std::size_t kept = activation ? 2 : 1;
  std::size_t first = shape.size() - 1;
  for (auto length = shape.back(); first > kept && length < kLongRow; length *= shape[--first]) {
    if (activation && shape[first - 1] > std::max(shape[0], shape[1])) break;
  }
  return static_cast<int>(shape.size() - first);
}

}  // namespace

SketchForm choose_sketch(const TensorId& id, DType dtype, const Shape& shape, std::int64_t stored) {
  const bool mask = id.module.ends_with(kDropoutModule) && id.role == Role::output;
  if (shape.size() < 2 || stored == 0 || (!is_floating(dtype) && !mask) || is_op(id.module) ||
      id.module.ends_with(kTopkModule) || (mask && stored <= kMaskSamples))
    return {};
  const bool activation = is_activation(id.role);
  const int row_dims = row_dims_of(shape, activation);
  const auto length = element_count({shape.end() - row_dims, shape.end()});
  const bool regular = length % kRegularRow == 0;
  if (length < (regular ? kShortestRow : kVocabulary)) return {};
  // Only a fold can be shifted to any column, and only a fold tells an expert's tokens apart.
  const bool keeps_fold =
      !regular || element_count(shape) / length <= kFewRows || (activation && shape.size() == 2);
  std::int64_t samples = mask ? kMaskSamples : 0;
  if (!activation && size_of(dtype) > 1) samples = std::min(kParameterSamples, (stored + 7) / 8);
  return {static_cast<std::uint8_t>(row_dims),
          static_cast<std::uint8_t>(keeps_fold ? kFoldLength : 1),
          static_cast<std::uint16_t>(samples)};
}

SketchExtent::SketchExtent(SketchForm sketch, DType dtype, const Shape& shape, Slice range)
    : form(sketch), sample_dtype(dtype), number_dtype(dtype == DType::f64 ? dtype : DType::f32) {
  for (const auto extent : std::span(shape).last(form.row_dims)) row_length *= extent;
  rows = {range.begin / row_length, (range.end + row_length - 1) / row_length};
}

std::string to_string(SketchForm form) {
  if (!form) return {};
  const std::string text = fmt::format("{} {} {}", form.row_dims, form.width, form.samples);
  return form.rounded == DType::f64 ? text : fmt::format("{} {}", text, to_string(form.rounded));
}

SketchForm parse_sketch_form(std::string_view text) {
  if (text.empty()) return {};
  std::istringstream words{std::string(text)};
  unsigned row_dims = 0;
  unsigned width = 0;
  SketchForm form;
  std::string rounded;
  words >> row_dims >> width >> form.samples >> rounded;
  form.row_dims = static_cast<std::uint8_t>(row_dims);
  form.width = static_cast<std::uint8_t>(width);
  form.rounded = parse_dtype(rounded).value_or(DType::f64);
  if (to_string(form) != text || (width != 1 && width != kFoldLength) || !is_floating(form.rounded))
    throw Error(fmt::format("'{}' describes no sketch", text.substr(0, 200)), {}, "");
  return form;
}

}  // namespace ttrace
