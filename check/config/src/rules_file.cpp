#include "ttrace/rules_file.h"

#include <fmt/format.h>

#include <algorithm>

#include "conversion_rules.h"
#include "ttrace/quantities.h"
#include "yaml_file.h"

namespace ttrace {

class RulesParser {
 public:
  RulesParser(const std::string& text, const std::string& source)
      : source_(source), file_(text, "the rules in " + source) {}

  Rules parse() {
    for (const auto& body :
         file_.fields(file_.root(), {"rename", "weights", "layouts", "ignore", "waive"})) {
      if (body.key == "rename") {
        read_renames(body);
      } else if (body.key == "weights") {
        for (const auto& entry :
             file_.entries(body, "the candidate's name, a colon and what it is made of"))
          rules_.conversions_.push_back({read_conversion(file_, entry), where(entry.key_line)});
      } else if (body.key == "layouts") {
        read_layouts(body);
      } else if (body.key == "ignore") {
        read_ignored(body);
      } else {
        for (const auto& item : YamlFile::items(body)) read_waiver(item);
      }
    }
    return std::move(rules_);
  }

 private:
  [[nodiscard]] Evidence where(int line) const {
    return Evidence{"unused-rule", {{"line", line}, {"file", source_}}};
  }

  void read_renames(const YamlValue& body) {
    for (const auto& entry :
         file_.entries(body, "the candidate's name, a colon and the reference's")) {
      const Rename rule{entry.key, file_.text(entry)};
      if (std::ranges::count(rule.to, '*') > std::ranges::count(rule.from, '*')) {
        file_.fail(entry.key_line, "the new name has more stars than the old",
                   "each repeats one on the left");
      }
      rules_.renames_.push_back({rule, where(entry.key_line)});
    }
  }

  void read_layouts(const YamlValue& body) {
    for (const auto& entry : file_.entries(body, "a pattern, a colon and a layout")) {
      const Split split = file_.parsed(
          entry, [](const std::string& text) { return parse_split(lower_case(text)); });
      rules_.layouts_.push_back({{entry.key, split}, where(entry.key_line)});
    }
  }

  void read_ignored(const YamlValue& body) {
    const std::string& scalar = body.node.Scalar();  // Empty for a list.
    if (scalar.starts_with('-') || scalar.find_first_of(", \n") != std::string::npos) {
      file_.fail(body.line, fmt::format("YAML takes '{}' for one pattern", scalar),
                 "write a list as [a, b], or start each line with a dash and a space");
    }
    for (const auto& item : YamlFile::items(body))
      rules_.ignored_.push_back({file_.text(item), where(item.line)});
  }

  void read_waiver(const YamlValue& item) {
    Rules::Waiver waiver{.module = "*"};
    bool has_target = false;
    for (const auto& field : file_.fields(item, {"module", "phase", "cause", "reason"})) {
      const std::string& text = file_.text(field);
      const auto index_in = [&](const auto& names) {
        const auto word = file_.keyword(text, field.line, {names.begin(), names.end()}, field.key);
        return std::find(names.begin(), names.end(), word) - names.begin();
      };
      if (field.key == "module") {
        waiver.module = text;
      } else if (field.key == "reason") {
        waiver.reason = text;
      } else if (field.key == "phase") {
        waiver.phase = static_cast<Phase>(index_in(kPhaseNames));
      } else {
        waiver.cause = static_cast<Cause>(index_in(kCauseNames));
      }
      has_target = has_target || field.key == "module" || field.key == "cause";
    }
    if (!has_target || waiver.reason.empty()) {
      file_.fail(item.line, "a waiver needs a module or a cause, and a reason",
                 "say what is waived, and why");
    }
    rules_.waivers_.push_back({std::move(waiver), where(item.line)});
  }

  std::string source_;
  YamlFile file_;
  Rules rules_;
};

Rules parse_rules(const std::string& text, const std::string& source) {
  return RulesParser(text, source).parse();
}

Rules load_rules(const std::filesystem::path& path) {
  return parse_rules(YamlFile::read(path), path.string());
}

}  // namespace ttrace
