#include "twins/twin_store.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cstring>

namespace ttrace::twins {
namespace {

constexpr std::size_t kMaxLeaks = 100;
/// Each twin counts for this much more than its values, so that small ones are freed too.
constexpr std::size_t kBytesPerTwin = 4096;

/// `like`'s elements in another storage. This is no op, so it costs little.
at::Tensor view_like(const at::Tensor& like, c10::Storage storage, at::ScalarType type) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), like.key_set(),
                                                       c10::scalarTypeToTypeMeta(type));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                    like.storage_offset());
  return view;
}

std::int64_t value_count(const at::Tensor& tensor) {
  const auto size = c10::elementSize(c10::toRealValueType(tensor.scalar_type()));
  return static_cast<std::int64_t>(tensor.storage().nbytes() / size);
}

/// All values of the tensor's storage, as real numbers.
at::Tensor whole_storage(const at::Tensor& tensor) {
  at::Tensor whole =
      view_like(tensor, tensor.storage(), c10::toRealValueType(tensor.scalar_type()));
  whole._set_conj(false);
  whole._set_neg(false);
  whole.unsafeGetTensorImpl()->set_sizes_contiguous({value_count(tensor)});
  whole.unsafeGetTensorImpl()->set_storage_offset(0);
  return whole;
}

/// The part of `whole_storage` that the tensor's elements lie in.
Slice extent_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  std::int64_t last = tensor.storage_offset();
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim)
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  const std::int64_t parts = tensor.is_complex() ? 2 : 1;
  return {parts * tensor.storage_offset(), parts * (last + 1)};
}

bool overlap(const Slice& a, const Slice& b) { return a.begin < b.end && b.begin < a.end; }

/// An expanded tensor cannot be written to, and need not be read more than once.
at::Tensor without_repeats(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || std::ranges::count(tensor.strides(), 0) == 0) return tensor;
  auto sizes = tensor.sizes().vec();
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (tensor.strides()[dim] == 0) sizes[dim] = 1;
  }
  return tensor.as_strided(sizes, tensor.strides());
}

/// Where `real` is not its twin, rounded. Undefined if it is so everywhere.
at::Tensor stale_elements(const at::Tensor& real, const at::Tensor& wide) {
  const at::Tensor rounded = at::empty_like(real).copy_(wide);
  if (real.numel() == 0 ||
      (real.is_cpu() && real.is_non_overlapping_and_dense() && !real.is_conj() && !real.is_neg() &&
       std::memcmp(real.const_data_ptr(), rounded.const_data_ptr(), real.nbytes()) == 0))
    return {};
  // FP8 has few kernels of its own, and NaN has many bit patterns.
  const auto type = real.itemsize() == 1 ? at::kFloat : real.scalar_type();
  const at::Tensor ours = real.to(type);
  const at::Tensor expected = rounded.to(type);
  at::Tensor stale = ours.ne(expected);
  if (!stale.any().item<bool>()) return {};
  stale.logical_and_(ours.isnan().logical_and_(expected.isnan()).logical_not_());
  return stale.any().item<bool>() ? stale : at::Tensor();
}

/// Gives those elements of the twin the real values, and returns whether that may have cost digits.
bool repair(const at::Tensor& real, const at::Tensor& wide) {
  const at::Tensor stale = stale_elements(real, wide);
  if (!stale.defined()) return false;
  const at::Tensor values = real.to(wide.scalar_type());
  wide.copy_(values.where(stale, wide));
  return !are_short(values);
}

}  // namespace

RealOpsGuard::RealOpsGuard()
    : excluded_(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks |
                c10::autocast_dispatch_keyset | c10::DispatchKeySet(kFlag)) {}

bool RealOpsGuard::is_active() { return c10::impl::tls_is_dispatch_key_excluded(kFlag); }

