// Budgets, sweeps over options, the scaling law, and plans from data sheets.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>

#include "program/program.hpp"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class Experiment : public testing::Test {
 protected:
  Experiment() { folder.write("text.txt", read_file(fixture("parity/text.txt")).substr(0, 2001)); }

  Outcome run(const std::string& arguments) const {
    return run_shell(
        fmt::format("cd {} && {} {}", shell_quoted(folder.path()), program_on(0), arguments));
  }
  Json json_of(const std::string& arguments) const {
    const Outcome outcome = run(arguments + " --json");
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return Json::parse(outcome.out);
  }
  void plant_run(const std::string& name, double flops, double loss) const {
    folder.write(name + "/metrics.jsonl", Json{{"step", 1}, {"loss", 9}, {"flops", flops}}.dump());
    folder.write(name + "/summary.json", Json{{"val_loss", loss}}.dump());
  }

  const TempFolder folder;
  const std::string small = " --data text.txt --seq-len 10 --global-batch 6 --layers 1 ";
};

TEST_F(Experiment, ABudgetIsCoveredByWholeSteps) {
  const std::string train = "train --width 32 --val-fraction 0" + small;
  const Json summary = json_of(
      train + "--out a --tokens 1.21k --warmup 10% --schedule wsd --decay-steps 50% --min-lr 0");
  EXPECT_EQ(summary["steps"], 21);
  EXPECT_EQ(summary["tokens"], 1260);
  const std::vector<Json> steps = read_metrics(folder / "a");
  EXPECT_DOUBLE_EQ(steps[0]["lr"], 0.5e-3);
  EXPECT_DOUBLE_EQ(steps[10]["lr"], 1e-3);
  EXPECT_DOUBLE_EQ(steps[20]["lr"], 1e-3 / 11);
  EXPECT_DOUBLE_EQ(steps[20]["epoch"], 21 * 6 / 200.0);
  EXPECT_DOUBLE_EQ(steps[20]["flops"], 1260 * (6 * (12 * 32 * 32 + 256 * 32) + 12 * 32 * 10));
  EXPECT_EQ(json_of(train + "--out b --epochs 0.3")["steps"], 10);

  // What is left of it is spent in steps of the new size.
  json_of(train + "--out c --tokens 1200 --stop-after 10");
  const Json resumed = json_of("train --resume --out c --global-batch 12");
  EXPECT_EQ(resumed["steps"], 15);
  EXPECT_EQ(resumed["tokens"], 1200);
  EXPECT_EQ(json_of("train --resume --out c --steps 16")["tokens"], 1320);

  const Outcome logged = run(train + "--out d --steps 5 --log-every 2 --noise-scale");
  EXPECT_THAT(logged.out, AllOf(HasSubstr("step 4/5"), HasSubstr("lr 4e-05  240 tokens"),
                                Not(HasSubstr("step 3/5"))));
  EXPECT_THAT(logged.err, HasSubstr("--micro-batch"));
  EXPECT_EQ(read_metrics(folder / "d").back().at("noise_scale"), nullptr);
  for (const auto& [options, cause] :
       {std::pair("--steps 3 --tokens 9", "only one of"),
        {"--epochs nan", "--epochs must be"},
        {"--warmup 101%", "from 0% to 100%"},
        {"--decay-steps 3", "--schedule wsd"},
        {"--schedule wsd --decay-steps 1901", "the 1900 steps after"},
        {"--eval-on-start", "needs --val-data"},
        {"--width 33", "give --heads"},
        {"--a 1 --b", "--a 1 --b"}}) {
    EXPECT_THAT(run(train + "--out e " + options).messages(), ElementsAre(HasSubstr(cause)));
  }
}

TEST_F(Experiment, ABudgetHoldsAcrossAChangeOfSources) {
  folder.write("other.txt", read_file(fixture("parity/text.txt")).substr(7, 501));
  const std::string train = "train --width 32 --val-fraction 0 --resume " + small + "--out ";
  json_of(train + "a --tokens 1200 --data other.txt --data-weights 1 9 --stop-after 10");
  json_of(train + "a --tokens 1200 --stop-after 12");
  EXPECT_EQ(json_of(train + "a --tokens 1200")["steps"], 20);
  EXPECT_EQ(json_of(train + "b --epochs 0.6 --data other.txt --data-weights 0 1")["steps"], 5);
}

