#include "ttrace/tensor_bytes.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/sub.h>

#include <algorithm>

namespace ttrace {
namespace {

at::Tensor as_tensor(std::span<std::byte> bytes, at::ScalarType type) {
  const auto count = static_cast<std::int64_t>(bytes.size() / c10::elementSize(type));
  return at::from_blob(bytes.data(), {count}, at::TensorOptions(type));
}

}  // namespace

bool is_contiguous_on_host(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

/// It takes the rest of a row, whole rows, and the start of another.
void copy_range(const at::Tensor& tensor, std::int64_t first, const at::Tensor& out) {
  const std::int64_t count = out.numel();
  if (count == tensor.numel()) {
    out.view(tensor.sizes()).copy_(tensor);
    return;
  }
  if (tensor.dim() > 1 && tensor.is_contiguous()) return copy_range(tensor.view(-1), first, out);
  const std::int64_t row_size = tensor.numel() / tensor.size(0);
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t row = (first + done) / row_size;
    const std::int64_t column = (first + done) % row_size;
    const std::int64_t rows = column == 0 ? (count - done) / row_size : 0;
    const std::int64_t size =
        rows > 0 ? rows * row_size : std::min(count - done, row_size - column);
    copy_range(rows > 0 ? tensor.narrow(0, row, rows) : tensor.select(0, row), column,
               out.narrow(0, done, size));
    done += size;
  }
}

ByteSource bytes_of(const at::Tensor& tensor) {
  if (is_contiguous_on_host(tensor))
    return {static_cast<const std::byte*>(tensor.const_data_ptr())};
  return {.read = [tensor](std::int64_t offset, std::span<std::byte> out) {
    copy_range(tensor, offset / tensor.element_size(), as_tensor(out, tensor.scalar_type()));
  }};
}

ByteSource bytes_of_update(const at::Tensor& before, const at::Tensor& after, at::ScalarType wide) {
  return {.read = [old = before.view(-1), after, wide](std::int64_t offset,
                                                       std::span<std::byte> bytes) {
    at::Tensor out = as_tensor(bytes, wide);
    const std::int64_t first = offset / out.element_size();
    const bool direct = is_contiguous_on_host(after) && after.scalar_type() == wide;
    if (!direct) copy_range(after, first, out);
    at::sub_out(out, direct ? after.view(-1).narrow(0, first, out.numel()) : out,
                old.narrow(0, first, out.numel()));
  }};
}

}  // namespace ttrace
