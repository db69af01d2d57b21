#include "ttrace/gate_file.h"

#include <fmt/format.h>

#include <algorithm>

#include "ttrace/limits.h"
#include "ttrace/render.h"
#include "ttrace/shell.h"
#include "ttrace/suggest.h"
#include "yaml_file.h"

namespace ttrace {
namespace {

/// Expands "~/", which no shell does for a path in a file or after "--dir=".
std::filesystem::path expand_path(const std::string& text) {
  if (text.empty()) throw Error("the path is empty", {}, "write one, or leave the setting out");
  const std::string home = environment_variable("HOME");
  return text.starts_with("~/") && !home.empty() ? home + text.substr(1) : text;
}

void apply_to_candidate(Gate::Candidate& candidate, const std::string& key, const std::string& text,
                        const LoadRules& load) {
  if (key == "timeout") candidate.timeout = parse_duration(text);
  if (key == "calibrate") candidate.always_calibrate = candidate.calibrate = parse_bool(text);
  if (key == "audit") candidate.audit = parse_bool(text);
  if (key == "narrow") candidate.narrow = parse_bool(text);
  if (key == "false-alarm-rate") candidate.options.false_alarm_rate = parse_rate(text);
  if (key == "step-offset") candidate.options.step_offset = parse_step(text);
  if (key == "rules") candidate.options.rules = load(expand_path(text));
}

/// Replaces each "{name}", but not the shell's "${name}". Stops once it is too long for a command.
std::string substitute(const std::string& text, const std::string& name, const std::string& value) {
  const std::string mark = "{" + name + "}";
  std::string result;
  std::size_t done = 0;
  for (auto at = text.find(mark); at != std::string::npos && result.size() <= kMaxCommandBytes;
       at = text.find(mark, done)) {
    result.append(text, done, at - done).append(at > 0 && text[at - 1] == '$' ? mark : value);
    done = at + mark.size();
  }
  return result.append(text, done);
}

bool is_bare_list(const std::string& text) {
  const bool numbers = text.find_first_not_of("0123456789. ") == std::string::npos;
  return text.find_first_of(numbers ? " " : ",;") != std::string::npos;
}

const YamlValue* find_field(const std::vector<YamlValue>& fields, const std::string& key) {
  const auto found = std::ranges::find(fields, key, &YamlValue::key);
  return found == fields.end() ? nullptr : &*found;
}

class GateReader {
 public:
  GateReader(const std::string& text, const std::string& source, const LoadRules& load)
      : file_(text, source), load_(load) {}

  Gate read() {
    const auto fields =
        file_.fields(file_.root(), {"reference", "candidates", "steps", "timeout", "total-timeout",
                                    "max-jobs", "calibrate", "narrow", "false-alarm-rate", "rules",
                                    "dir", "exact", "sketch", "forward-only"});
    // The top-level settings go into a placeholder, which gives every candidate its defaults.
    gate_.candidates.resize(1);
    for (const YamlValue& field : fields) {
      if (field.key == "reference" || field.key == "candidates") continue;
      file_.parsed(field,
                   [&](const std::string& text) { apply_setting(gate_, field.key, text, load_); });
    }
    defaults_ = gate_.candidates.front();
    gate_.candidates.clear();
    const int top = file_.root().line;
    const YamlValue* reference = find_field(fields, "reference");
    if (reference != nullptr || find_field(fields, "candidates") == nullptr)
      read_reference(required(fields, "reference", top));
    read_candidates(required(fields, "candidates", top));
    if (!std::ranges::all_of(gate_.candidates, &Gate::Candidate::audit))
      std::ignore = required(fields, "reference", top);
    return std::move(gate_);
  }

 private:
  [[nodiscard]] const YamlValue& required(const std::vector<YamlValue>& fields,
                                          const std::string& key, int line) const {
    const YamlValue* field = find_field(fields, key);
    if (field == nullptr)
      file_.fail(line, fmt::format("'{}' is missing", key),
                 "`ttrace check --help` shows a whole file");
    return *field;
  }

