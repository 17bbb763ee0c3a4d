#include "train/data/run_data.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <utility>

#include "comm/activity.hpp"
#include "train/data/corpus_checks.hpp"

namespace lockstep {
namespace {

using Corpora = std::vector<std::shared_ptr<const Corpus>>;
using PathLists = std::vector<std::vector<std::string>>;

PathLists lists_of(const std::vector<std::string>& paths, bool each_alone) {
  if (!each_alone) return paths.empty() ? PathLists() : PathLists{paths};
  PathLists lists;
  for (const std::string& path : paths) lists.push_back({path});
  return lists;
}

void check_weights(const TrainSettings& settings) {
  constexpr std::size_t kMostSources = 1024;
  const std::vector<double>& weights = settings.data_weights;
  if (weights.empty()) return;
  require(weights.size() == settings.data.size(),
          "--data-weights has {} weight(s), and --data {} argument(s); give one for each, and "
          "quote any glob",
          weights.size(), settings.data.size());
  require(weights.size() <= kMostSources, "--data-weights takes at most {} sources", kMostSources);
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  require(std::ranges::min(weights) >= 0 && total > 0 && std::isfinite(total),
          "--data-weights must be finite, not negative and not all 0, not {}",
          fmt::join(weights, " "));
}

void note_overlap(const Corpus& training, const Corpus& validation, const Notify& notify) {
  std::set<std::filesystem::path> held_out;
  for (const TokenFile& file : validation.files())
    held_out.insert(std::filesystem::canonical(file.path()));
  for (const TokenFile& file : training.files()) {
    if (!held_out.contains(std::filesystem::canonical(file.path()))) continue;
    return notify(fmt::format(
        "{} is in both --data and --val-data, so the validation loss will flatter the model",
        file.path().string()));
  }
}

/// Opens all that a job reads, and makes sure that the ranks have the same.
class DataOpener {
 public:
  DataOpener(const TrainSettings& settings, const ModelSource& source, Index seq_len,
             const HostGroup& world, const Notify& notify)
      : settings_(settings), source_(source), seq_len_(seq_len), world_(world), notify_(notify) {
    const PathLists sources = paths_by_source(settings);
    const PathLists held_out = lists_of(
        settings.val_data, sources.size() > 1 && settings.val_data.size() == sources.size());
    world.run_and_sync_errors([&] { check_weights(settings); });
    world.require_agreement({fmt::format("--data-weights {}", settings.data_weights),
                             fmt::format("--val-data in {} part(s)", held_out.size()),
                             fmt::format("--val-fraction {}", settings.val_fraction),
                             fmt::format("--seq-len {}", seq_len)});
    for (const auto& paths : sources) training_.push_back(open("--data", paths));
    for (const auto& paths : held_out) held_out_.push_back(open("--val-data", paths));
    packing_ = world.run_and_sync_errors([&] { return check(); });
    world.require_agreement(
        {packing_ == Packing::stream ? "--packing stream" : "--packing documents"});
  }

  const Corpora& all() const { return all_; }
  const Corpora& training() const { return training_; }
  const Corpora& held_out() const { return held_out_; }

  /// Throws unless `tokens` make a sequence with a target. `what` says whose they are.
  Sequences sequences_of(const std::string& what, const std::shared_ptr<const Corpus>& corpus,
                         Range tokens, std::optional<Random> shuffle = std::nullopt) const {
    require_long_enough(what, tokens);
    const CorpusPart part{corpus, tokens, seq_len_, packing_};
    const Sequences sequences(part, shuffle, lay_out_epoch(part, &world_));
    world_.run_and_sync_errors([&] {
      require(sequences.has_a_target(), "{} has no token that counts: its loss mask drops them all",
              what);
    });
    return sequences;
  }

  void require_long_enough(const std::string& what, Range tokens) const {
    const Index least = packing_ == Packing::stream ? seq_len_ + 1 : 2;
    if (tokens.size() >= least) return;
    throw InputError(
        fmt::format("{} is too short: it has {} tokens, and one sequence of --seq-len {} needs {}",
                    what, tokens.size(), seq_len_, least),
        Reach::all_ranks);
  }

  /// Where the held-out tail starts. A document that fits a sequence is not cut.
  Index cut_of(const Corpus& corpus) const {
    const auto cut =
        static_cast<Index>(static_cast<double>(corpus.size()) * (1 - settings_.val_fraction));
    if (packing_ == Packing::stream || cut >= corpus.size()) return cut;
    std::vector<Index> starts;
    world_.run_and_sync_errors([&] { corpus.find_document_starts({cut, cut + 1}, starts); });
    return starts.front() > 0 && cut - starts.front() <= seq_len_ ? starts.front() : cut;
  }

