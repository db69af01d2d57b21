#include "ttrace/store.h"

#include <gtest/gtest.h>
#include <hdf5.h>

#include <fstream>

#include "checks.h"
#include "number_oracle.h"
#include "scratch_folder.h"
#include "ttrace/run.h"
#include "ttrace/trace_file.h"

namespace ttrace::test {
namespace {

namespace fs = std::filesystem;

/// A file's content, with every dtype, role and optional field. data/format1*.h5 hold it too.
struct Specimen {
  Header header{
      "5eed", 3, 1, 4, {{"dp", 0, 2}, {"tp", 1, 2}}, {{"command", "größe.py"}, {"a", ""}}};
  std::vector<Call> calls = {{"", "Model", 0, 2, 1, -1, false, 0, 3},
                             {"mlp.fc1", "Linear", 5, 2, 1, 0, true, 1, 2}};
  std::vector<Record> records;
  std::vector<std::vector<std::byte>> values;

  Specimen() {
    using enum DType;
    int row = 0;
    for (const DType dtype : {f64, f32, f16, bf16, e4m3, e5m2, i64, i32, i16, i8, u8, boolean}) {
      const auto role = static_cast<Role>(row++ % 11);
      const bool of_call = is_activation(role);
      add({.id = {3, "mlp.fc1", of_call ? 5 : 0, role, "x.0", of_call},
           .call_row = of_call ? 1 : -1,
           .dtype = dtype,
           .shape = {2, 3},
           .layout = parse_layout("dp[0/2]=sum tp[1/2]=slice(-1,2:1)")},
          {1, -2, 0, 96, 5, -7});
    }
    const auto id = [](const char* path) { return TensorId{3, "", 0, Role::gradient, path}; };
    add({.id = id("scalar")}, {0.5});
    add({.id = id("empty"), .shape = {0, 4}}, {});
    add({.id = id("flat"), .shape = {2, 4}, .flat = Slice{3, 6}}, {3, 4, 5});
    add({.id = id("unowned"), .shape = {2, 4}, .flat = Slice{8, 8}}, {});
    add({.id = id("absent"), .missing = "it is on the meta device"}, {});
  }

  void add(const Record& record, const std::vector<double>& numbers) {
    records.push_back(record);
    values.push_back(encode(record.dtype, numbers).bytes);
  }

  void write(const fs::path& path) const {
    FileWriter writer(path);
    for (std::size_t i = 0; i < records.size(); ++i) writer.add(records[i], values[i].data());
    writer.commit(header, calls);
  }

  [[nodiscard]] testing::AssertionResult is_in(const TraceFile& file) const {
    const auto of_header = [](const Header& h) {
      return std::tie(h.run_id, h.step, h.rank, h.world_size, h.axes, h.facts);
    };
    const auto of_call = [](const Call& c) {
      return std::tie(c.module, c.type, c.index, c.microbatch, c.chunk, c.parent, c.recomputed,
                      c.entered, c.left);
    };
    const auto of_record = [](const Record& r) {
      return std::tie(r.id, r.call_row, r.dtype, r.shape, r.layout, r.flat, r.missing);
    };
    auto differs = testing::AssertionFailure() << "the file differs in ";
    if (of_header(file.header()) != of_header(header)) return differs << "its header";
    if (!std::ranges::equal(file.calls(), calls, {}, of_call, of_call)) return differs << "a call";
    if (file.records().size() != records.size()) return differs << "its number of tensors";
    for (std::size_t i = 0; i < records.size(); ++i) {
      const RecordView& record = file.records()[i];
      const std::byte* first = file.values(record).data;
      if (of_record(record.record()) != of_record(records[i]) ||
          std::vector(first, first + record.bytes()) != values[i]) {
        return differs << to_string(records[i].id);
      }
    }
    return testing::AssertionSuccess();
  }
};

class Store : public testing::Test {
 protected:
  [[nodiscard]] std::string refusal_to_open() const {
    return refusal([&] { TraceFile(path).verify(); });
  }

