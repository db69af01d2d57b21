#include "ttrace/run.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <sstream>

#include "ttrace/error.h"
#include "ttrace/input_file.h"
#include "ttrace/limits.h"
#include "ttrace/store.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 4> kSketchingNames = {"", "never", "if-large", "always"};

std::optional<int> parse_count(std::string_view text) {
  int value = 0;
  const auto* begin = std::to_address(text.begin());
  const auto [end, error] = std::from_chars(begin, begin + text.size(), value);
  const bool whole = error == std::errc{} && end == begin + text.size();
  return whole && value >= 0 && value < INT32_MAX ? std::optional(value) : std::nullopt;
}

}  // namespace

Steps parse_steps(std::string_view text) {
  const auto colon = text.find(':');
  const auto begin = colon == 0 ? 0 : parse_count(text.substr(0, colon));
  const auto end =
      colon == std::string_view::npos ? begin.value_or(0) + 1 : parse_count(text.substr(colon + 1));
  if (!begin || !end || *end <= *begin) {
    throw Error(fmt::format("'{}' is not a range of steps", text), {},
                "write A:B for steps A to B - 1, such as 0:2 for the first two");
  }
  return {*begin, *end};
}

std::string new_run_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

void write_run(const fs::path& folder, const Run& run) {
  nlohmann::json json = {{"format", kJsonFormat},
                         {"id", run.id},
                         {"command", run.command},
                         {"steps", {run.steps.begin, run.steps.end}}};
  if (run.jitter) {
    json["jitter"] = {{"seed", run.jitter->seed}, {"format", to_string(run.jitter->dtype)}};
  }
  if (!run.weights_from.empty()) json["weights_from"] = run.weights_from;
  if (run.substitution != Substitution::none) {
    json["substitution"] = run.substitution == Substitution::routing ? "choices" : "activations";
  }
  if (run.without_dropout) json["without_dropout"] = true;
  if (!run.ops.empty()) json["ops"] = run.ops;
  if (run.stops) json["stops"] = true;
  if (run.exact) json["exact"] = true;
  if (run.sketching != Sketching::as_scripted)
    json["sketch"] = kSketchingNames.at(static_cast<std::size_t>(run.sketching));
  if (!run.whole.empty()) json["whole"] = run.whole;
  if (run.keeps_weights) json["keeps_weights"] = true;
  if (const auto& padding = run.masked_padding)
    json["masked_padding"] = {padding->size, padding->kept};
  if (run.max_loss_scale) json["max_loss_scale"] = *run.max_loss_scale;
  if (run.learning_steps) json["learning_steps"] = *run.learning_steps;
  if (run.saves_checkpoints) json["saves_checkpoints"] = true;
  if (run.forward_only) json["forward_only"] = true;
  if (!run.split_compiled.empty()) json["split_compiled"] = run.split_compiled;
  if (run.audits) json["audits"] = true;
  if (!run.nudged.empty()) json["nudged"] = run.nudged;
  if (run.nudges_faintly) json["nudges_faintly"] = true;
  // The checksum is of what a reader will see, in which bytes that are not UTF-8 are replaced.
  json = nlohmann::json::parse(json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  json["xxh3"] = json_checksum(json.dump());
  const std::string text = json.dump(2) + "\n";
  if (std::ssize(text) > kMaxRunFileBytes) {
    throw Error(fmt::format("cannot write {}", (folder / kRunFile).string()),
                {fmt::format("it would pass the limit of {} MiB", kMaxRunFileBytes >> 20)},
                "put the command into a script");
  }
  write_text(folder / kRunFile, text);
}

std::optional<Run> read_run(const fs::path& folder) {
  const fs::path path = folder / kRunFile;
  const auto text = read_trace_json(path, kMaxRunFileBytes);
  if (!text) return std::nullopt;
  try {
    auto json = nlohmann::json::parse(*text);
    if (const auto format = json.at("format"); format != kJsonFormat) {
      if (format.is_number_unsigned()) throw newer_file(path, format, kJsonFormat);
      throw std::runtime_error("its format is unknown");
    }
    const std::string stored_checksum = json.at("xxh3");
    json.erase("xxh3");
    if (stored_checksum != json_checksum(json.dump()))
      throw std::runtime_error("it fails its checksum");
    for (const auto& step : json.at("steps")) {
      if (!step.is_number_unsigned() || step > INT32_MAX)
        throw std::runtime_error("its steps are no range");
    }
    Run run{.id = json.at("id"),
            .command = json.at("command"),
            .steps = {json.at("steps").at(0), json.at("steps").at(1)},
            .weights_from = json.value("weights_from", ""),
            .without_dropout = json.value("without_dropout", false),
            .ops = json.value("ops", std::set<std::string>()),
            .stops = json.value("stops", false),
            .exact = json.value("exact", false),
            .whole = json.value("whole", std::set<std::string>()),
            .keeps_weights = json.value("keeps_weights", false),
            .saves_checkpoints = json.value("saves_checkpoints", false),
            .forward_only = json.value("forward_only", false),
            .split_compiled = json.value("split_compiled", std::set<std::string>()),
            .audits = json.value("audits", false),
            .nudged = json.value("nudged", std::set<std::string>()),
            .nudges_faintly = json.value("nudges_faintly", false)};
    const auto* sketching = std::ranges::find(kSketchingNames, json.value("sketch", ""));
    if (sketching == kSketchingNames.end()) throw std::runtime_error("its sketches are unknown");
    run.sketching = static_cast<Sketching>(sketching - kSketchingNames.begin());
    if (json.contains("masked_padding"))
      run.masked_padding = Padding{json["masked_padding"].at(0), json["masked_padding"].at(1)};
    if (json.contains("max_loss_scale")) run.max_loss_scale = json["max_loss_scale"].get<double>();
    if (json.contains("learning_steps")) run.learning_steps = json["learning_steps"].get<int>();
    if (json.contains("substitution")) {
      const bool choices = json["substitution"] == "choices";
      run.substitution = choices ? Substitution::routing : Substitution::activations;
    }
    if (json.contains("jitter")) {
      const auto format = parse_dtype(json["jitter"].at("format").get<std::string>());
      if (!format) throw std::runtime_error("its jitter has an unknown format");
      if (!json["jitter"].at("seed").is_number_unsigned())
        throw std::runtime_error("its jitter has no seed");
      run.jitter = Jitter{json["jitter"].at("seed"), *format};
    }
    return run;
  } catch (const Error&) {
    throw;
  } catch (const std::exception& failure) {
    throw damaged_file(path, failure.what());
  }
}

void write_text(const fs::path& path, std::string_view text) {
  // A device or a pipe, such as /dev/stdout, cannot be replaced.
  std::error_code error;
  const auto status = fs::symlink_status(path, error);
  const bool in_place = fs::exists(status) && !fs::is_regular_file(status);
  const fs::path first = in_place ? path : fs::path(path.string() + ".ttrace-tmp");
  // It may stand for a log, which must keep what it has.
  const bool stream = in_place && path.string().starts_with("/dev/");
  std::ofstream file(first, std::ios::binary | (stream ? std::ios::app : std::ios::trunc));
  file << text;
  file.close();
  error = {file ? 0 : errno, std::generic_category()};
  if (file && !in_place) fs::rename(first, path, error);
  if (!file || error) {
    throw Error(fmt::format("cannot write {}", path.string()), {error.message()},
                "check that its folder exists, is writable and has space");
  }
}

std::string read_text(const fs::path& path) {
  std::error_code ignored;
  const bool folder = fs::is_directory(path, ignored);
  const std::ifstream file(path, std::ios::binary);
  if (!file || folder) {
    throw Error(fmt::format("cannot read {}", path.string()),
                {std::generic_category().message(folder ? EISDIR : errno)}, "check the path");
  }
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

}  // namespace ttrace
