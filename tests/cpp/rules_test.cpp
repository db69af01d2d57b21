#include <gtest/gtest.h>

#include "checks.h"
#include "scratch_folder.h"
#include "ttrace/render.h"
#include "ttrace/rules_file.h"
#include "ttrace/run.h"

namespace ttrace::test {
namespace {

Rules rules_of(const std::string& text) { return parse_rules(text, "rules.yaml"); }

TensorId weight_in(const std::string& module) {
  return {.module = module, .role = Role::weight, .path = "weight"};
}

constexpr const char* kEverySection = R"(# One of each.
rename:
  blocks.*.attn: layers.*.attention
layouts:
  "*.fc1.weight": slice(0, 1:1)
ignore:
  - rotary
waive:
  - module: head
    cause: unmasked-padding
    reason: the vocabularies differ
)";

void expect_every_section(const Rules& rules) {
  EXPECT_EQ(rules.rename("blocks.3.attn"), "layers.3.attention");
  EXPECT_EQ(rules.layout(weight_in("mlp.fc1")), (Split{Split::Kind::sliced, 0, {1, 1}}));
  EXPECT_TRUE(rules.ignores(weight_in("rotary")));
  EXPECT_EQ(rules.waiver({.module = "head", .cause = Cause::unmasked_padding}),
            "the vocabularies differ");
  EXPECT_TRUE(rules.unused().empty());
}

TEST(RulesFile, HasFourSections) { expect_every_section(rules_of(kEverySection)); }

TEST(RulesFile, MayBeSavedWithAByteOrderMarkAndCarriageReturns) {
  std::string text = "\xEF\xBB\xBF";
  for (const char letter : std::string(kEverySection)) {
    if (letter == '\n') text += '\r';
    text += letter;
  }
  const ScratchFolder folder;
  write_text(folder.path() / "rules.yaml", text);
  expect_every_section(load_rules(folder.path() / "rules.yaml"));
}

TEST(RulesFile, TakesKeywordsInAnyCaseButNamesAsTheyAre) {
  const Rules rules = rules_of(
      "Layouts: {Head: SLICE(1)}\n"
      "WAIVE: [{Module: Head, Phase: Forward, Cause: Scale, Reason: Known}]");
  EXPECT_EQ(rules.layout(weight_in("Head")), (Split{Split::Kind::sliced, 1}));
  EXPECT_FALSE(rules.layout(weight_in("head")));
  EXPECT_EQ(rules.waiver({.module = "Head", .phase = Phase::forward, .cause = Cause::scale}),
            "Known");
}

TEST(RulesFile, MayBeEmpty) {
  for (const char* text : {"", "# nothing yet\n", "---\n", "rename:\nignore:\nwaive: []\n"}) {
    EXPECT_TRUE(rules_of(text).unused().empty()) << text;
  }
}

TEST(RulesFile, ThatIsAbsentIsRefusedByName) {
  const ScratchFolder folder;
  const auto path = folder.path() / "rules.yaml";
  EXPECT_TRUE(mentions(refusal([&] { return load_rules(path); }), path));
}

TEST(RulesFile, NamesTheLineOfAMistake) {
  const std::vector<std::pair<const char*, int>> cases = {
      {"ignore: [a]\nlayout:\n  a: sum\n", 2},
      {"\njust text\n", 2},
      {"\n,\n", 2},
      {"ignore:\n  - 'a\n  - b\n", 2},
      {"ignore:\n  - a\n  - “*.bias”\n", 3},
      {"ignore:\n  - a\n  - gr\xF6\xDF\n", 3},
      {"ignore:\n  - a\n  - b\u200B\n", 3},
      {"ignore:\n  - a\x04\n  - b\n", 2},
      {"ignore:\n  - ! a\n", 2},
      {"\nignore: a, b\n", 2},
      {"ignore:\n  -a\n", 2},
      {"ignore:\n  - a\n  - *.bias\n", 3},
      {"ignore:\n  - a\n  - b: c\n", 3},
      {"ignore: [a]\nignore: [b]\n", 2},
      {"ignore: [a]\n---\nignore: [b]\n", 3},
      {"layouts:\n  a: sum\n  b: shard(0)\n", 3},
      {"layouts:\n  a: sum\n  a: mean\n", 3},
      {"layouts:\n  - a\n", 2},
      {"layouts:\n  a:\n\n\n  b: sum\n", 2},
      {"rename:\n  a: b\n  c: d.*\n", 3},
      {"rename:\n  a:\n\nignore: [b]\n", 2},
      {"waive:\n  - module: a\n    reason:\n\nignore: [b]\n", 3},
      {"waive:\n  - module: a\n    phase: sideways\n    reason: r\n", 3},
      {"waive:\n  - module: a\n    reason: r\n    cause: luck\n", 4},
      {"waive:\n  - module: a\n    why: r\n", 3},
      {"waive:\n  - module: a\n", 2},
      {"waive:\n  - phase: forward\n    reason: r\n", 2}};
  for (const auto& bad : cases) {
    SCOPED_TRACE(bad.first);
    const auto message = refusal([&] { return rules_of(bad.first); });
    EXPECT_TRUE(mentions(message, "rules.yaml"));
    EXPECT_TRUE(mentions(message, "line " + std::to_string(bad.second) + ":"));
  }
}

TEST(RulesFile, ListsTheLinesOfRulesThatMatchedNothing) {
  const Rules rules = rules_of(kEverySection);
  EXPECT_EQ(rules.unused().size(), 4U);
  EXPECT_TRUE(rules.ignores(weight_in("rotary")));
  EXPECT_EQ(rules.rename("blocks.0.attn"), "layers.0.attention");
  EXPECT_FALSE(rules.layout(weight_in("mlp.fc2")));
  const auto unused = rules.unused();
  ASSERT_EQ(unused.size(), 2U);
  EXPECT_TRUE(mentions(to_text(unused[0]), "line 5 of rules.yaml"));
  EXPECT_TRUE(mentions(to_text(unused[1]), "line 9 of rules.yaml"));
}

TEST(Renaming, CarriesOverToAllThatLiesInAModule) {
  const Rules rules = rules_of("rename: {h.*.experts.*: layers.*.moe.*, ln: norm, model: ''}");
  EXPECT_EQ(rules.rename("h.12.experts.3.fc1.weight"), "layers.12.moe.3.fc1.weight");
  EXPECT_EQ(rules.rename("ln.bias"), "norm.bias");
  EXPECT_EQ(rules.rename("model.head"), "head");
}

TEST(Renaming, MatchesOnlyWholePartsFromTheStart) {
  const Rules rules = rules_of("rename: {layers.1: first}");
  for (const char* name : {"layers.10", "decoder.layers.1", "layers", ""}) {
    EXPECT_EQ(rules.rename(name), name);
  }
}

TEST(Renaming, AppliesTheFirstRuleAloneSoThatNamesCanBeSwapped) {
  const Rules rules = rules_of("rename: {a: b, b: a, a.x: c}");
  EXPECT_EQ(rules.rename("a.x"), "b.x");
  EXPECT_EQ(rules.rename("b.x"), "a.x");
}

TEST(Waiving, NeedsEveryFieldThatIsGivenToAgree) {
  const Rules rules = rules_of("waive: {module: 'mlp.*', phase: forward, cause: scale, reason: r}");
  EXPECT_TRUE(rules.waiver({.module = "mlp.fc1", .phase = Phase::forward, .cause = Cause::scale}));
  EXPECT_FALSE(rules.waiver({.module = "head", .phase = Phase::forward, .cause = Cause::scale}));
  EXPECT_FALSE(
      rules.waiver({.module = "mlp.fc1", .phase = Phase::backward, .cause = Cause::scale}));
  EXPECT_FALSE(rules.waiver({.module = "mlp.fc1", .phase = Phase::forward, .cause = Cause::zeros}));
}

TEST(Pattern, SelectsATensorByItsNameItsModuleOrAnAncestor) {
  const TensorId input{.module = "layers.10.mlp", .role = Role::input, .path = "x"};
  for (const char* pattern :
       {"layers.10.mlp:input(x)", "*:input", "*.mlp", "layers.10", "layers"}) {
    EXPECT_TRUE(selects(pattern, input)) << pattern;
  }
  for (const char* pattern : {"layers.1", "mlp", "*:input_grad", "*:input(y)", "*.x", ""}) {
    EXPECT_FALSE(selects(pattern, input)) << pattern;
  }
}

TEST(Pattern, SelectsAllTensorsOfAParameterByItsName) {
  const TensorId moment{.module = "fc1", .role = Role::state, .path = "bias.exp_avg"};
  EXPECT_TRUE(selects("*.bias", moment));
  EXPECT_TRUE(selects("fc1.bias.exp_avg:state", moment));
  EXPECT_FALSE(selects("fc1.bias:update", moment));
}

}  // namespace
}  // namespace ttrace::test