  [[nodiscard]] std::string command(const YamlValue& value) const {
    std::string text;
    if (value.node.IsSequence()) {
      std::vector<std::string> arguments;
      for (const YamlValue& item : YamlFile::items(value)) arguments.push_back(file_.text(item));
      text = shell_join(arguments);
    } else {
      text = file_.text(value);
    }
    text.erase(text.find_last_not_of(" \n") + 1);
    if (text.empty()) file_.fail(value.line, "the command is empty", "write one");
    check_length(text, value.line);
    if (text.find(" \\ ") != std::string::npos) {
      file_.fail(value.line, "a backslash in the command has a space after it",
                 "YAML joins lines by itself: drop the backslashes, or start the command with |");
    }
    return text;
  }

  void check_length(const std::string& text, int line) const {
    if (text.size() <= kMaxCommandBytes) return;
    file_.fail(line, fmt::format("it is longer than the limit of {} bytes", kMaxCommandBytes),
               "put the command into a script");
  }

  /// A job is a map, or just its command.
  [[nodiscard]] std::vector<YamlValue> job_fields(YamlValue job,
                                                  const std::vector<std::string>& known) const {
    if (job.node.IsMap() || job.node.IsNull()) return file_.fields(job, known);
    job.key = "command";
    return {job};
  }

  void read_reference(const YamlValue& job) {
    const auto fields = job_fields(job, {"command", "depends-on", "versions", "timeout"});
    Gate::Reference& reference = gate_.reference;
    reference.command = command(required(fields, "command", job.key_line));
    for (const YamlValue& field : fields) {
      if (field.key == "versions") reference.versions = command(field);
      if (field.key == "timeout") reference.timeout = file_.parsed(field, parse_duration);
      if (field.key != "depends-on") continue;
      for (const YamlValue& item : YamlFile::items(field))
        reference.depends_on.push_back(file_.text(item));
    }
  }

  /// A map by name, or a list whose items have a `name`.
  void read_candidates(const YamlValue& all) {
    std::vector<std::string> known = {"command",   "matrix", "timeout",          "rules",
                                      "calibrate", "narrow", "false-alarm-rate", "step-offset",
                                      "audit"};
    if (all.node.IsSequence()) {
      known.emplace_back("name");
      for (const YamlValue& job : YamlFile::items(all)) {
        const auto fields = job_fields(job, known);
        read_candidate(file_.text(required(fields, "name", job.line)), fields, job.line);
      }
    } else {
      for (const YamlValue& job : file_.entries(all, "a name, a colon and a command"))
        read_candidate(job.key, job_fields(job, known), job.key_line);
    }
    if (gate_.candidates.empty())
      file_.fail(all.key_line, "there are no candidates", "add a line `name: command`, indented");
  }

  void read_candidate(const std::string& name, const std::vector<YamlValue>& fields, int line) {
    std::vector<Gate::Candidate> variants = {defaults_};
    variants[0].name = name;
    variants[0].command = command(required(fields, "command", line));
    for (const YamlValue& field : fields) {
      if (field.key == "name" || field.key == "command" || field.key == "matrix") continue;
      file_.parsed(field, [&](const std::string& text) {
        apply_to_candidate(variants[0], field.key, text, load_);
      });
    }
    if (const YamlValue* matrix = find_field(fields, "matrix")) {
      const auto axes = file_.entries(*matrix, "a name, a colon and a list of values");
      if (axes.size() > kMaxMatrixKeys) {
        file_.fail(matrix->key_line, fmt::format("the matrix has {} keys", axes.size()),
                   fmt::format("the limit is {}", kMaxMatrixKeys));
      }
      for (const YamlValue& axis : axes) variants = expand_axis(variants, axis);
    }
    if (gate_.candidates.size() + variants.size() > kMaxCandidates) {
      file_.fail(line,
                 fmt::format("there are more candidates than the limit of {}", kMaxCandidates),
                 "spread them over several files");
    }
    for (Gate::Candidate& variant : variants) {
      check_name(variant.name, line);
      gate_.candidates.push_back(std::move(variant));
    }
  }

