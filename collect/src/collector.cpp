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

constexpr std::int64_t kSmallSnapshotBytes = 1 << 18;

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

std::string why_not_copied(const std::exception& failure) {
  const std::string_view what = failure.what();
  return std::string("it could not be copied: ").append(what.substr(0, what.find('\n')));
}

void add_as_missing(Sink& sink, Record record) {
  record.shape.clear();
  record.flat.reset();
  record.sketch = {};
  sink.add(std::move(record), {});
}

/// A queued tensor is stored during a later one's call, which must not get its failure.
CopyQueue::Deliver delivery_to(std::shared_ptr<Sink> sink, Record record) {
  return [sink = std::move(sink), record = std::move(record)](auto on_host) mutable {
    try {
      if (!record.sketch) return sink->add(record, bytes_of(on_host.front()));
      sink->add(record, {finish_sketch(record, on_host).data()});
    } catch (const std::exception& failure) {
      record.missing = why_not_copied(failure);
      add_as_missing(*sink, record);
    }
  };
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

/// Nothing that goes wrong with one tensor may end the job's step.
template <typename Store>
void Collector::add_with(Record record, const LocalTensor& local, Store store) {
  const auto sink = open_sink();
  if (!sink) return;
  record.layout.insert(record.layout.begin(), local.layout.begin(), local.layout.end());
  const UnobservedGuard unobserved;
  try {
    if (record.missing.empty()) record.missing = why_not_stored(local.tensor);
    if (record.missing.empty()) store(sink, record);
    if (record.missing.empty()) return;
  } catch (const std::exception& failure) {
    record.missing = why_not_copied(failure);
  }
  copies_.push({}, [sink, record](auto) { add_as_missing(*sink, record); });
}

void Collector::store_whole(const std::shared_ptr<Sink>& sink, const Record& record,
                            const at::Tensor& values) {
  // A queued tensor needs a copy on its own device. Without room for one, it is read where it lies.
  if ((values.is_cuda() || !copies_.empty()) && record.bytes() <= CopyQueue::kMaxBytes) {
    try {
      return copies_.push({values.clone(at::MemoryFormat::Contiguous)}, delivery_to(sink, record));
    } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch)
    }
  }
  copies_.flush();
  sink->add(record, bytes_of(values));
}

void Collector::add(Record record, const LocalTensor& local, const at::Tensor& substitute,
                    Keep keep) {
  add_with(std::move(record), local, [&](const auto& sink, Record& filled) {
    at::Tensor values = stored_values(filled, local.tensor);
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
    if (keep != Keep::whole && !values.is_complex()) filled.sketch = policy_.form_of(filled);
    if (!filled.sketch) return store_whole(sink, filled, values);
    copies_.push(sum_for_sketch(filled, values), delivery_to(sink, filled));
  });
}

Collector::Snapshot Collector::snapshot(const at::Tensor& tensor,
                                        const std::optional<Record>& update) {
  if (!open_sink()) return {};
  try {
    if (!why_not_stored(tensor).empty()) return {};
    const UnobservedGuard unobserved;
    Kept kept{update.value_or(Record{.id = {.role = Role::update}})};
    const at::Tensor values = stored_values(kept.record, tensor);
    set_dtype_and_shape(kept.record, values.sizes(), values.scalar_type());
    if (update && !values.is_complex()) kept.record.sketch = policy_.form_of(kept.record);
    if (kept.record.sketch) {
      kept.parts = sum_for_sketch(kept.record, values);
    } else {
      // A small copy stays on the device, for which the step then need not wait.
      const bool small = kept.record.bytes() <= kSmallSnapshotBytes;
      kept.parts = {small ? values.clone(at::MemoryFormat::Contiguous) : copy_to_host(values)};
    }
    const std::scoped_lock lock(mutex_);
    snapshots_.push_back(std::move(kept));
    return {snapshots_.size() - 1};
  } catch (const std::exception&) {
    return {};  // `add_update` records that it is missing.
  }
}

Collector::Kept Collector::copy_of(Snapshot snapshot, bool release) {
  if (in_forked_child()) return {};
  const std::scoped_lock lock(mutex_);
  if (snapshot.row >= snapshots_.size()) return {};
  return release ? std::move(snapshots_[snapshot.row]) : snapshots_[snapshot.row];
}

bool Collector::changed(Snapshot before, const at::Tensor& tensor) {
  const Kept old = copy_of(before, false);
  const Kept now =
      copy_of(snapshot(tensor, old.record.sketch ? std::optional(old.record) : std::nullopt), true);
  const UnobservedGuard unobserved;
  const auto same_bits = [](const at::Tensor& a, const at::Tensor& b) {
    return a.nbytes() == b.nbytes() &&
           (a.nbytes() == 0 ||
            std::memcmp(a.cpu().const_data_ptr(), b.cpu().const_data_ptr(), a.nbytes()) == 0);
  };
  return old.parts.empty() || !std::ranges::equal(old.parts, now.parts, same_bits);
}

void Collector::add_update(Record record, Snapshot before, const LocalTensor& after) {
  const Kept old = copy_of(before, true);
  add_with(std::move(record), after, [&](const auto& sink, Record& filled) {
    const at::Tensor values = stored_values(filled, after.tensor);
    set_dtype_and_shape(filled, values.sizes(), values.scalar_type());
    if (old.parts.empty() || old.record.shape != filled.shape || old.record.flat != filled.flat) {
      filled.missing = old.parts.empty() ? "its value before the step could not be copied"
                                         : "its shape changed in the step";
      return;
    }
    filled.sketch = old.record.sketch;
    const auto sums = filled.sketch ? sum_for_sketch(filled, values) : std::vector<at::Tensor>();
    const auto wide = c10::promoteTypes(old.parts.front().scalar_type(), at::kFloat);
    filled.dtype = dtype_of(c10::toRealValueType(wide)).value_or(DType::f32);
    if (filled.sketch)
      return copies_.push(subtract_sums(sums, old.parts, wide), delivery_to(sink, filled));
    if (old.record.bytes() <= kSmallSnapshotBytes)
      return store_whole(sink, filled, values.to(wide).sub(old.parts.front()));
    copies_.flush();
    sink->add(filled, bytes_of_update(old.parts.front(), values, wide));
  });
}

std::optional<HeldStep> Collector::commit(Header header, std::vector<Call> calls) {
  if (const auto sink = open_sink()) {
    const UnobservedGuard unobserved;
    copies_.flush();
    return sink->commit(std::move(header), std::move(calls));
  }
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
  copies_.clear();
  std::shared_ptr<Sink> sink;
  std::vector<Kept> snapshots;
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
