#include "ttrace/collector.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "ttrace/difference.h"
#include "ttrace/error.h"
#include "ttrace/host_memory.h"
#include "ttrace/limits.h"
#include "ttrace/tensor_bytes.h"

namespace ttrace {
namespace {

using TypePair = std::pair<at::ScalarType, DType>;

constexpr std::array<TypePair, 12> kTypes = {{
    {at::kDouble, DType::f64},
    {at::kFloat, DType::f32},
    {at::kHalf, DType::f16},
    {at::kBFloat16, DType::bf16},
    {at::kFloat8_e4m3fn, DType::e4m3},
    {at::kFloat8_e5m2, DType::e5m2},
    {at::kLong, DType::i64},
    {at::kInt, DType::i32},
    {at::kShort, DType::i16},
    {at::kChar, DType::i8},
    {at::kByte, DType::u8},
    {at::kBool, DType::boolean},
}};

// Traces hold dense values. A sparse tensor is made dense in host memory. An expanded one is copied
// piece by piece, so it may be larger.
constexpr double kMaxSparseBytes = 0x1p30;
constexpr double kMaxExpandedBytes = 0x1p34;

bool is_subclass(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

std::string why_not_stored(const at::Tensor& tensor) {
  if (is_subclass(tensor)) return "it is of a tensor subclass that ttrace cannot open";
  if (tensor.is_nested()) return "it is a nested tensor";
  if (tensor.is_meta()) return "it is on the meta device";
  if (tensor.layout() == at::kStrided && tensor.numel() > 0 &&
      (!tensor.has_storage() || tensor.storage().nbytes() == 0)) {
    return "its memory had been freed";
  }
  if (!dtype_of(c10::toRealValueType(tensor.scalar_type()))) {
    return std::string("its dtype, ") + c10::toString(tensor.scalar_type()) + ", is not supported";
  }
  if (tensor.dim() + (tensor.is_complex() ? 1 : 0) > kMaxDims) return "it has over 32 dims";
  const double bytes = static_cast<double>(tensor.numel()) * static_cast<double>(tensor.itemsize());
  if (tensor.layout() != at::kStrided) {
    if (bytes > kMaxSparseBytes) return "it is sparse, and would take over 1 GiB if dense";
  } else if (bytes > kMaxExpandedBytes && bytes > static_cast<double>(tensor.storage().nbytes())) {
    return "it is expanded, and would take over 16 GiB if dense";
  }
  return {};
}

/// A sparse tensor is made dense on the host, because device memory is scarcer.
at::Tensor strided(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided ? tensor : tensor.cpu().to_dense();
}

at::Tensor copy_to_host(const at::Tensor& tensor) {
  const at::Tensor dense = strided(tensor);
  const auto memory = allocate_host(dense.numel() * dense.element_size());
  return at::from_blob(
             memory.get(), dense.sizes(), [memory](void*) {},
             at::TensorOptions(dense.scalar_type()))
      .copy_(dense);
}

void set_dtype_and_shape(Record& record, at::IntArrayRef sizes, at::ScalarType type) {
  record.dtype = dtype_of(c10::toRealValueType(type)).value_or(DType::f32);
  if (!record.flat) record.shape = sizes.vec();
  if (!c10::isComplexType(type)) return;
  record.shape.push_back(2);
  if (record.flat) record.flat = Slice{2 * record.flat->begin, 2 * record.flat->end};
}

/// Adds the record with the values that `open(record)` gives, or with the reason why it has none.
/// Nothing that goes wrong with one tensor may end the job's step.
template <typename Open>
void add_to(Sink& sink, Record record, const LocalTensor& local, Open open) {
  record.layout.insert(record.layout.begin(), local.layout.begin(), local.layout.end());
  try {
    if (record.missing.empty()) record.missing = why_not_stored(local.tensor);
    if (record.missing.empty()) {
      const UnobservedGuard unobserved;
      const ByteSource source = open(record);
      if (record.missing.empty()) return sink.add(record, source);
    }
  } catch (const std::exception& failure) {
    const std::string_view what = failure.what();
    record.missing =
        std::string("it could not be copied: ").append(what.substr(0, what.find('\n')));
  }
  record.shape.clear();
  record.flat.reset();
  sink.add(std::move(record), {});
}

double relative_error(const at::Tensor& from, const at::Tensor& to, DType dtype) {
  const auto values = [&](const at::Tensor& host) {
    return Values{static_cast<const std::byte*>(host.const_data_ptr()), dtype};
  };
  const Sums sums = difference(values(from), values(to), to.numel());
  return sums.dd == 0 ? 0 : std::min(std::sqrt(sums.dd / sums.rr), 1e30);
}

}  // namespace

LocalTensor to_local(const at::Tensor& tensor, const Unwrap& unwrap) {
  LocalTensor local{.tensor = tensor};
  if (is_subclass(tensor) && unwrap) {
    const at::DisableRecordFunctionGuard unrecorded;
    local = unwrap(tensor);
  }
  if (!is_subclass(local.tensor)) {
    const UnobservedGuard unobserved;
    local.tensor = local.tensor.detach();
  }
  return local;
}

UnobservedGuard::UnobservedGuard()
    : no_grad_(false), excluded_(c10::python_ks | c10::autocast_dispatch_keyset) {}

std::optional<DType> dtype_of(at::ScalarType type) {
  const auto* found = std::ranges::find(kTypes, type, &TypePair::first);
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

at::ScalarType scalar_type_of(DType dtype) {
  const auto* found = std::ranges::find(kTypes, dtype, &TypePair::second);
  return found == kTypes.end() ? at::kFloat : found->first;
}

at::Tensor Collector::stored_values(Record& record, const at::Tensor& tensor) const {
  if (!twin_of_) return strided(tensor);
  ExactValues exact = twin_of_(record.id.role, strided(tensor));
  record.twin = exact.dtypes;
  return std::move(exact.values);
}

void Collector::add(Record record, const LocalTensor& local, const at::Tensor& substitute) {
  const auto sink = open_sink();
  if (!sink) return;
  at::Tensor values;
  add_to(*sink, std::move(record), local, [&](Record& filled) {
    values = stored_values(filled, local.tensor);
    if (local.scale.defined() && local.scale.numel() == 1) {
      filled.scale = local.scale.item<double>();
    } else if (local.scale.defined()) {
      const auto wide = twin_of_ ? at::kDouble : at::kFloat;
      values = values.to(at::kCPU, wide).div(local.scale.to(at::kCPU, wide));
    }
    set_dtype_and_shape(filled, values.sizes(), values.scalar_type());
    if (substitute.defined()) {
      filled.replaced = relative_error(copy_to_host(substitute.to(values.scalar_type())),
                                       copy_to_host(values), filled.dtype);
    }
    return bytes_of(values);
  });
}

Collector::Snapshot Collector::snapshot(const at::Tensor& tensor) {
  if (!open_sink()) return {};
  try {
    if (!why_not_stored(tensor).empty()) return {};
    const UnobservedGuard unobserved;
    Record unused{.id = {.role = Role::master}};
    at::Tensor copy = copy_to_host(stored_values(unused, tensor));
    const std::scoped_lock lock(mutex_);
    snapshots_.push_back(std::move(copy));
    return {snapshots_.size() - 1};
  } catch (const std::exception&) {
    return {};  // `add_update` records that it is missing.
  }
}

at::Tensor Collector::copy_of(Snapshot snapshot, bool release) {
  if (in_forked_child()) return {};
  const std::scoped_lock lock(mutex_);
  if (snapshot.row >= snapshots_.size()) return {};
  return release ? std::move(snapshots_[snapshot.row]) : snapshots_[snapshot.row];
}

bool Collector::changed(Snapshot before, const at::Tensor& tensor) {
  const at::Tensor old = copy_of(before, false);
  const at::Tensor now = copy_of(snapshot(tensor), true);
  if (!old.defined() || !now.defined() || old.nbytes() != now.nbytes()) return true;
  return old.nbytes() > 0 &&
         std::memcmp(old.const_data_ptr(), now.const_data_ptr(), old.nbytes()) != 0;
}

void Collector::add_update(Record record, Snapshot before, const LocalTensor& after) {
  const auto sink = open_sink();
  if (!sink) return;
  const at::Tensor old = copy_of(before, true);
  add_to(*sink, std::move(record), after, [&](Record& filled) {
    if (!old.defined() || old.sizes() != after.tensor.sizes()) {
      filled.missing = old.defined() ? "its shape changed in the step"
                                     : "its value before the step could not be copied";
      return ByteSource{};
    }
    const auto wide = c10::promoteTypes(old.scalar_type(), at::kFloat);
    set_dtype_and_shape(filled, old.sizes(), wide);
    return bytes_of_update(old, stored_values(filled, after.tensor), wide);
  });
}

std::optional<HeldStep> Collector::commit(Header header, std::vector<Call> calls) {
  if (const auto sink = open_sink()) return sink->commit(std::move(header), std::move(calls));
  throw Error("step " + std::to_string(header.step) + " can no longer be stored",
              {in_forked_child() ? "this process was forked inside the block" : "it was abandoned"},
              "let the process that entered the block leave it");
}

void Collector::close() {
  // A forked child has the sink's locks but not its thread, and must not touch the parent's file.
  if (in_forked_child()) {
    if (sink_) std::ignore = new std::shared_ptr(std::move(sink_));
    return;
  }
  std::shared_ptr<Sink> sink;
  std::vector<at::Tensor> snapshots;
  const std::scoped_lock lock(mutex_);
  sink.swap(sink_);
  snapshots.swap(snapshots_);
}

std::shared_ptr<Sink> Collector::open_sink() {
  if (in_forked_child()) return nullptr;
  const std::scoped_lock lock(mutex_);
  return sink_;
}

}  // namespace ttrace
