#include <fmt/args.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <stdexcept>

#include "phrases.h"
#include "sentences.h"
#include "ttrace/render.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

std::string in_words(const TensorId& id) {
  std::string module = id.module.empty() ? "the model" : id.module;
  if (module.find_first_not_of("0123456789.") == std::string::npos) module.insert(0, "module ");
  const std::string path = id.path.empty() || id.path == "0" ? "" : fmt::format(" '{}'", id.path);
  switch (id.role) {
    case Role::input: return fmt::format("{}'s input{}", module, path);
    case Role::output: return fmt::format("{}'s output{}", module, path);
    case Role::input_grad: return fmt::format("the gradient of {}'s input{}", module, path);
    case Role::output_grad: return fmt::format("the gradient of {}'s output{}", module, path);
    case Role::grad_norm: return "the gradient norm";
    case Role::state: return "the optimizer's " + id.path.substr(id.path.find('.') + 1);
    case Role::master: return "the weight after the step";
    case Role::final_value: return "its value at the end of the step";
    default: return fmt::format("the {}", to_string(id.role));
  }
}

/// An `Evidence` with its sentence, and its fields as fmt's arguments.
class Wording {
 public:
  explicit Wording(const Evidence& evidence) : sentence_(sentence_for(evidence.kind)) {
    if (sentence_ == nullptr)
      throw std::logic_error(fmt::format("sentences.cpp has no words for '{}'", evidence.kind));
    for (const auto& field : evidence.fields)
      std::visit([&](const auto& value) { add(std::string(field.name), value); }, field.value);
  }

  [[nodiscard]] std::string advice() const { return filled(sentence_->advice); }

  [[nodiscard]] std::vector<std::string> lines() const {
    std::vector<std::string> all;
    for (const auto part : std::views::split(sentence_->text, '\n')) {
      if (auto line = filled({part.begin(), part.end()}); !line.empty()) all.push_back(line);
    }
    return all;
  }

 private:
  template <typename Value>
  void put(const std::string& name, const Value& value, bool is_set) {
    arguments_.push_back(fmt::arg(name.c_str(), value));  // It copies both.
    if (is_set) set_.push_back(name);
  }
  void add(const std::string& name, const std::string& text) { put(name, text, !text.empty()); }
  void add(const std::string& name, bool flag) { put(name, std::string(), flag); }
  void add(const std::string& name, std::int64_t n) { put(name, std::to_string(n), n != 0); }
  void add(const std::string& name, double number) {
    if (name != "factor") return put(name, number, number != 0);
    // Four digits would show a factor that is very near 1 as 1.000.
    const double off = std::abs(number - 1);
    add(name, off > 0 && off < 5e-4 ? fmt::format("(1 {} {:.3g})", number > 1 ? '+' : '-', off)
                                    : fmt::format("{:#.4g}", number));
  }
  void add(const std::string& name, const Shape& shape) { add(name, to_string(shape)); }
  void add(const std::string& name, const std::vector<int>& ranks) {
    add(name, describe_ranks(ranks));
  }
  void add(const std::string& name, const std::vector<double>& numbers) {
    add(name, fmt::format("{:.3g}", fmt::join(numbers, ", ")));
  }
  void add(const std::string& name, const std::vector<std::string>& names) {
    add(name, fmt::format("{}", fmt::join(names, ", ")));
  }
  void add(const std::string& name, const TensorId& id) {
    add(name, in_words(id));
    add(name + "_id", to_string(id));
  }
  void add(const std::string& name, const std::vector<Evidence>& parts) {
    std::string text;
    for (const Evidence& part : parts) text += (text.empty() ? "" : " and ") + to_text(part);
    add(name, text);
  }

  /// Settles each `[a|b]` first, so that no field's own text is taken for one.
  [[nodiscard]] std::string filled(std::string_view text) const {
    std::string chosen;
    for (auto open = text.find('['); open != std::string_view::npos; open = text.find('[')) {
      const auto close = text.find(']', open);
      const auto bar = std::min(text.find('|', open), close);
      const auto name = text.find('{', open) + 1;
      const bool is_set =
          std::ranges::count(set_, text.substr(name, text.find_first_of(":}", name) - name)) > 0;
      chosen += text.substr(0, open);
      if (is_set) chosen += text.substr(open + 1, bar - open - 1);
      if (!is_set && bar < close) chosen += text.substr(bar + 1, close - bar - 1);
      text.remove_prefix(close + 1);
    }
    try {
      return fmt::vformat(chosen.append(text), arguments_);
    } catch (const fmt::format_error& error) {
      throw std::logic_error(
          fmt::format("the words for '{}' in sentences.cpp do not fit its fields: {}",
                      sentence_->kind, error.what()));
    }
  }

  const Sentence* sentence_;
  fmt::dynamic_format_arg_store<fmt::format_context> arguments_;
  std::vector<std::string> set_;
};

Evidence how_it_leaks(const Leak& leak) {
  switch (leak.kind) {
    case Leak::Kind::kernel: return Evidence{"kernel-leak", {{"op", leak.op}}};
    case Leak::Kind::op: return Evidence{"op-leak", {{"op", leak.op}}};
    case Leak::Kind::bytes: return Evidence{"bytes-leak", {{"op", leak.op}}};
    case Leak::Kind::numbers: return Evidence{"numbers-leak"};
    default: return Evidence{"export-leak", {{"numpy", leak.kind == Leak::Kind::numpy}}};
  }
}

std::vector<Evidence> notes_on_leaks(const Report& report) {
  std::vector<Evidence> notes;
  std::set<Leak> all = report.reference_leaks;
  all.insert(report.candidate_leaks.begin(), report.candidate_leaks.end());
  for (const Leak& leak : all) {
    const bool ours = report.reference_leaks.contains(leak);
    const Evidence runs{"which-runs",
                        {{"both", ours && report.candidate_leaks.contains(leak)},
                         {"name", std::string(ours ? "reference" : "candidate")}}};
    notes.push_back(Evidence{"leak",
                             {{"runs", runs},
                              {"what", how_it_leaks(leak)},
                              {"line", leak.line},
                              {"dtype", leak.precision}}});
  }
  return notes;
}

}  // namespace

std::string to_text(const Evidence& evidence) {
  return fmt::format("{}", fmt::join(Wording(evidence).lines(), "\n"));
}

std::optional<Problem> problem_of(const Report& report) {
  if (!report.problem) return std::nullopt;
  if (const auto* error = std::get_if<Problem>(&*report.problem)) return *error;
  const Wording wording(std::get<Evidence>(*report.problem));
  const auto lines = wording.lines();
  return Problem{lines.at(0), {lines.begin() + 1, lines.end()}, wording.advice()};
}

std::vector<std::string> evidence_of(const Finding& finding) {
  std::vector<std::string> lines;
  for (const Evidence& evidence : finding.evidence)
    std::ranges::move(Wording(evidence).lines(), std::back_inserter(lines));
  return lines;
}

std::string explanation_of(const Finding& finding) {
  if (!finding.waiver.empty() || finding.evidence.empty()) return finding.waiver;
  return Wording(finding.evidence.front()).advice();
}

std::vector<std::string> notes_of(const Report& report) {
  std::vector<std::string> notes;
  std::vector<Evidence> all = notes_on_leaks(report);
  all.insert(all.end(), report.notes.begin(), report.notes.end());
  for (const Evidence& note : all) {
    if (auto text = to_text(note); std::ranges::count(notes, text) == 0) notes.push_back(text);
  }
  return notes;
}

}  // namespace ttrace
