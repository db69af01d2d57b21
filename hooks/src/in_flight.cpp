#include "ttrace/in_flight.h"

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace ttrace {
namespace {

/// NCCL's synchronous collectives are not done when they return either, but the stream waits.
bool is_asynchronous(const OpObserver::Op& op) {
  if (!op.name.starts_with("c10d::") || op.name == "c10d::send") return false;
  const auto schema = op.function->operator_schema();
  const auto flag = schema ? schema->argumentIndexWithName("async_op") : std::nullopt;
  return !flag || op.arguments.at(static_cast<std::size_t>(*flag)).toBool();
}

/// A view reads nothing. One that has to copy does so with another op.
bool reads_arguments(const OpObserver::Op& op) {
  const auto schema = op.is_function() ? std::nullopt : op.function->operator_schema();
  if (!schema || schema->returns().empty()) return schema.has_value();
  const c10::AliasInfo* alias = schema->returns().front().alias_info();
  return alias == nullptr || alias->isWrite();
}

}  // namespace

bool InFlightTensors::Transfer::involves(const at::Tensor& tensor) const {
  return tensor.has_storage() && std::ranges::any_of(tensors, [&](const at::Tensor& own) {
           return own.has_storage() && own.storage().is_alias_of(tensor.storage());
         });
}

OpObserver::After InFlightTensors::before(const OpObserver::Op& op) {
  if (any_) {
    const auto arguments = tensors_in(op.arguments);
    record(take([&](const Transfer& transfer) {
      const auto involved = [&](const at::Tensor& tensor) { return transfer.involves(tensor); };
      return transfer.is_done() ||
             (!transfer.records.empty() && std::ranges::any_of(arguments, involved) &&
              reads_arguments(op));
    }));
  }
  if (op.arguments.empty() || !is_asynchronous(op)) return {};
  // A collective writes its first argument.
  return [this, written = tensors_in(op.arguments.slice(0, 1))](auto results) {
    if (results.empty() || !results.back().isCustomClass()) return;
    const auto work = results.back().template toCustomClass<c10d::Work>();
    if (!work) return;
    const std::scoped_lock lock(mutex_);
    transfers_.push_back({[work] { return work->isCompleted(); }, written});
    any_ = true;
  };
}

void InFlightTensors::when_ready(const at::Tensor& tensor, const std::function<void()>& record) {
  if (any_) {
    const std::scoped_lock lock(mutex_);
    for (Transfer& transfer : transfers_) {
      if (transfer.involves(tensor) && (!transfer.records.empty() || !transfer.is_done()))
        return transfer.records.push_back(record);
    }
  }
  record();
}

void InFlightTensors::flush() {
  record(take([](const Transfer&) { return true; }));
}

void InFlightTensors::clear() {
  std::ignore = take([](const Transfer&) { return true; });
}

std::vector<InFlightTensors::Transfer> InFlightTensors::take(
    const std::function<bool(const Transfer&)>& wanted) {
  std::vector<Transfer> taken;
  const std::scoped_lock lock(mutex_);
  for (Transfer& transfer : std::exchange(transfers_, {}))
    (wanted(transfer) ? taken : transfers_).push_back(std::move(transfer));
  any_ = !transfers_.empty();
  return taken;
}

void InFlightTensors::record(const std::vector<Transfer>& transfers) {
  for (const Transfer& transfer : transfers) {
    for (const auto& one : transfer.records) one();
  }
}

}  // namespace ttrace