void wait_for_stream(c10::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

at::ScalarType wide_type(at::ScalarType type) {
  if (type == at::kComplexFloat) return at::kComplexDouble;
  const auto dtype = dtype_of(type);
  return dtype && is_floating(*dtype) ? at::kDouble : type;
}

bool is_dense(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && tensor.layout() == at::kStrided &&
         !tensor.key_set().has(c10::DispatchKey::Python) && !tensor.is_nested() &&
         !tensor.is_meta() && !tensor._is_zerotensor() && !tensor.is_quantized() &&
         extent_of(tensor).end <= value_count(tensor);
}

bool is_narrow(const at::Tensor& tensor) {
  return tensor.defined() && wide_type(tensor.scalar_type()) != tensor.scalar_type() &&
         is_dense(tensor);
}

DType value_dtype(const at::Tensor& real) {
  return dtype_of(c10::toRealValueType(real.scalar_type())).value_or(DType::f64);
}

bool are_short(const at::Tensor& values) {
  if (values.is_complex()) return false;
  const at::Tensor sixteenths = values.to(at::kDouble).nan_to_num(0, 0, 0).mul_(16);
  return sixteenths.equal(sixteenths.round().clamp_(-4096, 4096));
}

TwinStore::Key TwinStore::key_of(const at::Tensor& real) {
  return {real.storage().unsafeGetStorageImpl(), c10::toRealValueType(real.scalar_type())};
}

bool TwinStore::has_twin(const at::Tensor& tensor) const {
  return twinned_dtype(tensor) != DType::f64;
}

DType TwinStore::twinned_dtype(const at::Tensor& tensor) const {
  DType dtype = DType::f64;
  const auto* storage = key_of(tensor).first;
  const std::scoped_lock lock(mutex_);
  for (auto at = twins_.lower_bound({storage, at::kByte});
       at != twins_.end() && at->first.first == storage; ++at)
    dtype = coarser(dtype, dtype_of(at->first.second).value_or(dtype));
  return dtype;
}

c10::Storage TwinStore::find(const at::Tensor& real) {
  c10::Storage wide;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = twins_.find(key_of(real));
    if (found == twins_.end()) return {};
    wide = found->second.wide;
    if (found->second.address == real.storage().data() &&
        std::cmp_equal(wide.nbytes() / sizeof(double), value_count(real)))
      return wide;
  }
  // The storage was resized or moved, which may or may not have kept its values.
  const at::Tensor values = whole_storage(real);
  const at::Tensor old = whole_storage(view_like(values, wide, at::kDouble));
  const at::Tensor fresh = values.to(at::kDouble);
  const auto kept = std::min(old.numel(), fresh.numel());
  repair(values.narrow(0, 0, kept), fresh.narrow(0, 0, kept).copy_(old.narrow(0, 0, kept)));
  insert(real, fresh.storage());
  return fresh.storage();
}

void TwinStore::insert(const at::Tensor& real, c10::Storage wide) {
  std::vector<Twin> dead;  // Freed after the lock.
  const std::scoped_lock lock(mutex_);
  coarsest_ = coarser(coarsest_, value_dtype(real));
  new_bytes_ += wide.nbytes() + kBytesPerTwin;
  if (16 * new_bytes_ > kept_bytes_) {
    new_bytes_ = kept_bytes_ = 0;
    for (auto at = twins_.begin(); at != twins_.end();) {
      const auto alive = at->second.real.expired() ? nullptr : at->first.first;
      if (alive == nullptr || alive->nbytes() == 0) {
        dead.push_back(std::move(at->second));
        at = twins_.erase(at);
      } else {
        kept_bytes_ += (at++)->second.wide.nbytes() + kBytesPerTwin;
      }
    }
  }
  Twin& twin =
      twins_.try_emplace(key_of(real), Twin{real.storage().getWeakStorageImpl()}).first->second;
  twin.wide = std::move(wide);
  twin.address = real.storage().data();
}

at::Tensor TwinStore::target(const at::Tensor& real) {
  c10::Storage wide = find(real);
  if (!wide) insert(real, wide = whole_storage(real).to(at::kDouble).storage());
  return view_like(real, std::move(wide), wide_type(real.scalar_type()));
}