TEST_F(Experiment, ASweepVariesListsAndOverridesAFile) {
  folder.write("base.toml", "lr = 0.5\nsteps = 1\nwarmup = 0\n");
  const Json runs = json_of("sweep --out s --config base.toml --vary lr=1e-3,30 --width 32" +
                            small + "--data text.txt --vary 'data-weights=3 1'")["runs"];
  EXPECT_EQ(runs.at(0)["status"], "finished");
  EXPECT_EQ(runs.at(1)["status"], "diverged");  // Though its loss is finite.
  const Json settings =
      read_summary(folder / ("s/" + runs[0]["run"].get<std::string>()))["settings"];
  EXPECT_EQ(settings["lr"], 1e-3);
  EXPECT_EQ(settings["data_weights"], Json({3, 1}));
}

TEST_F(Experiment, ALowLossThatDoublesIsNoDivergence) {
  folder.write("tuned/metrics.jsonl", Json{{"step", 1}, {"loss", 0.4}}.dump());
  folder.write("tuned/summary.json", Json{{"val_loss", 1.5}}.dump());
  json_of("report tuned");
  EXPECT_THAT(read_file(folder / "report.html"), Not(HasSubstr("diverged")));
}

TEST_F(Experiment, ASweepGoesPastADivergedRunAndFinishesWhatIsLeft) {
  const std::string sweep =
      "sweep --out s --ranks 2 --steps 6 --warmup 0 --max-skips 2 --vary width=32,64" + small;
  const Json first = json_of(sweep + "--vary lr=1e-3,1e30")["runs"];
  ASSERT_EQ(first.size(), 4);
  EXPECT_EQ(first[2]["width"], 64);
  EXPECT_EQ(first[2]["lr"], 1e-3);
  EXPECT_EQ(first[2]["tokens"], 360);
  EXPECT_EQ(first[2]["val_loss"], read_summary(folder / "s/width=64,lr=1e-3")["val_loss"]);
  EXPECT_GT(first[2]["flops"], first[0]["flops"]);
  EXPECT_EQ(first[1]["status"], "diverged");
  EXPECT_EQ(first[1]["val_loss"], nullptr);

  // A run that is over is not started again, and so gets no new log.
  std::filesystem::remove(folder / "s/width=32,lr=1e-3.log");
  EXPECT_EQ(json_of(sweep + "--vary lr=1e-3,1e30,3e-3")["runs"].size(), 6);
  EXPECT_FALSE(std::filesystem::exists(folder / "s/width=32,lr=1e-3.log"));
  EXPECT_THAT(run(sweep + "--vary lr=1e-3 --seed 1").err, HasSubstr("other options"));
  EXPECT_THAT(
      read_file(folder / "s/report.html"),
      AllOf(HasSubstr("Against lr"), HasSubstr("Against width"), Not(HasSubstr("Against min_lr")),
            HasSubstr("diverged"), Not(HasSubstr("noise scale"))));
  EXPECT_EQ(json_of("report . --x seconds")["runs"].size(), 6);
}

TEST_F(Experiment, ASweepThatIsStoppedEndsAsAnUnbrokenOne) {
  const std::string options = " --width 32 --steps 1500 --vary seed=1" + small;
  const std::string sweep = fmt::format("cd {} && exec {} sweep --out s{}",
                                        shell_quoted(folder.path()), program_on(0), options);
  const Outcome stopped =
      during_run("sh -c " + shell_quoted(sweep), folder / "s/seed=1", "kill -TERM $JOB");
  EXPECT_NE(stopped.status, 0);
  EXPECT_EQ(json_of("sweep --out s" + options)["runs"], json_of("sweep --out t" + options)["runs"]);
}