  [[nodiscard]] std::vector<Gate::Candidate> expand_axis(
      const std::vector<Gate::Candidate>& variants, const YamlValue& axis) const {
    const auto values = YamlFile::items(axis);
    // Without brackets, YAML reads "2, 4" or "2 4" as one value.
    if (const auto text = axis.node.IsScalar() ? file_.text(axis) : "";
        axis.node.Tag() == "?" && is_bare_list(text)) {
      file_.fail(axis.key_line, fmt::format("'{}' is one value, and no list", text),
                 "write a list in brackets, as in [2, 4], or put one value in quotes");
    }
    if (values.empty() || values.size() * variants.size() > kMaxCandidates) {
      file_.fail(axis.key_line,
                 fmt::format("the matrix has {} candidates", values.size() * variants.size()),
                 fmt::format("it takes from 1 to {}, from lists in brackets, as in [2, 4]",
                             kMaxCandidates));
    }
    // Otherwise candidates that claim to differ would run the same command.
    if (const auto& text = variants[0].command; substitute(text, axis.key, "") == text) {
      file_.fail(axis.key_line, fmt::format("the command has no {{{}}}", axis.key),
                 "write that, without a $, where the value belongs");
    }
    std::vector<Gate::Candidate> all;
    for (const Gate::Candidate& variant : variants) {
      for (const YamlValue& value : values) {
        Gate::Candidate& next = all.emplace_back(variant);
        next.name = substitute(variant.name, axis.key, file_.text(value));
        next.command = substitute(variant.command, axis.key, file_.text(value));
        check_length(next.name, value.line);
        check_length(next.command, value.line);
      }
    }
    return all;
  }

  /// A candidate's name is also its folder's.
  void check_name(const std::string& name, int line) const {
    if (name.empty() || name.size() > kMaxCandidateNameBytes || name == "." || name == ".." ||
        name.find('/') != std::string::npos || printable(name) != name) {
      file_.fail(line, fmt::format("'{}' cannot name a candidate", name),
                 fmt::format("use up to {} bytes of visible text, without a slash",
                             kMaxCandidateNameBytes));
    }
    if (std::ranges::count(gate_.candidates, name, &Gate::Candidate::name) > 0) {
      file_.fail(line, fmt::format("two candidates are named '{}'", name),
                 "name each differently; with a matrix, put its {keys} into the name");
    }
  }

  YamlFile file_;
  const LoadRules& load_;
  Gate gate_;
  Gate::Candidate defaults_;
};

}  // namespace

Gate read_gate_file(const std::filesystem::path& path, const LoadRules& load) {
  return parse_gate(YamlFile::read(path), path.string(), load);
}

Gate parse_gate(const std::string& text, const std::string& source, const LoadRules& load) {
  return GateReader(text, source, load).read();
}

void apply_setting(Gate& gate, const std::string& key, const std::string& text,
                   const LoadRules& load) {
  if (key == "dir") gate.folder = expand_path(text);
  if (key == "steps") gate.steps = parse_step_range(text);
  if (key == "exact") gate.exact = parse_bool(text);
  if (key == "forward-only") gate.forward_only = parse_bool(text);
  if (key == "sketch") gate.sketching = parse_bool(text) ? Sketching::always : Sketching::never;
  if (key == "max-jobs") gate.max_jobs = parse_job_count(text);
  if (key == "total-timeout") gate.total_timeout = parse_duration(text);
  if (key == "timeout") gate.reference.timeout = parse_duration(text);
  for (Gate::Candidate& candidate : gate.candidates) apply_to_candidate(candidate, key, text, load);
}

void select_candidates(Gate& gate, const std::vector<std::string>& patterns) {
  std::vector<std::string> names;
  for (const auto& candidate : gate.candidates) names.push_back(candidate.name);
  std::set<std::string> chosen;
  for (const std::string& pattern : patterns) {
    bool found = false;
    for (const std::string& name : names) {
      if (name != pattern && !matches(pattern, name)) continue;
      chosen.insert(name);
      found = true;
    }
    if (!found)
      throw Error(fmt::format("no candidate is named '{}'", pattern), {}, suggest(pattern, names));
  }
  if (chosen.empty()) return;
  std::erase_if(gate.candidates,
                [&](const auto& candidate) { return !chosen.contains(candidate.name); });
}

}  // namespace ttrace
