#include "ttrace/record_view.h"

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
          .twin = twin,
          .sketch = sketch,
          .offset = offset,
          .checksum = checksum};
}

RecordView RecordPool::add(const Record& record) {
  const Slice range = record.stored();
  return {.id = *ids_.insert(record.id).first,
          .shape = *shapes_.insert(record.shape).first,
          .layout = *layouts_.insert(record.layout).first,
          .range = *ranges_.insert(range).first,
          .missing = *reasons_.insert(record.missing).first,
          .scale = *numbers_.insert(record.scale).first,
          .replaced = *numbers_.insert(record.replaced).first,
          .offset = record.offset,
          .checksum = record.checksum,
          .call_row = record.call_row,
          .dtype = record.dtype,
          .flat = range != Slice{0, element_count(record.shape)},
          .twin = record.twin,
          .sketch = record.sketch};
}

const std::vector<Call>& RecordPool::add(std::vector<Call> calls) {
  return *calls_.insert(std::move(calls)).first;
}

}  // namespace ttrace
