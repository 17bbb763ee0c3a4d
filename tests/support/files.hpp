#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace lockstep::test {

/// A new, empty folder that is removed with this object.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  std::string path() const { return path_.string(); }
  std::string operator/(const std::string& name) const { return (path_ / name).string(); }
  /// Creates the file and its folders, and returns its path.
  std::string write(const std::string& name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::filesystem::path& path);
/// The path of something in tests/fixtures.
std::string fixture(const std::string& name);

/// The message of the InputError that `work` throws, or a word on what happened instead.
std::string rejection_of(const std::function<void()>& work);

}  // namespace lockstep::test
