#include "ttrace/lost_digits.h"

#include <fmt/format.h>

#include <sstream>

namespace ttrace {

std::string to_fact(const LostDigits& lost) {
  return fmt::format("{} {} {}\n{}\n{}", lost.error, to_string(lost.dtype), lost.op, lost.module,
                     lost.line);
}

std::optional<LostDigits> parse_lost_digits(const std::string& fact) {
  LostDigits lost;
  std::string name;
  std::istringstream text(fact);
  text >> lost.error >> name >> lost.op;
  text.ignore();
  const auto dtype = parse_dtype(name);
  if (!std::getline(text, lost.module) || !dtype || !is_floating(*dtype) || !(lost.error > 0))
    return std::nullopt;
  lost.dtype = *dtype;
  std::getline(text, lost.line, '\0');
  return lost;
}

}  // namespace ttrace