  ScratchFolder folder;
  fs::path path = folder.path() / "step3-rank1.h5";
  fs::path temporary = folder.path() / "step3-rank1.h5.part";
  Specimen specimen;
};

TEST_F(Store, ReadsBackAllThatWasWritten) {
  specimen.write(path);
  const TraceFile file(path);
  file.verify();
  EXPECT_TRUE(specimen.is_in(file));
  EXPECT_FALSE(fs::exists(temporary));
}

// Never write these files anew: they stand for the traces that users have kept.
TEST_F(Store, OpensFormat1WhetherOrNotTensorsShareDatasets) {
  for (const char* name : {"format1.h5", "format1-shared.h5"}) {
    const TraceFile file(fs::path(TTRACE_TEST_DATA) / name);
    file.verify();
    EXPECT_TRUE(specimen.is_in(file)) << name;
  }
}

TEST_F(Store, KeepsEqualTensorsOnceUnlessTheirFormatsDiffer) {
  specimen.records.clear();
  specimen.values.clear();
  const TensorId id{.step = 3, .role = Role::weight};
  const std::vector<double> zeros(25000);
  specimen.add({.id = id, .shape = {25000}}, zeros);
  specimen.add({.id = id, .shape = {250, 100}}, zeros);
  specimen.add({.id = id, .dtype = DType::i32, .shape = {25000}}, zeros);
  specimen.add({.id = id, .shape = {25000}}, zeros);
  specimen.write(path);
  const TraceFile file(path);
  EXPECT_TRUE(specimen.is_in(file));
  const auto offset = [&](int row) { return file.records()[row].offset; };
  EXPECT_EQ(offset(1), offset(0));
  EXPECT_NE(offset(2), offset(0));
  EXPECT_EQ(offset(3), offset(0));
  EXPECT_LT(fs::file_size(path), 250000U);
}

TEST_F(Store, GathersSmallTensorsInAFewDatasetsBetweenLargeOnes) {
  for (int number = 0; number < 3000; ++number) {
    const std::int64_t size = number % 1000 == 999 ? 40'000 : number % 700;
    specimen.add({.id = {.step = 3, .role = Role::buffer},
                  .dtype = number % 3 == 0 ? DType::i16 : DType::i32,
                  .shape = {size}},
                 std::vector<double>(size, number));
  }
  specimen.write(path);
  const TraceFile file(path);
  file.verify();
  EXPECT_TRUE(specimen.is_in(file));

  const hid_t opened = H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
  H5G_info_t tensors{};
  H5Gget_info_by_name(opened, "tensors", &tensors, H5P_DEFAULT);
  H5Fclose(opened);
  EXPECT_EQ(tensors.nlinks, 12U + 2 + 3);  // Each dtype's, two more of int32, and the large ones.
}

TEST_F(Store, HasADigestThatFollowsTheValues) {
  const auto digest = [&](const char* name) {
    specimen.write(folder.path() / name);
    return TraceFile(folder.path() / name).digest();
  };
  const auto first = digest("first");
  EXPECT_EQ(digest("same"), first);
  specimen.values[0][0] ^= std::byte{1};
  EXPECT_NE(digest("changed"), first);
}

TEST_F(Store, NeverReplacesAFinishedFile) {
  specimen.write(path);
  EXPECT_TRUE(mentions(refusal([&] { return FileWriter(path); }), path.filename()));
  EXPECT_TRUE(specimen.is_in(TraceFile(path)));
}

TEST_F(Store, NeverReplacesAFileThatAppearedWhileItWrote) {
  FileWriter writer(path);
  write_text(path, "theirs");
  EXPECT_TRUE(mentions(refusal([&] { writer.commit({}, {}); }), path.filename()));
  EXPECT_EQ(read_text(path), "theirs");
}

TEST_F(Store, LetsOnlyOneWriterHaveAName) {
  FileWriter first(path);
  EXPECT_TRUE(mentions(refusal([&] { return FileWriter(path); }), temporary.filename()));
  first.commit(specimen.header, {});
  EXPECT_EQ(TraceFile(path).header().run_id, "5eed");
}

TEST_F(Store, LeavesAnUnfinishedFileUnderItsTemporaryName) {
  FileWriter(path).add(specimen.records[0], specimen.values[0].data());
  EXPECT_FALSE(fs::exists(path));
  EXPECT_TRUE(fs::exists(temporary));
  fs::rename(temporary, path);
  EXPECT_TRUE(mentions(refusal_to_open(), path));
}

TEST_F(Store, NamesTheFileThatItCannotCreateOrFind) {
  path = folder.path() / "absent" / "step0-rank0.h5";
  EXPECT_TRUE(mentions(refusal([&] { return FileWriter(path); }), path));
  EXPECT_TRUE(mentions(refusal_to_open(), path));
}

TEST_F(Store, RefusesATruncatedFileByName) {
  specimen.write(path);
  for (auto size = static_cast<std::int64_t>(fs::file_size(path)) - 1; size > -97; size -= 97) {
    fs::resize_file(path, std::max<std::int64_t>(size, 0));
    ASSERT_TRUE(mentions(refusal_to_open(), path)) << size << " bytes";
  }
}

TEST_F(Store, NeverReadsOtherContentFromAFileWithAFlippedBit) {
  specimen.write(path);
  const std::string bytes = read_text(path);
  std::fstream stream(path, std::ios::in | std::ios::out | std::ios::binary);
  int refused = 0;
  for (std::size_t at = 0; at < bytes.size(); at += 11) {
    const auto put = [&](int byte) {
      stream.seekp(static_cast<std::streamoff>(at)).put(static_cast<char>(byte)).flush();
    };
    put(bytes[at] ^ (1 << (at % 8)));
    try {
      const TraceFile file(path);
      file.verify();
      ASSERT_TRUE(specimen.is_in(file)) << "byte " << at;  // Padding, or what only HDF5 reads.
    } catch (const Error& error) {
      ASSERT_TRUE(mentions(error.what(), path)) << "byte " << at;
      ++refused;
    }
    put(bytes[at]);
  }
  EXPECT_GT(refused, 100);
}

TEST_F(Store, NamesTheTensorThatFailsItsChecksum) {
  specimen.write(path);
  const Record record = TraceFile(path).records()[4].record();
  std::string bytes = read_text(path);
  bytes[record.offset + record.bytes() - 1] ^= 1;
  write_text(path, bytes);
  EXPECT_TRUE(mentions(refusal_to_open(), "mlp.fc1.x.0:weight"));
}

TEST_F(Store, AsksForAnUpgradeWhenTheFormatIsNewer) {
  specimen.write(path);
  const int newer = kTraceFormat + 1;
  const hid_t file = H5Fopen(path.c_str(), H5F_ACC_RDWR, H5P_DEFAULT);
  const hid_t attribute = H5Aopen(file, "ttrace_format", H5P_DEFAULT);
  ASSERT_GE(H5Awrite(attribute, H5T_NATIVE_INT, &newer), 0);
  H5Aclose(attribute);
  H5Fclose(file);
  EXPECT_TRUE(mentions(refusal_to_open(), path));
  EXPECT_TRUE(mentions(refusal_to_open(), "upgrade"));
}

TEST_F(Store, RefusesAnotherProgramsFileByName) {
  ASSERT_GE(H5Fclose(H5Fcreate(path.c_str(), H5F_ACC_EXCL, H5P_DEFAULT, H5P_DEFAULT)), 0);
  EXPECT_TRUE(mentions(refusal_to_open(), path));
  write_text(path, "loss 2.31\n");
  EXPECT_TRUE(mentions(refusal_to_open(), path));
}

}  // namespace
}  // namespace ttrace::test
