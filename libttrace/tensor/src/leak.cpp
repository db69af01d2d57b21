#include "ttrace/leak.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

namespace ttrace {

std::string to_fact(const Leak& leak) {
  return fmt::format("{}\n{}\n{}\n{}", to_string(leak.kind), to_string(leak.precision), leak.op,
                     leak.line);
}

std::optional<Leak> parse_leak(const std::string& fact) {
  std::istringstream lines(fact);
  std::array<std::string, 4> fields;
  for (std::string& field : fields) std::getline(lines, field);
  const auto* kind = std::ranges::find(kLeakNames, fields[0]);
  const auto precision = parse_dtype(fields[1]);
  if (kind == kLeakNames.end() || !precision) return std::nullopt;
  return Leak{static_cast<Leak::Kind>(kind - kLeakNames.begin()), *precision, fields[2], fields[3]};
}

}  // namespace ttrace
