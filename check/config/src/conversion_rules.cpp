#include "conversion_rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "ttrace/quantities.h"
#include "ttrace/rules_file.h"

namespace ttrace {
namespace {

std::int64_t parse_size(const std::string& text) {
  int size = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
  if (error == std::errc{} && end == text.data() + text.size() && size > 0) return size;
  throw Error(fmt::format("'{}' is no size", text), {}, "write a whole number above 0");
}

std::int64_t parse_head_size(const std::string& text) {
  const auto size = parse_size(text);
  if (size % 2 == 0) return size;
  throw Error(fmt::format("a head of {} rows has no halves", size), {}, "write the head's size");
}

Slice parse_rows(const std::string& text) {
  const auto colon = text.find(':');
  if (colon != std::string::npos) {
    const std::string first = text.substr(0, colon);
    const Slice rows{first.empty() || first == "0" ? 0 : parse_size(first),
                     parse_size(text.substr(colon + 1))};
    if (rows.size() > 0) return rows;
  }
  throw Error(fmt::format("'{}' is no range of rows", text), {}, "write A:B for rows A to B - 1");
}

Conversion::Part read_part(const YamlFile& file, const YamlValue& item) {
  if (!item.node.IsMap()) return {file.text(item)};
  Conversion::Part part;
  for (const auto& field :
       file.fields(item, {"name", "transpose", "rows", "interleave", "deinterleave"})) {
    if (field.key == "name") part.name = file.text(field);
    if (field.key == "transpose") part.transposed = file.parsed(field, parse_bool);
    if (field.key == "rows") part.rows = file.parsed(field, parse_rows);
    if (field.key == "interleave") part.interleave = file.parsed(field, parse_head_size);
    if (field.key == "deinterleave") part.interleave = -file.parsed(field, parse_head_size);
  }
  return part;
}

void write_part(YAML::Emitter& out, const Conversion::Part& part) {
  if (part == Conversion::Part{part.name}) {
    out << part.name;
    return;
  }
  out << YAML::Flow << YAML::BeginMap << "name" << part.name;
  if (part.transposed) out << "transpose" << true;
  if (part.rows)
    out << "rows" << YAML::SingleQuoted << fmt::format("{}:{}", part.rows->begin, part.rows->end);
  if (part.interleave != 0)
    out << (part.interleave > 0 ? "interleave" : "deinterleave") << std::abs(part.interleave);
  out << YAML::EndMap;
}

}  // namespace

Conversion read_conversion(const YamlFile& file, const YamlValue& entry) {
  Conversion conversion{entry.key};
  const auto read_parts = [&](const YamlValue& list) {
    for (const auto& item : YamlFile::items(list))
      conversion.parts.push_back(read_part(file, item));
  };
  if (!entry.node.IsMap()) {
    read_parts(entry);
  } else {
    for (const auto& field : file.fields(entry, {"from", "groups", "stack", "transpose"})) {
      if (field.key == "from") read_parts(field);
      if (field.key == "groups") conversion.groups = file.parsed(field, parse_size);
      if (field.key == "stack") conversion.stack = file.parsed(field, parse_size);
      if (field.key == "transpose") conversion.transposed = file.parsed(field, parse_bool);
    }
  }
  if (conversion.parts.empty() ||
      std::ranges::count(conversion.parts, "", &Conversion::Part::name) > 0)
    file.fail(entry.key_line, "it does not say what the weight is made of",
              "name the reference's weights under `from`");
  for (const Conversion::Part& part : conversion.parts) {
    if (std::ranges::count(part.name, '*') != std::ranges::count(conversion.name, '*'))
      file.fail(entry.key_line, "its names have different numbers of stars",
                "each star stands for the same layer in all of them");
  }
  return conversion;
}

std::string to_rules_file(const std::vector<Conversion>& conversions) {
  YAML::Emitter out;
  out << YAML::Comment("How each weight of the candidate is made of the reference's.");
  out << YAML::BeginMap << "weights" << YAML::BeginMap;
  for (const Conversion& conversion : conversions) {
    out << conversion.name;
    if (conversion.is_rename()) {
      out << conversion.parts.front().name;
      continue;
    }
    out << YAML::BeginMap << "from" << YAML::BeginSeq;
    for (const Conversion::Part& part : conversion.parts) write_part(out, part);
    out << YAML::EndSeq;
    if (conversion.groups > 1) out << "groups" << conversion.groups;
    if (conversion.stack > 0) out << "stack" << conversion.stack;
    if (conversion.transposed) out << "transpose" << true;
    out << YAML::EndMap;
  }
  out << YAML::EndMap << YAML::EndMap;
  return std::string(out.c_str()) + "\n";
}

}  // namespace ttrace