 private:
  std::shared_ptr<const Corpus> open(const char* option, const std::vector<std::string>& paths) {
    const CorpusRequest request{option, paths, settings_.data_format, settings_.out};
    std::shared_ptr<const Corpus> corpus;
    const std::string survey = world_.broadcast(world_.run_and_sync_errors([&] {
      if (world_.is_root()) corpus = open_corpus(request, source_, notify_);
      return corpus && world_.size() > 1 ? corpus->survey() : std::string();
    }));
    const std::string fingerprint = world_.run_and_sync_errors([&] {
      if (!corpus) corpus = open_corpus(request, source_, notify_, survey);
      return corpus->fingerprint();
    });
    world_.require_agreement({fmt::format("{} of {}", option, fingerprint)});
    return all_.emplace_back(corpus);
  }

  Packing check() const {
    for (const auto& corpus : all_) {
      require(corpus->is_text() == all_.front()->is_text() || corpus->size() == 0 ||
                  all_.front()->size() == 0,
              "{} and {} must both be text, or both tokens", all_.front()->name(), corpus->name());
    }
    if (world_.is_root()) {
      require_one_tokenizer(all_, source_);
      for (std::size_t i = 0; i < training_.size() && !held_out_.empty(); ++i)
        note_overlap(*training_[i], *held_out_[i % held_out_.size()], notify_);
    }
    return resolve_packing(settings_.packing, all_);
  }

  const TrainSettings& settings_;
  const ModelSource& source_;
  Index seq_len_;
  const HostGroup& world_;
  const Notify& notify_;
  Corpora training_, held_out_, all_;
  Packing packing_ = Packing::stream;
};

void limit_validation(std::vector<Sequences>& sets, Index most_tokens, const Notify& notify) {
  Index tokens = 0;
  for (Sequences& set : sets) {
    const Index most = most_tokens / set.seq_len() / std::ssize(sets);
    require(most_tokens == 0 || most > 0,
            "--eval-tokens {} is less than one sequence of --seq-len {}{}", most_tokens,
            set.seq_len(), sets.size() > 1 ? " for each source" : "");
    if (most_tokens > 0) set = set.thinned_to(most);
    require(set.has_a_target(),
            "--eval-tokens {} is too few: the loss mask drops every one of them", most_tokens);
    tokens += set.count() * set.seq_len();
  }
  constexpr Index kLongValidation = Index{1} << 27;
  if (tokens > kLongValidation)
    notify(fmt::format("each validation reads {} tokens; a lower --eval-tokens would save time",
                       tokens));
}

}  // namespace

std::string RunData::fingerprint() const {
  std::vector<std::string> each;
  for (const Sequences& source : training.sources()) each.push_back(source.corpus().fingerprint());
  return fmt::format("{}", fmt::join(each, ", and "));
}

std::vector<std::vector<std::string>> paths_by_source(const TrainSettings& settings) {
  return lists_of(settings.data, !settings.data_weights.empty());
}

RunData open_run_data(const TrainSettings& settings, const ModelSource& source, Index seq_len,
                      const HostGroup& world, const Notify& notify) {
  const SlowWork slow("the opening of the data");
  const DataOpener data(settings, source, seq_len, world, notify);
  const bool holds_tails_out = settings.val_data.empty() && settings.val_fraction > 0;
  const std::optional<Random> shuffle = data_shuffle(settings.seed, !settings.no_shuffle);
  std::vector<Sequences> training;
  std::vector<Sequences> validation;
  for (const auto& corpus : data.training()) {
    std::string name = "--data: " + corpus->name();
    data.require_long_enough(name, {0, corpus->size()});
    if (holds_tails_out) name += fmt::format(", less --val-fraction {},", settings.val_fraction);
    const Index cut = holds_tails_out ? data.cut_of(*corpus) : corpus->size();
    training.push_back(data.sequences_of(name, corpus, {0, cut}, shuffle));
    if (!holds_tails_out) continue;
    name = fmt::format("--val-fraction {} of {}", settings.val_fraction, corpus->name());
    validation.push_back(data.sequences_of(name, corpus, {cut, corpus->size()}));
  }
  for (const auto& corpus : data.held_out())
    validation.push_back(
        data.sequences_of("--val-data: " + corpus->name(), corpus, {0, corpus->size()}));
  world.run_and_sync_errors([&] { limit_validation(validation, settings.eval_tokens, notify); });

  if (holds_tails_out && settings.data.size() > training.size() &&
      data.all().front()->files().size() > 1) {
    notify(
        fmt::format("the arguments of --data are joined end to end, so validation is on their tail "
                    "alone, from {}; "
                    "with --data-weights each would be a source with its own",
                    validation.front()
                        .corpus()
                        .locate(validation.front().tokens().begin)
                        .first->path()
                        .string()));
  }
  return {{std::move(training),
           settings.data_weights.empty() ? std::vector{1.0} : settings.data_weights},
          std::move(validation),
          data.all()};
}

Sequences open_evaluation_data(const TrainSettings& settings, const ModelSource& source,
                               Index seq_len, const HostGroup& world, const Notify& notify) {
  const SlowWork slow("the opening of the data");
  const DataOpener data(settings, source, seq_len, world, notify);
  const auto& corpus = data.training().front();
  return data.sequences_of("--data: " + corpus->name(), corpus, {0, corpus->size()});
}

}  // namespace lockstep
