#include "cli/commands.hpp"
#include "io/input_file.hpp"
#include "io/mapped_file.hpp"
#include "io/new_file.hpp"
#include "study/report_page.hpp"

namespace lockstep {

void run_report(const LoneInvocation& call) {
  std::vector<std::string> folders;
  std::string out = "report.html";
  CommandLine options("report", "Plot runs and sweeps on one HTML page");
  options.add("folders", folders, "Each the --out of a run or a sweep");
  options.add_path("--out", out, "The page. It replaces an earlier report, and no other file");
  options.make_required("folders");
  if (!call.parse(options)) return;

  std::vector<RunLog> runs;
  std::vector<NamedSweep> sweeps;
  for (const std::filesystem::path folder : folders) {
    if (is_there(folder / kSweepFile)) {
      sweeps.push_back({folder.string(), Sweep::read(folder / kSweepFile)});
    } else {
      runs.emplace_back(folder);
    }
  }
  for_option("--out", [&] {
    require(!out.empty(), "it must name a file");
    for (const std::filesystem::path& path : {std::filesystem::path(out), draft_of(out)}) {
      if (!is_there(path)) continue;
      const MappedFile old(path);
      require(old.size() == 0 || old.bytes().starts_with(kReportOpening),
              "{} exists, and is no report", path.string());
    }
    make_folder(std::filesystem::absolute(out).parent_path());
  });
  replace_file(out, report_page(runs, sweeps));
  call.console.line(fmt::format("{} run(s) and {} sweep(s): {}", runs.size(), sweeps.size(), out));
}

}  // namespace lockstep
