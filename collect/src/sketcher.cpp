#include "ttrace/sketcher.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "ttrace/collector.h"
#include "ttrace/sketch.h"
#include "ttrace/tensor_bytes.h"

namespace ttrace {
namespace {

/// The order of the sums. A difference has no squares.
enum SumIndex : std::uint8_t { kSamples, kFolds, kColumns, kSquares };

/// LibTorch's ops take about this many elements at a time, which bounds their temporaries.
constexpr std::int64_t kHostPiece = 1 << 16;
constexpr std::int64_t kDevicePiece = 1 << 23;

std::span<double> as_span(const at::Tensor& sums) {
  return {sums.mutable_data_ptr<double>(), static_cast<std::size_t>(sums.numel())};
}

/// One element from each of `count` equal stretches, at places that follow no row or column.
at::Tensor take_samples(const at::Tensor& tensor, std::int64_t count) {
  if (count == 0) return at::empty({0}, tensor.options());
  const std::int64_t stretch = tensor.numel() / count;
  const at::Tensor numbers = at::arange(count, tensor.options().dtype(at::kLong));
  return tensor.take(numbers.mul(2654435761).remainder(stretch).add(numbers, stretch));
}

void sum_with_kernel(const Record& record, const SketchExtent& extent, const at::Tensor& tensor,
                     std::span<const at::Tensor> sums) {
  const Values values{static_cast<const std::byte*>(tensor.const_data_ptr()), record.dtype};
  const Slice range = record.stored();
  const auto columns = as_span(sums[kColumns]);
  auto fold = as_span(sums[kFolds]).begin();
  auto squares = as_span(sums[kSquares]).begin();
  for (auto row = extent.rows.begin; row < extent.rows.end; ++row) {
    const auto begin = std::max(row * extent.row_length, range.begin);
    const auto end = std::min((row + 1) * extent.row_length, range.end);
    const auto column = begin % extent.row_length;
    const FoldOptions options{row_sign(record.id.role, row), may_hold_masks(record.id.role)};
    const FoldedRun run =
        fold_values(values.at(begin - range.begin), options, columns.subspan(column, end - begin));
    for (const double sum : shifted(run.fold, column)) *fold++ = options.weight * sum;
    *squares++ = run.squares;
  }
}

void sum_with_ops(const Record& record, const SketchExtent& extent, const at::Tensor& tensor,
                  std::span<const at::Tensor> sums) {
  const Slice range = record.stored();
  const std::int64_t length = extent.row_length;
  const auto at_once =
      std::max<std::int64_t>((tensor.is_cpu() ? kHostPiece : kDevicePiece) / length, 1);
  const DType dtype = record.sketch.rounded == DType::f64 ? record.dtype : record.sketch.rounded;
  for (auto row = extent.rows.begin; row < extent.rows.end; row += at_once) {
    const auto rows = std::min(at_once, extent.rows.end - row);
    const auto begin = std::max(row * length, range.begin);
    const auto end = std::min((row + rows) * length, range.end);
    at::Tensor piece = at::empty({end - begin}, tensor.options().dtype(scalar_type_of(dtype)));
    copy_range(tensor, begin - range.begin, piece);
    piece = piece.to(at::kDouble);
    if (piece.numel() < rows * length)
      piece = at::constant_pad_nd(piece, {begin - (row * length), ((row + rows) * length) - end});
    piece = piece.view({rows, length});
    if (may_hold_masks(record.id.role) && is_floating(dtype) && size_of(dtype) > 1)
      piece.masked_fill_(piece.le(-largest(dtype)), 0);
    for (const std::int64_t first : {0, 1})
      sums[kColumns].add_(piece.slice(0, first, rows, 2).sum(0),
                          row_sign(record.id.role, row + first));
    sums[kSquares].narrow(0, row - extent.rows.begin, rows).copy_(piece.square().sum(1));
    if (length % kFoldLength != 0)
      piece = at::constant_pad_nd(piece, {0, kFoldLength - (length % kFoldLength)});
    sums[kFolds]
        .narrow(0, row - extent.rows.begin, rows)
        .copy_(piece.view({rows, -1, kFoldLength}).sum(1));
  }
}

}  // namespace

SketchForm SketchPolicy::form_of(const Record& record) {
  const TensorId& id = record.id;
  if (watches_size_ && is_activation(id.role)) activation_bytes_ += record.bytes();
  if (activation_bytes_ > kLargeStepBytes) sketches_ = true;
  if (!sketches_ && !watches_size_) return {};
  DType used = record.dtype;
  if (id.role == Role::weight || id.role == Role::master || id.role == Role::final_value) {
    const std::scoped_lock lock(mutex_);
    const std::string name = join_name(id.module, id.path);
    if (id.role == Role::weight) weight_dtypes_[name] = record.dtype;
    if (weight_dtypes_.contains(name)) used = weight_dtypes_.at(name);
  }
  const auto names_it = [&](const std::string& pattern) {
    return pattern == id.module || matches(pattern, id.module);
  };
  if (!sketches_ || std::ranges::any_of(whole_, names_it) ||
      (keeps_weights_ && id.step == 0 && id.role == Role::weight))
    return {};
  SketchForm form = choose_sketch(id, record.dtype, record.shape, record.stored().size());
  // The next step's weight is then this very sketch, which a stale weight is not.
  if (form && size_of(used) > 1 && epsilon(used) > epsilon(record.dtype)) form.rounded = used;
  return form;
}

std::vector<at::Tensor> sum_for_sketch(const Record& record, const at::Tensor& tensor) {
  const SketchExtent extent(record.sketch, record.dtype, record.shape, record.stored());
  const auto wide = tensor.options().dtype(at::kDouble);
  std::vector sums = {take_samples(tensor, record.sketch.samples),
                      at::empty({extent.rows.size(), kFoldLength}, wide),
                      at::zeros({extent.row_length}, wide), at::empty({extent.rows.size()}, wide)};
  const bool in_place = is_contiguous_on_host(tensor) && record.sketch.rounded == DType::f64;
  (in_place ? sum_with_kernel : sum_with_ops)(record, extent, tensor, sums);
  return sums;
}

std::vector<at::Tensor> subtract_sums(std::span<const at::Tensor> after,
                                      std::span<const at::Tensor> before, at::ScalarType wide) {
  return {after[kSamples].to(wide).sub(before[kSamples].to(wide)),
          after[kFolds].sub(before[kFolds]), after[kColumns].sub(before[kColumns])};
}

std::vector<std::byte> finish_sketch(const Record& record, std::span<const at::Tensor> sums) {
  return encode_sketch({record.sketch, record.dtype, record.shape, record.stored()},
                       {static_cast<const std::byte*>(sums[kSamples].const_data_ptr()),
                        as_span(sums[kFolds]), as_span(sums[kColumns]),
                        sums.size() > kSquares ? as_span(sums[kSquares]) : std::span<double>()});
}

}  // namespace ttrace
