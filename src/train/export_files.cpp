#include "train/export_files.hpp"

#include "io/json.hpp"
#include "io/vocabulary_hash.hpp"

namespace lockstep {
namespace {

/// Or nothing.
SmallFiles tokenizer_of(const ShardInfo& shard) {
  if (shard.id == 0) return {};
  // A shard has only the last two parts of a folder's path.
  const std::string& name = shard.tokenizer_name;
  for (const std::string& candidate : {name, name.substr(name.find('/') + 1)}) {
    try {
      SmallFiles files = read_tokenizer(candidate);
      if (vocabulary_hash(files[kTokenizerFile], candidate) == shard.tokenizer_hash) return files;
    } catch (const InputError&) {
      continue;
    }
  }
  return {};
}

}  // namespace

ExportFiles::ExportFiles(const VerifiedModel& model, DType dtype)
    : config_(with_dtype(model.source.config_file().text, dtype)),
      companions_(model.source.companions()) {
  const Lora& lora = model.source.config().lora;
  if (lora.is_on())
    adapter_ = describe_adapter(lora, model.source.model().params.linears(), model.base);
}

void ExportFiles::note_data(const RunData& data, const Notify& notify) {
  if (has_tokenizer(companions_)) return;
  const Corpus& corpus = *data.corpora.front();
  const ShardInfo& shard = corpus.files().front().layout().shard;
  companions_.merge(tokenizer_of(shard));
  if (has_tokenizer(companions_))
    return notify("the model gets the tokenizer that made its data, that of " +
                  shard.tokenizer_name);
  if (shard.id != 0)
    notify("the model will have no tokenizer, unless --tokenizer names that of " +
           shard.tokenizer_name);
  Json config = Json::parse(config_);
  config[kTokenKindField] = corpus.is_text() ? "bytes" : "ids";
  config_ = to_text(config, 2);
}

SmallFiles ExportFiles::of_model() const {
  SmallFiles files = companions_;
  files[kConfigFile] = config_;
  return files;
}

SmallFiles ExportFiles::of_adapter() const {
  SmallFiles files = of_both();
  files.erase(kConfigFile);  // `transformers` would take the folder for a whole model's.
  return files;
}

SmallFiles ExportFiles::of_both() const {
  SmallFiles files = of_model();
  files.insert(adapter_.begin(), adapter_.end());
  return files;
}

}  // namespace lockstep