at::Tensor TwinStore::read(const at::Tensor& real, std::string_view op) {
  const bool narrow = is_narrow(real);
  if (c10::Storage found = narrow ? find(real) : c10::Storage()) {
    at::Tensor wide = view_like(real, std::move(found), wide_type(real.scalar_type()));
    if (!is_in_flight(real)) verify(real, wide, op);
    return wide;
  }
  if (const DType other = twinned_dtype(real); other != DType::f64 && real.numel() > 0)
    add_leak({Leak::Kind::bytes, other, std::string(op)});
  if (!narrow) return real;
  // Memory that torch does not own, such as a mapped data set, is widened only as far as it is
  // read.
  return is_inside_step() && real.storage().resizable() ? target(real)
                                                        : real.to(wide_type(real.scalar_type()));
}

void TwinStore::verify(const at::Tensor& real, const at::Tensor& wide, std::string_view op) {
  if (!repair(without_repeats(real), without_repeats(wide))) return;
  Leak leak{.kind = Leak::Kind::kernel, .op = std::string(op)};
  {
    const std::scoped_lock lock(mutex_);
    leak.precision = coarsest_;  // The kernel may have read any tensor.
    if (const auto found = twins_.find(key_of(real)); found != twins_.end())
      leak.line = found->second.origin;
  }
  add_leak(std::move(leak));
}

void TwinStore::round_back(const at::Tensor& real, const at::Tensor& wide, Roundings sources) {
  if (real.sizes() != wide.sizes()) {
    const std::int64_t parts = real.is_complex() ? 2 : 1;
    real.resize_({(extent_of(wide).end / parts) - real.storage_offset()});
    real.as_strided_(wide.sizes(), wide.strides());
    target(real).copy_(wide);
  }
  without_repeats(real).copy_(without_repeats(wide));
  note_roundings(real, wide, sources);
}

at::Tensor TwinStore::adopt(const at::Tensor& wide, at::ScalarType type, const at::Tensor& like,
                            Roundings sources) {
  at::Tensor real = like;
  if (!like.defined() || like.sizes() != wide.sizes()) {
    const at::Tensor values = whole_storage(wide).to(c10::toRealValueType(type));
    real = view_like(wide, values.storage(), type);
  } else {
    without_repeats(real).copy_(wide.strides() == real.strides() ? without_repeats(wide) : wide);
  }
  const bool alike = real.strides() == wide.strides() && value_count(real) == value_count(wide) &&
                     real.storage_offset() == wide.storage_offset() &&
                     real.is_conj() == wide.is_conj() && real.is_neg() == wide.is_neg();
  // A result may share its storage with an argument's twin, or with another result.
  if (alike && wide.storage().use_count() == 1 && !has_twin(real)) {
    insert(real, wide.storage());
  } else {
    without_repeats(target(real)).copy_(alike ? without_repeats(wide) : wide);
  }
  note_roundings(real, wide, sources);
  return real;
}

void TwinStore::widen(const at::Tensor& real) {
  const bool had_twin = bool(find(real));
  const at::Tensor wide = target(real);
  if (had_twin) without_repeats(wide).copy_(without_repeats(real));
  note_roundings(real, wide, {});
}

void TwinStore::copy_twins(const at::Tensor& from, const at::Tensor& to) {
  std::vector<at::ScalarType> types;
  {
    const auto* storage = key_of(from).first;
    const std::scoped_lock lock(mutex_);
    for (auto at = twins_.lower_bound({storage, at::kByte});
         at != twins_.end() && at->first.first == storage; ++at)
      types.push_back(at->first.second);
  }
  for (const at::ScalarType type : types) {
    const at::Tensor source = whole_storage(view_like(from, from.storage(), type));
    const at::Tensor copy = whole_storage(view_like(to, to.storage(), type));
    round_back(copy, target(copy).copy_(read(source, "aten::copy_")), roundings(source));
  }
}

void TwinStore::forget_if_plain(const at::Tensor& real) {
  const c10::Storage wide = find(real);
  const at::Tensor values = whole_storage(real);
  if (!wide || !values.to(at::kDouble).equal(view_like(values, wide, at::kDouble))) return;
  const std::scoped_lock lock(mutex_);
  if (const auto found = twins_.find(key_of(real));
      found != twins_.end() && found->second.transfers.empty())
    twins_.erase(found);
}

