#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Token files as other programs write them.

namespace lockstep::test {

using Ids = std::vector<std::int64_t>;

inline std::string little_endian(const Ids& ids, int width) {
  std::string bytes;
  for (const std::int64_t id : ids) {
    for (int byte = 0; byte < width; ++byte) bytes += static_cast<char>(id >> (8 * byte));
  }
  return bytes;
}

inline std::string llm_c_file(const Ids& ids, int width) {
  std::string header =
      little_endian({width == 2 ? 20240520 : 20240801, width == 2 ? 1 : 7, std::ssize(ids)}, 4);
  header.resize(1024);
  return header + little_endian(ids, width);
}

inline std::string llmq_file(const Ids& ids, const std::string& mask = "") {
  std::string header = "BIN.TOK\n";
  header += mask.empty() ? little_endian({1, 4, std::ssize(ids)}, 4)
                         : little_endian({2, 4, std::ssize(ids), 128, 1}, 4);
  header.resize(1024, '*');
  return header + little_endian(ids, 4) + mask;
}

inline std::string megatron_index(int type, int width, const Ids& lengths, const Ids& documents) {
  Ids offsets(lengths.size());
  for (std::size_t i = 1; i < lengths.size(); ++i)
    offsets[i] = offsets[i - 1] + width * lengths[i - 1];
  return "MMIDIDX" + little_endian({0}, 2) + little_endian({1}, 8) + little_endian({type}, 1) +
         little_endian({std::ssize(lengths), std::ssize(documents)}, 8) +
         little_endian(lengths, 4) + little_endian(offsets, 8) + little_endian(documents, 8);
}

inline std::string numpy_file(const std::string& type, const std::string& shape,
                              const std::string& data, int version = 1) {
  const std::string dict =
      "{'descr': '" + type + "', 'fortran_order': False, 'shape': (" + shape + "), } \n";
  return "\x93NUMPY" + little_endian({version}, 2) +
         little_endian({std::ssize(dict)}, version == 1 ? 2 : 4) + dict + data;
}

}  // namespace lockstep::test
