#include "ttrace/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <regex>
#include <thread>

#include "ttrace/error.h"
#include "ttrace/missing_steps.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

struct FileName {
  int step;
  int rank;
  bool finished;
};

std::optional<FileName> parse_name(const std::string& name) {
  static const std::regex kPattern(R"(step(0|[1-9]\d{0,8})-rank(0|[1-9]\d{0,8})\.h5(\.part)?)");
  std::smatch found;
  if (!std::regex_match(name, found, kPattern)) return std::nullopt;
  return FileName{std::stoi(found[1]), std::stoi(found[2]), !found[3].matched};
}

}  // namespace

fs::path step_path(const fs::path& folder, int step, int rank) {
  return folder / fmt::format("step{}-rank{}.h5", step, rank);
}

bool is_trace_file(const std::string& name) {
  return parse_name(name) || is_incomplete_marker(name) || name == kRunFile ||
         name == kCalibrationFile || name == kIsolatedCalibrationFile || name == kPlanFile ||
         name == std::string(kPlanFile) + ".part";
}

bool wait_for_ranks(const fs::path& folder, int step, int world_size,
                    std::chrono::milliseconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  for (int rank = 0; rank < world_size; ++rank) {
    for (std::error_code ignored; !fs::exists(step_path(folder, step, rank), ignored);) {
      if (std::chrono::steady_clock::now() >= deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
  return true;
}

std::string describe_ranks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  std::vector<std::string> parts;
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last - first < 3) last = first;
    parts.push_back(last == first ? std::to_string(ranks[first])
                                  : fmt::format("{}-{}", ranks[first], ranks[last]));
    first = last + 1;
  }
  if (parts.empty()) return "no rank";
  std::string text = (ranks.size() == 1 ? "rank " : "ranks ") + parts.front();
  for (std::size_t i = 1; i < parts.size(); ++i) {
    text += (i + 1 == parts.size() ? " and " : ", ") + parts[i];
  }
  return text;
}

Trace::Trace(fs::path folder) : folder_(std::move(folder)) {
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder_, error)) {
    if (const auto name = parse_name(entry.path().filename().string())) {
      Listing& listing = steps_[name->step];
      (name->finished ? listing.finished : listing.unfinished).push_back(name->rank);
    }
  }
  if (error) {
    throw Error(fmt::format("cannot open the trace {}", folder_.string()), {error.message()},
                "give the folder that `ttrace record` wrote");
  }
  if (steps_.empty()) {
    throw Error(fmt::format("{} holds no trace", folder_.string()),
                {fs::is_empty(folder_, error) ? "the folder is empty"
                                              : "the folder has no file like step0-rank0.h5"},
                "record one with `ttrace record DIR -- COMMAND`; the script must enter "
                "`with ttrace.trace(model, optimizer):`");
  }
  for (auto& [step, listing] : steps_) std::ranges::sort(listing.finished);
  run_ = read_run(folder_);
}

std::vector<int> Trace::steps() const {
  const auto steps = std::views::keys(steps_);
  return {steps.begin(), steps.end()};
}

std::vector<TraceFile> Trace::open(int step) const {
  const Listing& listing = steps_.at(step);
  std::vector<TraceFile> files;
  files.reserve(listing.finished.size());
  const auto pool = std::make_shared<RecordPool>();
  for (const int rank : listing.finished) files.emplace_back(step_path(folder_, step, rank), pool);

  // Without run.json, the first finished file says which run this is.
  const auto first = std::ranges::find_if(
      steps_, [](const auto& entry) { return !entry.second.finished.empty(); });
  std::string id;
  fs::path id_source = folder_ / kRunFile;
  if (run_) {
    id = run_->id;
  } else if (first != steps_.end()) {
    id_source = step_path(folder_, first->first, first->second.finished.front());
    id = (first->first == step ? files.front() : TraceFile(id_source)).header().run_id;
  }
  for (std::size_t i = 0; i < files.size(); ++i) {
    const Header& header = files[i].header();
    if (header.run_id != id || header.world_size != files.front().header().world_size ||
        header.step != step || header.rank != listing.finished[i]) {
      throw Error(
          fmt::format("{} does not belong to this trace", files[i].path().string()),
          {fmt::format("it holds step {} of rank {} of {} from run {}", header.step, header.rank,
                       header.world_size, header.run_id),
           header.run_id != id
               ? fmt::format("{} is from run {}", id_source.string(), id)
               : fmt::format("its name says step {} of rank {}, and {} counts {} rank(s)", step,
                             listing.finished[i], files.front().path().filename().string(),
                             files.front().header().world_size)},
          "give each run a folder of its own, and keep the files' names");
    }
  }

  const int world_size = files.empty() ? 0 : files.front().header().world_size;
  if (!files.empty() && std::ssize(files) == world_size) return files;
  std::vector<int> missing;
  for (int rank = 0; rank < world_size; ++rank) {
    if (!std::ranges::binary_search(listing.finished, rank)) missing.push_back(rank);
  }
  if (files.empty()) missing = listing.unfinished;
  Problem problem{
      fmt::format("step {} of {} is incomplete: missing {}", step, folder_.string(),
                  describe_ranks(missing)),
      {fmt::format("there is no {}", step_path(folder_, step, missing.front()).string())},
      "check that every rank finished the step and wrote to the same, shared folder"};
  if (!files.empty()) {
    problem.evidence.push_back(
        fmt::format("it holds {} of {}", describe_ranks(listing.finished), world_size));
  }
  if (!listing.unfinished.empty()) {
    problem.evidence.push_back(
        fmt::format("{} began the step but did not finish it", describe_ranks(listing.unfinished)));
  }
  throw Error(std::move(problem));
}

}  // namespace ttrace
