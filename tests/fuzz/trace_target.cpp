#include <array>
#include <map>
#include <stdexcept>

#include "scratch_folder.h"
#include "sealed_bytes.h"
#include "step_content.h"
#include "targets.h"
#include "ttrace/compare.h"
#include "ttrace/render.h"
#include "ttrace/trace.h"

namespace ttrace::fuzz {
namespace {

namespace fs = std::filesystem;

const fs::path kStoredPair = fs::path(TTRACE_TEST_DATA) / "format1";
constexpr std::array kStepFiles = {"reference/step0-rank0.h5", "candidate/step0-rank0.h5",
                                   "candidate/step0-rank1.h5", "reference/step1-rank0.h5",
                                   "candidate/step1-rank0.h5", "candidate/step1-rank1.h5"};
constexpr std::array kJsonFiles = {"reference/run.json", "reference/calibration.json",
                                   "candidate/run.json"};
constexpr int kMostEdits = 24;

template <typename Form>
const Form& stored(const std::string& name) {
  static std::map<std::string, Form> read;
  return read.try_emplace(name, kStoredPair / name).first->second;
}

template <typename Read>
bool reads(const fs::path& path, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.problem().summary.starts_with(path.string())) return false;
    throw;
  }
}

/// Each edit goes to some of a step's three files. Like edits to all keep the runs comparable.
bool edit_content(Choices& choices, const fs::path& pair, std::size_t step) {
  std::map<std::string, StepContent> edited;
  for (int count = 0; count < kMostEdits && !choices.done(); ++count) {
    const auto files = choices.below(7) + 1;
    const Choices start = choices;
    for (std::size_t file = 0; file < 3; ++file) {
      if ((files >> file & 1) == 0) continue;
      const std::string name = kStepFiles.at((3 * step) + file);
      choices = start;
      edited.try_emplace(name, stored<StepContent>(name)).first->second.edit(choices);
    }
  }
  for (const auto& [name, content] : edited) {
    try {
      content.write(pair / name);
    } catch (const Error&) {
      return false;
    }
    TraceFile(pair / name).verify();  // What the writer takes, the reader has to.
  }
  return true;
}

/// A comparison is slow, and learns nothing from a file that is refused or reads as before.
bool edit_bytes(Choices& choices, const fs::path& pair, std::size_t step) {
  const std::string name = kStepFiles.at((3 * step) + choices.below(3));
  StepBytes bytes = stored<StepBytes>(name);
  while (!choices.done()) bytes.edit(choices);
  write_text(pair / name, bytes.sealed());
  return reads(pair / name,
               [&] { return TraceFile(pair / name).digest() != stored<TraceFile>(name).digest(); });
}

bool edit_json(Choices& choices, const fs::path& pair) {
  const std::string name = choices.pick(kJsonFiles);
  const fs::path path = pair / name;
  write_text(path, edited_json(read_text(kStoredPair / name), choices));
  return reads(
      path, [&] { return read_run(path.parent_path()) || Calibration::load(path.parent_path()); });
}

/// The stored calibration is only for the stored reference.
void add_unedited(const fs::path& pair) {
  const bool other_reference = fs::exists(pair / kStepFiles[0]) || fs::exists(pair / kStepFiles[3]);
  fs::copy(kStoredPair, pair, fs::copy_options::recursive | fs::copy_options::skip_existing);
  if (other_reference) fs::remove(pair / "reference" / kCalibrationFile);
}

void show(const fs::path& trace) {
  try {
    std::ignore = to_text(take_inventory(trace, {.steps = Steps{0, 1}, .statistics = true}), true);
  } catch (const Error& error) {
    std::ignore = to_text(error.problem());
  }
}

}  // namespace

bool trace_target(std::string_view edits) {
  Choices choices(edits);
  const test::ScratchFolder scratch;
  const fs::path reference = scratch.path() / "reference";
  const fs::path candidate = scratch.path() / "candidate";
  for (const fs::path& folder : {reference, candidate}) fs::create_directory(folder);

  const auto kind = choices.below(8);
  const std::size_t step = choices.below(8) == 0 ? 1 : 0;
  const auto command = choices.below(8);
  const bool readable = kind == 0   ? edit_json(choices, scratch.path())
                        : kind <= 5 ? edit_bytes(choices, scratch.path(), step)
                                    : edit_content(choices, scratch.path(), step);
  if (!readable) return false;
  add_unedited(scratch.path());

  if (command <= 1) {
    const fs::path& trace = command == 0 ? reference : candidate;
    std::ignore = to_text(verify_trace(trace));
    show(trace);
    return false;
  }
  const Report report =
      compare(reference, candidate, {.steps = Steps{0, static_cast<int>(step) + 1}, .threads = 1});
  std::ignore = command == 2 ? to_html(report) : command == 3 ? to_json(report) : to_text(report);
  return report.verdict != Verdict::incomparable;
}

}  // namespace ttrace::fuzz
