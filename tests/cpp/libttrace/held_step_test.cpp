#include "ttrace/held_step.h"

#include <gtest/gtest.h>

#include <cmath>

#include "thread_communicator.h"

namespace ttrace::test {
namespace {

TEST(BroadcastTables, KeepsNamesThatAreNotUtf8AndNanAndAll64BitsOfAChecksum) {
  const std::string name("a\xff\0b", 4);
  const Layout layout = {{{name, 1, 4}, {Split::Kind::sliced, -1, {4, 1, 1}}}};
  const HeldStep sent{
      .header = {.run_id = name, .rank = 1, .axes = {{name, 1, 4}}, .facts = {{name, name}}},
      .calls = {{.module = name, .recomputed = true, .left = INT64_MAX}},
      .records = {{.id = {3, name, 2, Role::output, name, true},
                   .dtype = DType::e4m3,
                   .shape = {2, 3},
                   .layout = layout,
                   .flat = Slice{1, 5},
                   .scale = NAN,
                   .replaced = 0.1,
                   .checksum = UINT64_MAX - 1},
                  {.missing = name}}};
  HeldStep got;
  ThreadCommunicator::run(2, [&](Communicator& communicator) {
    HeldStep own = sent;
    broadcast_tables(communicator, 1, communicator.rank() == 1 ? own : got);
    return Report{};
  });

  EXPECT_EQ(got.header.run_id, name);
  EXPECT_EQ(got.header.axes, sent.header.axes);
  EXPECT_EQ(got.header.facts, sent.header.facts);
  EXPECT_EQ(got.calls.at(0).module, name);
  EXPECT_EQ(got.calls.at(0).left, INT64_MAX);
  const Record& full = got.records.at(0);
  EXPECT_EQ(full.id, sent.records[0].id);
  EXPECT_EQ(full.dtype, DType::e4m3);
  EXPECT_EQ(full.shape, (Shape{2, 3}));
  EXPECT_EQ(full.layout, layout);
  EXPECT_EQ(full.flat, (Slice{1, 5}));
  EXPECT_TRUE(std::isnan(full.scale.value()));
  EXPECT_EQ(full.replaced, 0.1);
  EXPECT_EQ(full.checksum, UINT64_MAX - 1);
  const Record& bare = got.records.at(1);
  EXPECT_EQ(bare.missing, name);
  EXPECT_FALSE(bare.flat || bare.scale || bare.replaced);
}

}  // namespace
}  // namespace ttrace::test
