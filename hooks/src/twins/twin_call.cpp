#include "twins/twin_call.h"

#include <algorithm>

namespace ttrace::twins {

c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isList() || value.isIntList() || value.isSymIntList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, replace));
  return list;
}

std::vector<at::Tensor> TwinCall::tensors(std::initializer_list<OpTraits::Use> uses) const {
  std::vector<at::Tensor> found;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (std::ranges::count(uses, traits.uses[i]) > 0)
      std::ranges::move(tensors_in({&arguments[i], 1}), std::back_inserter(found));
  }
  return found;
}

DType TwinCall::lineage() const {
  DType coarsest = DType::f32;
  for (const at::Tensor& tensor : tensors({OpTraits::Use::read, OpTraits::Use::updated})) {
    if (is_narrow(tensor)) coarsest = coarser(coarsest, store.roundings(tensor).lineage);
  }
  return coarsest;
}

torch::jit::Stack TwinCall::wide_arguments() {
  using enum OpTraits::Use;
  torch::jit::Stack wide = arguments;
  // What is written gets its twin first, since another argument may share its storage.
  for (const bool writes : {true, false}) {
    for (std::size_t i = 0; i < wide.size(); ++i) {
      const OpTraits::Use use = traits.uses[i];
      if (use == real || (use == updated || use == overwritten) != writes) continue;
      if (use == dtype && wide[i].isInt()) wide[i] = wide_type(wide[i].toScalarType());
      if (use == non_blocking) wide[i] = false;  // Its result is rounded at once.
      wide[i] = map_tensors(wide[i], [&](const at::Tensor& tensor) {
        if (!is_dense(tensor)) return tensor;
        if (!is_narrow(tensor))
          return use == read || use == updated ? store.read(tensor, traits.name) : tensor;
        at::Tensor twin = use == read ? at::Tensor() : store.target(tensor);
        if (use == read || use == updated) twin = store.read(tensor, traits.name);
        if (writes) written.push_back({tensor, twin});
        return twin;
      });
    }
  }
  return wide;
}

c10::IValue TwinCall::with_real_tensors(const c10::IValue& result) const {
  return map_tensors(result, [&](const at::Tensor& tensor) {
    const auto is_it = [&](const Written& some) { return some.wide.is_same(tensor); };
    const auto found = std::ranges::find_if(written, is_it);
    return found != written.end() ? found->real : tensor;
  });
}

}  // namespace ttrace::twins
