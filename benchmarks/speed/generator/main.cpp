// Writes a pair of traces of any size, for the benchmarks.

#include <charconv>
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>

#include "step.h"

namespace {

using ttrace::bench::Job;

constexpr const char* kUsage = R"(usage: ttrace_generate FOLDER [NAME=NUMBER | SWITCH]...
Writes FOLDER/reference, of one rank, and FOLDER/candidate.
  layers=4 hidden=64 vocabulary=256 sequence=32 batch=1 microbatches=2 tp=2 dp=1 pp=1 steps=1
  replicated   no sequence parallelism
  fault        the middle layer's linear_fc2 is wrong
)";

struct Request {
  Job job;
  int steps = 1;
};

Request parse(int count, char** arguments) {
  Request request;
  Job& job = request.job;
  const std::map<std::string, int*> numbers = {{"layers", &job.layers},
                                               {"hidden", &job.hidden},
                                               {"vocabulary", &job.vocabulary},
                                               {"sequence", &job.sequence},
                                               {"batch", &job.batch},
                                               {"microbatches", &job.microbatches},
                                               {"tp", &job.tp},
                                               {"dp", &job.dp},
                                               {"pp", &job.pp},
                                               {"steps", &request.steps}};
  if (count < 2 || arguments[1][0] == '-') throw std::invalid_argument("name a folder first");
  for (int i = 2; i < count; ++i) {
    const std::string argument = arguments[i];
    const auto equals = argument.find('=');
    const auto number = numbers.find(argument.substr(0, equals));
    if (argument == "replicated") {
      job.sequence_parallel = false;
    } else if (argument == "fault") {
      job.fault = true;
    } else if (equals == std::string::npos || number == numbers.end()) {
      throw std::invalid_argument("unknown argument " + argument);
    } else {
      const char* end = argument.data() + argument.size();
      const auto [stop, failure] = std::from_chars(&argument[equals + 1], end, *number->second);
      if (failure != std::errc() || stop != end || *number->second < 1)
        throw std::invalid_argument(argument + " needs a positive whole number");
    }
  }
  if (job.hidden % job.tp != 0 || job.vocabulary % job.tp != 0 || job.sequence % job.tp != 0)
    throw std::invalid_argument("tp must divide hidden, vocabulary and sequence");
  if (job.layers < job.pp) throw std::invalid_argument("each of the pp stages needs a layer");
  return request;
}

void write_trace(const std::filesystem::path& folder, const Job& job, int steps) {
  std::filesystem::create_directories(folder);
  for (int step = 0; step < steps; ++step) {
    for (int rank = 0; rank < job.ranks(); ++rank) write_step(folder, job, step, rank);
  }
}

}  // namespace

int main(int count, char** arguments) {
  try {
    const auto [job, steps] = parse(count, arguments);
    const std::filesystem::path folder = arguments[1];
    write_trace(folder / "reference", job.reference(), steps);
    write_trace(folder / "candidate", job, steps);
    return 0;
  } catch (const std::invalid_argument& mistake) {
    std::fprintf(stderr, "error: %s\n%s", mistake.what(), kUsage);
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "error: %s\n", failure.what());
  }
  return 2;
}
