#include "checkpoint/manifest.hpp"

#include <gmock/gmock.h>

#include "core/error.hpp"
#include "core/hasher.hpp"
#include "io/json.hpp"
#include "support/files.hpp"

namespace lockstep::test {
namespace {

/// A stored manifest with one field changed, under a right checksum.
checkpoint::Manifest manifest_with(const char* field, const Json& value) {
  Json json = Json::parse(read_file(fixture("checkpoint-v1/library/manifest.json")));
  json.at(Json::json_pointer(field)) = value;
  json["checksum"] = std::string(Hasher::kDigits, '0');
  json["checksum"] = hash_of(to_text(json, 1));
  return checkpoint::parse_manifest(to_text(json, 1), "edited");
}

TEST(Manifest, ANumberThatIsNoCountIsRefusedAndNeverCast) {
  EXPECT_EQ(manifest_with("/updates", 1ULL << 40).counters.updates, 1ULL << 40);
  for (const char* field :
       {"/updates", "/skips", "/skips_in_a_row", "/loss_scaler/clean_steps", "/files/0/bytes",
        "/files/0/header_bytes", "/parameters/bare/updates", "/parameters/bare/shape/0"}) {
    for (const Json& value : {Json(1e59), Json(2.5), Json(-1), Json(1ULL << 63), Json(true)}) {
      EXPECT_THAT(
          [&] { manifest_with(field, value); },
          testing::ThrowsMessage<CheckpointError>(testing::HasSubstr("edited is no manifest")))
          << field << " = " << value;
    }
  }
}

}  // namespace
}  // namespace lockstep::test
