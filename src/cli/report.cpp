#include "cli/commands.hpp"
#include "cli/study_options.hpp"
#include "io/input_file.hpp"
#include "io/mapped_file.hpp"
#include "io/new_file.hpp"
#include "study/report_page.hpp"

namespace lockstep {

void run_report(const LoneInvocation& call) {
  std::vector<std::string> folders;
  std::string out = "report.html";
  Abscissa x = Abscissa::steps;
  bool fits = false;
  bool json = false;
  CommandLine options("report", "Plot runs and sweeps on one HTML page");
  options.add("folders", folders, "Runs, sweeps, or folders that hold some");
  options.add_path("--out", out, "The page. It replaces an earlier report, and no other file");
  add_report_options(options, x, fits);
  options.add_flag("--json", json, "Print the runs' names and the fit as JSON");
  options.make_required("folders");
  if (!call.parse(options)) return;

  Study study = Study::find_in(folders);
  if (fits) study.law = fit_scaling_law(study.runs);
  const std::string page = report_page(study, x);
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
  replace_file(out, page);
  if (json) {
    Json names = Json::array();
    for (const RunLog& run : study.runs) names.push_back(run.name);
    return call.console.result(
        to_text(Json{{"runs", names}, {"fit", study.law ? study.law->json() : Json()}}, 2));
  }
  if (study.law) call.console.line(study.law->describe());
  call.console.line(fmt::format("{} run(s) and {} sweep(s) over ranks: {}", study.runs.size(),
                                study.rank_sweeps.size(), out));
}

}  // namespace lockstep
