#include <gtest/gtest.h>

#include "ttrace/render.h"

namespace ttrace::test {
namespace {

TEST(Evidence, AnOptionalPartNeedsItsFirstField) {
  const std::vector<std::string> names = {"a", "b"};
  EXPECT_EQ(to_text(Evidence{"likewise", {{"names", names}, {"more", 0}}}), "likewise a, b");
  EXPECT_EQ(to_text(Evidence{"likewise", {{"names", names}, {"more", 3}}}),
            "likewise a, b and 3 more");
  EXPECT_EQ(to_text(Evidence{"boundary-matches", {{"module", std::string()}}}),
            "the boundary of the model matches");
}

TEST(Evidence, ANameIsNeverTakenForATemplate) {
  const std::string name = "[{module}|x]{0}";
  const Evidence inner{"boundary-matches", {{"module", name}}};
  EXPECT_EQ(to_text(Evidence{"excused", {{"reason", Evidence{"differs"}}, {"excuse", inner}}}),
            "it differs; the boundary of [{module}|x]{0} matches");
}

TEST(Evidence, ALineEndInANameDoesNotSplitAProblem) {
  const Report report{
      .problem = Evidence{"reference-ends-early", {{"step", 1}, {"file", std::string("a\nb")}}}};
  const Problem problem = problem_of(report).value();
  EXPECT_EQ(problem.summary, "the reference ends after step 1, and the candidate goes on");
  EXPECT_EQ(problem.evidence, std::vector<std::string>{"there is no a\nb"});
}

}  // namespace
}  // namespace ttrace::test