TEST_F(Experiment, ABadOptionOfAnyRunIsRefusedBeforeTheFirst) {
  for (const auto& [options, cause] :
       {std::pair("--vary lr=1e-3,fast", "--lr takes a number"),
        {"--vary lr=1e-3,-1", "--lr must be"},
        {"--vary colour=1", "--colour"},
        {"--vary model=nano,none.json", "none.json"},
        {"--vary val-data=text.txt,none.txt", "none.txt"},
        {"--vary width=32,33", "--width 33"},
        {"--epochs 1 --decay-steps 10% --vary schedule=wsd,cosine", "is for --schedule wsd"},
        {"--eval-on-start --vary val-fraction=0.1,0", "needs --val-data"},
        {"--vary lr", "as in lr=1e-3,3e-3"},
        {"--vary lr=1,", "empty value"},
        {"--vary lr=1 --lr 2", "both given and varied"},
        {"--vary out=a,b", "cannot vary"}}) {
    const Outcome outcome = run("sweep --out s" + small + options);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.messages(), ElementsAre(HasSubstr(cause)));
    EXPECT_FALSE(std::filesystem::exists(folder / "s"));
  }
}

TEST_F(Experiment, AVariedNameStaysTextInThePageAndTheCsv) {
  for (const char* name : {"=<b>/1.json", "@2.json"})
    folder.write(name, read_file(fixture("parity/start/config.json")));
  json_of("sweep --out s --steps 1 --vary 'model==<b>/1.json,@2.json'" + small);
  EXPECT_THAT(read_file(folder / "s/sweep.csv"),
              AllOf(HasSubstr(",\"'=<b>/1.json\","), HasSubstr(",\"'@2.json\",")));
  EXPECT_THAT(read_file(folder / "s/report.html"),
              AllOf(HasSubstr("=&#60;b&#62;/1.json"), Not(HasSubstr("<b>"))));
}

TEST_F(Experiment, TheFitRecoversAPlantedLawFromItsFrontier) {
  for (int i = 0; i < 6; ++i) {
    if (i == 3) {
      EXPECT_THAT(run("report runs --fit").messages(), ElementsAre(HasSubstr("too few")));
    }
    const double flops = 1e12 * std::pow(3, i);
    const double loss = 1.7 + 400 * std::pow(flops, -0.21);
    plant_run(fmt::format("runs/best/{}", i), flops, loss);
    plant_run(fmt::format("runs/worse/{}", i), 1.5 * flops, loss + 0.1);
  }
  const Json fit = json_of("report runs --fit --x flops")["fit"];
  EXPECT_NEAR(fit["E"], 1.7, 1e-5);
  EXPECT_NEAR(fit["A"], 400, 0.1);
  EXPECT_NEAR(fit["alpha"], 0.21, 1e-5);
  ASSERT_EQ(fit["points"].size(), 6);
  EXPECT_NEAR(fit["points"][2]["residual"], 0, 1e-6);
  EXPECT_THAT(run("report runs --x tokens").err, HasSubstr("has not logged its tokens"));
}

TEST_F(Experiment, APlanForAGpuChoosesWhatFits) {
  const std::string plan = "plan --gpu h100 --model llama3-8b --tokens 1T --ranks 1,8,4096";
  const Json rows = json_of(plan)["rows"];
  EXPECT_EQ(rows[0]["fits"], false);
  EXPECT_EQ(rows[1]["fits"], true);
  EXPECT_LT(rows[1]["memory_bytes"], 80 * 0x1p30);
  EXPECT_NEAR(
      rows[1]["gpu_hours"].get<double>() * rows[1]["tokens_per_s"].get<double>() * 3600 / 8e12, 1,
      1e-4);
  // At the data sheet's peak, 6 FLOPs for each of 7.5B weights would take 12,600.
  EXPECT_GT(rows[1]["gpu_hours"], 12'600);
  EXPECT_EQ(rows[2]["idle_ranks"], 2048);
  EXPECT_EQ(json_of(plan + " --zero 0")["rows"][1]["fits"], false);
  EXPECT_THAT(run(plan).out, AllOf(HasSubstr("A prediction"), HasSubstr("8,030,261,248"),
                                   HasSubstr("does not fit"), HasSubstr("--micro-batch"),
                                   HasSubstr("2,048 ranks idle")));
  EXPECT_THAT(run("plan --model llama3-1b").out, HasSubstr("1,235,814,400"));
  EXPECT_THAT(run("plan --model llama3-70b --ranks 8").out,
              AllOf(HasSubstr("70,553,706,496"), HasSubstr("Few devices")));
}

}  // namespace
}  // namespace lockstep::test
