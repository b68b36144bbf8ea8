#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <string>

#include "base/file_bytes.h"
#include "graft/errors.h"
#include "support/files.h"

namespace graft::test {
namespace {

TEST(MappingGuard, AFileThatWasCutUnderItsReaderIsNamedEvenIfItIsRestored) {
  const TempFolder folder;
  const std::string contents(1 << 20, 'x');
  folder.write("cut", contents);
  folder.write("whole", contents);
  const auto cut = FileBytes::map(folder.path() / "cut");
  const auto whole = FileBytes::map(folder.path() / "whole");

  std::filesystem::resize_file(cut->name(), 0);
  EXPECT_EQ(std::ranges::count(cut->bytes(), std::byte{'x'}), 0);
  folder.write("cut", contents);
  EXPECT_THROW(static_cast<void>(cut->write_time_ns()), CheckpointError);
  EXPECT_EQ(std::ranges::count(whole->bytes(), std::byte{'x'}), contents.size());
  EXPECT_GT(whole->write_time_ns(), 0);
}

}  // namespace
}  // namespace graft::test
