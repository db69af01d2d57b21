#include <gtest/gtest.h>

#include <set>

#include "random.h"
#include "targets.h"
#include "ttrace/run.h"

namespace ttrace::test {
namespace {

/// Deletes, repeats or overwrites a few characters.
std::string mistyped(std::string text, Random& random) {
  static constexpr std::string_view kLetters = " \n\t\r:-,[]{}&*!|>'\"#%?\\<0a\xff";
  for (int count = random.between(1, 3); count > 0 && !text.empty(); --count) {
    const auto at = random.bits() % text.size();
    const auto size = static_cast<std::size_t>(random.between(1, 12));
    switch (random.between(0, 2)) {
      case 0: text.erase(at, size); break;
      case 1: text.insert(at, text.substr(random.bits() % text.size(), size)); break;
      default: text[at] = random.pick(kLetters);
    }
  }
  return text;
}

TEST(Fuzzing, AMistypedYamlFileIsReadOrRefusedWithItsLine) {
  const auto seeds = std::filesystem::path(TTRACE_TEST_DATA) / "../../fuzz/yaml-seeds";
  for (const auto& path :
       std::set<std::filesystem::path>(std::filesystem::directory_iterator(seeds), {})) {
    const std::string text = read_text(path);
    EXPECT_TRUE(fuzz::yaml_target(text)) << path;
    int accepted = 0;
    for (int seed = 0; seed < 1000; ++seed) {
      Random random(seed);
      ASSERT_NO_THROW(accepted += fuzz::yaml_target(mistyped(text, random))) << path << seed;
    }
    EXPECT_GT(accepted, 20) << path;
    EXPECT_LT(accepted, 900) << path;
  }
}

TEST(Fuzzing, AnEditedTraceIsComparedOrRefused) {
  int verdicts = 0;
  for (int seed = 0; seed < 1000; ++seed) {
    Random random(seed);
    std::string edits(random.between(6, 24), '\0');
    for (char& byte : edits) byte = static_cast<char>(random.bits());
    ASSERT_NO_THROW(verdicts += fuzz::trace_target(edits)) << seed;
  }
  EXPECT_GT(verdicts, 40);  // So the edits do get past the checksums.
  EXPECT_LT(verdicts, 700);
}

}  // namespace
}  // namespace ttrace::test
