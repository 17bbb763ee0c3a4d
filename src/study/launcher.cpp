#include "study/launcher.hpp"

#include <unistd.h>

#include <iomanip>
#include <sstream>

#include "core/environment.hpp"
#include "core/error.hpp"
#include "io/mapped_file.hpp"
#include "study/subprocess.hpp"

namespace lockstep {
namespace {

/// What the program said of its failure, if anything.
std::string complaint_in(const std::filesystem::path& log) {
  constexpr std::string_view kMark = "lockstep: error";
  const MappedFile file(log);
  const std::size_t at = file.bytes().find(kMark);
  if (at == std::string_view::npos) return {};
  const std::string_view rest = file.bytes().substr(file.bytes().find(' ', at + kMark.size()) + 1);
  return std::string(rest.substr(0, rest.find('\n')));
}

}  // namespace

void Launcher::require_no_launcher(const char* command) {
  require(environment("OMPI_COMM_WORLD_SIZE").empty(),
          "{} starts the launcher itself; run it without mpirun", command);
}

RunOutcome Launcher::train(Index ranks, const std::vector<std::string>& arguments,
                           const std::filesystem::path& log) const {
  std::vector<std::string> words{by_srun ? "srun" : "mpirun", "-n", std::to_string(ranks)};
  if (!by_srun) {
    if (options.find("bind-to") == std::string::npos)
      words.insert(words.end(), {"--bind-to", "none"});
    words.emplace_back("--oversubscribe");
    if (geteuid() == 0) words.emplace_back("--allow-run-as-root");
  }
  std::istringstream extra(options);
  for (std::string word; extra >> std::quoted(word);) words.push_back(word);
  words.insert(words.end(), {std::filesystem::read_symlink("/proc/self/exe").string(), "train"});
  words.insert(words.end(), arguments.begin(), arguments.end());

  const int status = run_logged(words, log);
  if (status == 0) return {};
  if (status == 127 && std::filesystem::is_empty(log))
    return {"cannot find " + words.front(), true};
  const std::string complaint = complaint_in(log);
  if (complaint.empty())
    return {fmt::format("{} ended with status {}; see {}", words.front(), status, log.string())};
  // More ranks may cure a want of memory, but no other fault of the options.
  return {complaint, status == 2 && complaint.find("too large for") == std::string::npos};
}

}  // namespace lockstep
