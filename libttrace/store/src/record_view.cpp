#include "ttrace/record_view.h"

#include <bit>
#include <set>
#include <utility>

namespace ttrace {

Record RecordView::record() const {
  return {.id = id,
          .call_row = call_row,
          .dtype = dtype,
          .shape = shape,
          .layout = layout,
          .flat = flat ? std::optional(range) : std::nullopt,
          .missing = missing,
          .scale = scale,
          .replaced = replaced,
          .offset = offset,
          .checksum = checksum};
}

struct RecordPool::State {
  /// Compares bit patterns, because NaN is unordered.
  struct NumberBefore {
    bool operator()(const std::optional<double>& a, const std::optional<double>& b) const {
      const auto key = [](const std::optional<double>& number) {
        return std::pair(number.has_value(), std::bit_cast<std::uint64_t>(number.value_or(0)));
      };
      return key(a) < key(b);
    }
  };

  std::set<TensorId> ids;
  std::set<Shape> shapes;
  std::set<Layout> layouts;
  std::set<Slice> ranges;
  std::set<std::string> reasons;
  std::set<std::optional<double>, NumberBefore> numbers;
  std::set<std::vector<Call>> calls;
};

RecordPool::RecordPool() : state_(std::make_unique<State>()) {}

RecordPool::~RecordPool() = default;

RecordView RecordPool::add(const Record& record) {
  const Slice range = record.stored();
  return {.id = *state_->ids.insert(record.id).first,
          .shape = *state_->shapes.insert(record.shape).first,
          .layout = *state_->layouts.insert(record.layout).first,
          .range = *state_->ranges.insert(range).first,
          .missing = *state_->reasons.insert(record.missing).first,
          .scale = *state_->numbers.insert(record.scale).first,
          .replaced = *state_->numbers.insert(record.replaced).first,
          .offset = record.offset,
          .checksum = record.checksum,
          .call_row = record.call_row,
          .dtype = record.dtype,
          .flat = range != Slice{0, element_count(record.shape)}};
}

const std::vector<Call>& RecordPool::add(std::vector<Call> calls) {
  return *state_->calls.insert(std::move(calls)).first;
}

}  // namespace ttrace
