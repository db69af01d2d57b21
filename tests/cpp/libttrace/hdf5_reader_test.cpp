#include <gtest/gtest.h>
#include <hdf5.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "checks.h"
#include "reader/hdf5_object.h"
#include "scratch_folder.h"
#include "ttrace/difference.h"
#include "ttrace/run.h"
#include "ttrace/store.h"
#include "ttrace/trace.h"

namespace ttrace::test {
namespace {

/// A file whose group `tensors` has this many datasets. All but the first are empty, and not in the
/// index.
void write_numbers(const std::filesystem::path& path, int count) {
  {
    FileWriter writer(path);
    const int first = 0;
    if (count > 0) {
      writer.add({.id = {.role = Role::buffer}, .dtype = DType::i32},
                 reinterpret_cast<const std::byte*>(&first));
    }
    writer.commit({.run_id = "run"}, {});
  }
  const hid_t access = H5Pcreate(H5P_FILE_ACCESS);
  H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18);
  const hid_t file = H5Fopen(path.c_str(), H5F_ACC_RDWR, access);
  const hsize_t none = 0;
  const hid_t space = H5Screate_simple(1, &none, nullptr);
  for (int number = 1; number < count; ++number) {
    const std::string name = "tensors/" + std::to_string(number);
    H5Dclose(H5Dcreate2(file, name.c_str(), H5T_STD_I32LE, space, H5P_DEFAULT, H5P_DEFAULT,
                        H5P_DEFAULT));
  }
  H5Sclose(space);
  H5Fclose(file);
  H5Pclose(access);
}

/// All that libhdf5 finds in an object and below it, as text.
std::string as_the_library_reads(hid_t parent, const std::string& name) {
  const hid_t object = H5Oopen(parent, name.c_str(), H5P_DEFAULT);
  if (object < 0) return "unreadable";
  std::string text = name;
  for (const char* key : {"ttrace_format", "step", "rank", "world_size", "xxh3"}) {
    if (H5Aexists(object, key) <= 0) continue;
    std::uint64_t value = 0;
    const hid_t attribute = H5Aopen(object, key, H5P_DEFAULT);
    H5Aread(attribute, H5T_NATIVE_UINT64, &value);
    H5Aclose(attribute);
    text += " " + std::to_string(value);
  }
  if (H5Iget_type(object) == H5I_DATASET) {
    const hid_t type = H5Dget_type(object);
    std::string bytes(H5Dget_storage_size(object) + 1, '\0');
    H5Dread(object, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, bytes.data());
    H5Tclose(type);
    text += bytes;
  } else if (H5G_info_t group{}; H5Gget_info(object, &group) >= 0) {
    for (hsize_t i = 0; i < group.nlinks; ++i) {
      char child[32] = {};
      H5Lget_name_by_idx(object, ".", H5_INDEX_NAME, H5_ITER_INC, i, child, 31, H5P_DEFAULT);
      text += as_the_library_reads(object, child);
    }
  }
  H5Oclose(object);
  return text;
}

std::string as_the_library_reads(const std::filesystem::path& path) {
  const hid_t file = H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
  std::string text = as_the_library_reads(file, "/");
  H5Fclose(file);
  return text;
}

// From links in the group's header to a tree of four levels over a heap with tables in its table.
TEST(Hdf5Reader, FindsEveryDatasetOfAGroupOfAnySize) {
  const ScratchFolder folder;
  for (const int count : {0, 1, 8, 9, 46, 1200, 40'000}) {
    const auto path = folder.path() / std::to_string(count);
    write_numbers(path, count);
    TraceFile(path).verify();
    const InputFile file(path, InputFile::Origin::trace);
    hdf5::Source source(file);
    const auto parts = hdf5::read_links(source, hdf5::read_root(source));
    const auto group = std::ranges::find(parts, "tensors", &hdf5::Link::name);
    std::set<std::string> names;
    for (const auto& link : hdf5::read_links(source, hdf5::read_object(source, group->address)))
      names.insert(link.name);
    ASSERT_EQ(std::ssize(names), count);
  }
}

TEST(Hdf5Reader, NoticesAFlipInEveryByteThatTheLibraryReads) {
  const ScratchFolder folder;
  const auto path = folder.path() / "step0-rank0.h5";
  write_numbers(path, 46);
  const std::string before = as_the_library_reads(path);
  const std::string bytes = read_text(path);
  ASSERT_TRUE(mentions(before, "45"));

  // A flip that goes unnoticed stays, so that the library meets all of them together.
  std::fstream stream(path, std::ios::in | std::ios::out | std::ios::binary);
  int unnoticed = 0;
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    const auto put = [&](int byte) {
      stream.seekp(static_cast<std::streamoff>(at)).put(static_cast<char>(byte)).flush();
    };
    put(bytes[at] ^ (1 << (at % 8)));
    try {
      TraceFile(path).verify();
      ++unnoticed;
    } catch (const Error& error) {
      ASSERT_TRUE(mentions(error.what(), path)) << "byte " << at;
      put(bytes[at]);
    }
  }
  EXPECT_GT(unnoticed, 0);  // The padding.
  EXPECT_TRUE(as_the_library_reads(path) == before);
}

const std::filesystem::path kHdf5Samples = TTRACE_TEST_DATA;

// It is format1.h5 with one bit flipped in the address of the root's attribute heap, and the root's
// checksum renewed. `h5dump -H` of libhdf5 1.10.8 ends in a segmentation fault on it.
TEST(Hdf5Reader, RefusesByNameAFileThatCrashesTheLibrary) {
  const auto path = kHdf5Samples / "crashes-libhdf5.h5";
  EXPECT_TRUE(mentions(refusal([&] { return TraceFile(path); }), path));
}

/// Whether two files have the same header, tables and values.
bool read_alike(const TraceFile& a, const TraceFile& b) {
  const auto key = [](const TraceFile& file) {
    return std::tuple(file.digest(), file.header().step, file.header().rank,
                      file.header().world_size, file.records().size());
  };
  if (key(a) != key(b)) return false;
  for (std::size_t row = 0; row < a.records().size(); ++row) {
    const RecordView& record = a.records()[row];
    if (record.bytes() == 0) continue;
    const Sums sums = difference(a.values(record), b.values(b.records()[row]), record.range.size());
    if (sums.dd != 0 || sums.non_finite != 0) return false;
  }
  return true;
}

// Made by `h5repack format1.h5 repacked.h5`, with libhdf5 1.10.8.
TEST(Hdf5Reader, FindsTheValuesThatH5repackMovedAndLeftUnaligned) {
  const TraceFile repacked(kHdf5Samples / "repacked.h5");
  repacked.verify();
  EXPECT_TRUE(read_alike(repacked, TraceFile(kHdf5Samples / "format1.h5")));
  EXPECT_TRUE(std::ranges::any_of(repacked.records(), [](const RecordView& record) {
    return record.offset % size_of(record.dtype) != 0;
  }));
}

// Made from format1/candidate/step1-rank1.h5. No checksum guards its superblock, its groups or the
// root's attributes, which `Trace` checks against the file's name and the other ranks' files.
TEST(Hdf5Reader, NeverReadsOtherContentFromARepackedFileWithAFlippedBit) {
  const ScratchFolder folder;
  const auto path = step_path(folder.path(), 1, 1);
  const TraceFile original(kHdf5Samples / "repacked-step.h5");
  const std::string bytes = read_text(original.path());
  write_text(path, bytes);
  std::filesystem::copy(step_path(kHdf5Samples / "format1/candidate", 1, 0), folder.path());
  std::fstream stream(path, std::ios::in | std::ios::out | std::ios::binary);
  int refused = 0;
  for (std::size_t at = 0; at < bytes.size(); at += at < 2048 ? 1 : 13) {
    const auto put = [&](int byte) {
      stream.seekp(static_cast<std::streamoff>(at)).put(static_cast<char>(byte)).flush();
    };
    put(bytes[at] ^ (1 << (at % 7)));
    try {
      const TraceFile file = Trace(folder.path()).open(1).at(1);
      file.verify();
      ASSERT_TRUE(read_alike(file, original)) << "byte " << at;
    } catch (const Error& error) {
      ASSERT_TRUE(mentions(error.what(), path)) << "byte " << at;
      ++refused;
    }
    put(bytes[at]);
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace ttrace::test
