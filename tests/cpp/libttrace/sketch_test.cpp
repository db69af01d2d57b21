#include "ttrace/sketch.h"

#include <gtest/gtest.h>

#include "instruction_sets.h"
#include "random.h"
#include "ttrace/error.h"

namespace ttrace::test {
namespace {

void expect_folds_as_a_loop_does(DType dtype, std::size_t size) {
  Random random(size);
  std::vector<double> values(size);
  for (double& value : values) value = round_to(dtype, random.real());
  values.back() = -largest(dtype);
  const auto bytes = narrow(values, dtype);
  std::vector<double> columns(size, 1);
  const FoldedRun run = fold_values({bytes.data(), dtype}, {2, true}, columns);
  values.back() = 0;
  FoldedRun expected;
  for (std::size_t i = 0; i < size; ++i) {
    expected.fold.at(i % kFoldLength) += 2 * values[i];
    expected.squares += 4 * values[i] * values[i];
    ASSERT_NEAR(columns[i], 1 + (2 * values[i]), 1e-14);
  }
  for (std::size_t i = 0; i < expected.fold.size(); ++i)
    EXPECT_NEAR(run.fold.at(i), expected.fold.at(i), 1e-11);
  EXPECT_NEAR(run.squares, expected.squares, 1e-10);
}

class FoldKernel : public OnInstructionSet {};
INSTANTIATE_TEST_SUITE_P(, FoldKernel, instruction_sets(), instruction_set_name);

TEST_P(FoldKernel, FoldsAsALoopDoes) {
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    for (const std::size_t size : {1, 7, 8, 64, 1029}) expect_folds_as_a_loop_does(dtype, size);
  }
}

TEST(Sketch, AFoldMovesWithItsColumns) {
  const Fold fold = {1, 2, 3, 4, 5, 6, 7, 8};
  EXPECT_EQ(shifted(fold, 11), (Fold{6, 7, 8, 1, 2, 3, 4, 5}));
  EXPECT_EQ(shifted(shifted(fold, 3), -3), fold);
}

TEST(Sketch, AProjectionKeepsTheNormOnAverage) {
  double squares = 0;
  for (std::size_t i = 0; i < kFoldLength; ++i) {
    Fold unit = {};
    unit.at(i) = 1;
    squares += project(unit) * project(unit);
  }
  EXPECT_NEAR(squares / kFoldLength, 1, 0.01);
}

TEST(Sketch, TokensStayRowsAndSmallTensorsStayWhole) {
  const auto form = [](Role role, const Shape& shape, DType dtype = DType::bf16) {
    return to_string(choose_sketch({.role = role}, dtype, shape, element_count(shape)));
  };
  EXPECT_EQ(form(Role::output, {4096, 1, 4096}), "1 1 0");
  EXPECT_EQ(form(Role::output, {4096, 1, 32, 128}), "2 1 0");
  EXPECT_EQ(form(Role::output, {1, 32, 4096, 128}), "1 1 0");
  EXPECT_EQ(form(Role::output, {1, 1024, 50257}), "1 8 0");
  EXPECT_EQ(form(Role::gradient, {512, 256, 3, 3}), "3 1 256");
  EXPECT_EQ(form(Role::gradient, {4096}), "");
  EXPECT_EQ(form(Role::output, {4096, 1, 8}), "");
  EXPECT_EQ(form(Role::input, {8, 4096}, DType::i64), "");
}

TEST(Sketch, AFormIsReadAsItIsWritten) {
  const SketchForm form{2, 8, 256, DType::bf16};
  EXPECT_EQ(parse_sketch_form(to_string(form)), form);
  for (const char* text : {"1 2 0", "1 1", "257 1 0", "1 1 70000", "1 1 0 int8", "-1 1 0", "x"})
    EXPECT_THROW(std::ignore = parse_sketch_form(text), Error) << text;
}

}  // namespace
}  // namespace ttrace::test
