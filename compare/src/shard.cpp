#include "shard.h"

#include "crew.h"

namespace ttrace {

Values Shard::values() const {
  if (file->has_values()) return file->values(*record);
  const Crew& crew = Crew::current();
  crew.held()->share(*record, crew.communicator());
  return own_values(crew);
}

Values Shard::own_values(const Crew& crew) const {
  return file->has_values() ? file->values(*record)
                            : Values{crew.held()->find(*record), record->dtype};
}

}  // namespace ttrace
