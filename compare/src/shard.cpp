#include "shard.h"

#include "crew.h"

namespace ttrace {

Values Shard::values() const {
  if (file->has_values()) return file->values(*record);
  const Crew& crew = Crew::current();
  crew.held()->share(*record, crew.team());
  return own_values(crew);
}

Values Shard::own_values(const Crew& crew) const {
  return file->has_values() ? file->values(*record)
                            : Values{crew.held()->find(*record), record->dtype};
}

void Shard::note_reading(Slice elements) const {
  const auto size = static_cast<std::int64_t>(size_of(record->dtype));
  if (file->has_values()) file->hash_blocks(*record, {elements.begin * size, elements.end * size});
}

}  // namespace ttrace
