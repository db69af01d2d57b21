#include "ttrace/limits.h"

#include <gtest/gtest.h>

#include <functional>

#include "checks.h"
#include "scratch_folder.h"
#include "ttrace/gate_file.h"
#include "ttrace/rules_file.h"
#include "ttrace/trace.h"

namespace ttrace::test {
namespace {

std::string times(int count, const std::string& text) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

struct OneTensor {
  Header header;
  std::vector<Call> calls = {{}};
  Record record{.call_row = 0, .missing = "no values are needed"};

  void write(const std::filesystem::path& path) const {
    FileWriter writer(path);
    writer.add(record, nullptr);
    writer.commit(header, calls);
  }
};

TEST(Limits, ALayoutThatNoReaderTakesIsNotWritten) {
  const ScratchFolder folder;
  OneTensor step;
  step.record.layout = {{{"cp"}, {Split::Kind::zigzag, 0, {1, 1}}}};
  EXPECT_TRUE(mentions(refusal([&] { step.write(folder.path() / "file"); }), "zigzag"));
}

TEST(Limits, WhatIsAtOneIsWrittenAndReadAndWhatIsPastItIsNotWritten) {
  using Set = std::function<void(OneTensor&, std::int64_t)>;
  const std::vector<std::pair<std::int64_t, Set>> limits = {
      {kMaxRanks, [](OneTensor& s, int n) { s.header.world_size = n; }},
      {kMaxAxes, [](OneTensor& s, int n) { s.header.axes.resize(n); }},
      {kMaxAxes, [](OneTensor& s, int n) { s.record.layout.resize(n); }},
      {kMaxDims, [](OneTensor& s, int n) { s.record.shape.resize(n, 1); }},
      {kMaxElements,
       [](OneTensor& s, std::int64_t n) { s.record = {.call_row = 0, .shape = {0, n}}; }},
      {kMaxSections,
       [](OneTensor& s, int n) {
         s.record.layout = {{{"tp"}, {Split::Kind::sliced, 0, std::vector(n, 1)}}};
       }},
      {kMaxNameBytes, [](OneTensor& s, int n) { s.record.id.path.resize(n, 'a'); }},
      {kMaxNameBytes, [](OneTensor& s, int n) { s.calls[0].type.resize(n, 'a'); }},
      {kMaxFactBytes, [](OneTensor& s, int n) { s.header.facts["command"].resize(n, 'a'); }},
      {kMaxRepeats, [](OneTensor& s, int n) { s.calls[0].index = n - 1; }},
      {kMaxRepeats, [](OneTensor& s, int n) { s.calls[0].microbatch = n - 1; }},
      {kMaxChunks, [](OneTensor& s, int n) { s.calls[0].chunk = n - 1; }},
      {kMaxCallDepth, [](OneTensor& s, int n) {
         for (int row = 1; row < n; ++row) s.calls.push_back({.index = row, .parent = row - 1});
       }}};
  for (const auto& [limit, set] : limits) {
    SCOPED_TRACE(limit);
    const ScratchFolder folder;
    OneTensor at;
    OneTensor past;
    set(at, limit);
    set(past, limit + 1);
    at.write(folder.path() / "at");
    EXPECT_EQ(TraceFile(folder.path() / "at").records().size(), 1U);
    EXPECT_TRUE(mentions(refusal([&] { past.write(folder.path() / "past"); }), "past the limit"));
    EXPECT_FALSE(std::filesystem::exists(folder.path() / "past"));
  }
}

TEST(Limits, RulesPastOneAreRefusedWithTheirLine) {
  std::string doubling = "- &a0 [x, x]\n";
  for (int i = 1; i < 30; ++i) {
    const auto last = "*a" + std::to_string(i - 1);
    doubling += "- &a" + std::to_string(i) + " [" + last + ", " + last + "]\n";
  }
  for (const std::string& text :
       {doubling, times(40, "["), times(40, "- "), times(kMaxYamlBytes / 2 + 1, "#\n"),
        "[&a " + times(200'000, "x") + times(100, ", *a") + "]"}) {
    const auto message = refusal([&] { return parse_rules(text, "rules.yaml"); });
    EXPECT_TRUE(mentions(message, "line "));
    EXPECT_TRUE(mentions(message, "the limit of"));
  }
}

TEST(Limits, AMatrixCannotMultiplyWithoutBound) {
  const auto gate = [](const std::string& command, const std::string& matrix) {
    return refusal([&] {
      return parse_gate(
          "reference: a\ncandidates:\n  b:\n    command: " + command + "\n    matrix:\n" + matrix,
          "ttrace.yaml", load_rules);
    });
  };
  std::string doubling;
  for (char key = 'a'; key < 'z'; ++key) {
    const std::string next = {'{', static_cast<char>(key + 1), '}'};
    doubling += std::string("      ") + key + ": '" + next + next + "'\n";
  }
  EXPECT_TRUE(mentions(gate("run {a}", doubling), "longer than the limit"));
  const std::string values = ": [" + times(40, "1, ") + "1]\n";
  EXPECT_TRUE(mentions(gate("run {a} {b}", "      a" + values + "      b" + values), "1681"));
}

TEST(Limits, ARenameWithManyStarsTakesNoTimeToFail) {
  const std::string name = times(200, "a");
  EXPECT_EQ(parse_rules("rename: {'" + times(50, "*a") + "b': c}", "rules").rename(name), name);
}

}  // namespace
}  // namespace ttrace::test