void TwinStore::begin_transfer(const at::Tensor& real, const std::shared_ptr<Transfer>& transfer) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = twins_.find(key_of(real)); found != twins_.end())
    found->second.transfers.emplace_back(extent_of(real), transfer);
}

void TwinStore::end_transfer(const at::Tensor& real, const Transfer* transfer) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = twins_.find(key_of(real)); found != twins_.end())
    std::erase_if(found->second.transfers, [&](auto& t) { return t.second.get() == transfer; });
}

bool TwinStore::is_in_flight(const at::Tensor& real) {
  std::vector<std::shared_ptr<Transfer>> writers;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = twins_.find(key_of(real));
    if (found == twins_.end()) return false;
    for (const auto& [part, transfer] : found->second.transfers) {
      if (overlap(part, extent_of(real))) writers.push_back(transfer);
    }
  }
  return !std::ranges::all_of(writers, &Transfer::try_finish);
}

void TwinStore::note_roundings(const at::Tensor& real, const at::Tensor& wide, Roundings sources) {
  const DType own = value_dtype(real);
  // A mask loses nothing in any dtype.
  if (epsilon(own) > epsilon(sources.lineage) && !wide.equal(real.to(wide.scalar_type())))
    sources.lineage = own;
  const Slice written = extent_of(real);
  const std::scoped_lock lock(mutex_);
  const auto found = twins_.find(key_of(real));
  if (found == twins_.end()) return;
  Twin& twin = found->second;
  twin.lineage = coarser(twin.lineage, sources.lineage);
  std::erase_if(twin.coarse_parts, [&](const auto& part) { return overlap(part.first, written); });
  if (epsilon(sources.digits) > epsilon(own))
    twin.coarse_parts.emplace_back(written, sources.digits);
}

Roundings TwinStore::roundings(const at::Tensor& real) const {
  Roundings known{.digits = value_dtype(real)};
  const Slice read = extent_of(real);
  const std::scoped_lock lock(mutex_);
  if (const auto found = twins_.find(key_of(real)); found != twins_.end()) {
    known.lineage = found->second.lineage;
    for (const auto& [part, dtype] : found->second.coarse_parts) {
      if (part.begin <= read.begin && read.end <= part.end) known.digits = dtype;
    }
  }
  return known;
}

void TwinStore::set_inside_step(bool inside) {
  inside_step_ = inside;
  std::vector<std::shared_ptr<Transfer>> transfers;
  {
    const std::scoped_lock lock(mutex_);
    for (auto& [key, twin] : twins_) {
      twin.lineage = DType::f32;
      for (const auto& [part, transfer] : twin.transfers) transfers.push_back(transfer);
    }
  }
  // One that the job never waits for would keep its tensors alive.
  for (const auto& transfer : transfers) transfer->try_finish();
}

void TwinStore::set_origin(const at::Tensor& real) {
  std::string line = source_line_();
  const std::scoped_lock lock(mutex_);
  if (const auto found = twins_.find(key_of(real)); found != twins_.end())
    found->second.origin = std::move(line);
}

void TwinStore::add_leak(Leak leak) {
  if (leak.line.empty()) leak.line = source_line_();
  const std::scoped_lock lock(mutex_);
  leaked_ = coarser(leaked_, leak.precision);
  const auto known = std::ranges::find_if(leaks_, [&](const Leak& other) {
    return other.kind == leak.kind && other.line == leak.line;
  });
  if (known != leaks_.end()) {
    known->precision = coarser(known->precision, leak.precision);
  } else if (leaks_.size() < kMaxLeaks) {
    leaks_.push_back(std::move(leak));
  } else {
    leaks_.back().precision = coarser(leaks_.back().precision, leak.precision);
  }
}

std::vector<Leak> TwinStore::leaks() const {
  const std::scoped_lock lock(mutex_);
  return leaks_;
}

}  // namespace ttrace::twins
