#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/stored_tensor.h"

namespace graft::test {

// A path under tests/fixtures.
std::filesystem::path fixture(std::string_view relative);

// A fresh folder, removed with the object.
class TempFolder {
 public:
  TempFolder();
  // Starts as a copy of a fixture folder.
  explicit TempFolder(std::string_view fixture_folder);
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  [[nodiscard]] std::string read(std::string_view file) const;
  // Creates the file's folders too.
  void write(std::string_view file, std::string_view contents) const;
  // Applies a JSON merge patch: null removes a key.
  void patch_json(std::string_view file, std::string_view patch) const;
  void write_tensors(std::string_view file, const std::vector<StoredTensor>& tensors) const;
  void edit_tensors(std::string_view file,
                    const std::function<void(std::vector<StoredTensor>&)>& edit) const;

 private:
  std::filesystem::path path_;
};

// A tensor that owns a copy of `bytes`.
StoredTensor make_tensor(std::string name, DType dtype, Shape shape,
                         std::span<const std::byte> bytes);

template <class T>
StoredTensor make_tensor(std::string name, DType dtype, Shape shape, const std::vector<T>& values) {
  return make_tensor(std::move(name), dtype, std::move(shape), std::as_bytes(std::span(values)));
}

// The tensor called `name`, which must be there.
StoredTensor& tensor_named(std::vector<StoredTensor>& tensors, std::string_view name);

// Matches a callable that throws E with all of `words` in its message.
template <class E, class... Words>
auto throws_with(const Words&... words) {
  return ::testing::ThrowsMessage<E>(::testing::AllOf(::testing::HasSubstr(words)...));
}

}  // namespace graft::test
