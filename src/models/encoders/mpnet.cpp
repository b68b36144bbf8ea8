#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "models/encoders/families.h"
#include "models/settings.h"

namespace graft {
namespace {

// transformers fixes these, whatever the config says.
constexpr TokenId kMpnetPaddingId = 1;
constexpr int kNumDistanceBuckets = 32;
constexpr int kMaxBucketDistance = 128;

// Keys after the query have the upper half of the buckets. In each half, a distance below 8 has its
// own bucket, and from there on there is one for each doubling of its square.
TokenId bucket_of_distance(int distance) {
  constexpr int kHalf = kNumDistanceBuckets / 2;
  const auto size = static_cast<unsigned>(std::abs(distance));
  const auto bucket = static_cast<int>(size < 8 ? size : 7 + std::bit_width(size * size / 64));
  return std::min(bucket, kHalf - 1) + (distance > 0 ? kHalf : 0);
}

}  // namespace

EncoderSpec make_mpnet(const ModelParts& parts) {
  const EncoderBuilder encoder(parts, {.prefix = "mpnet", .vocab_size = 30527});
  EncoderSpec spec = encoder.post_norm_encoder(
      {.qkv = {"attention.attn.q", "attention.attn.k", "attention.attn.v"},
       .output = "attention.attn.o",
       .attention_norm = "attention.LayerNorm"},
      kMpnetPaddingId);
  const char* key = "relative_attention_num_buckets";
  const int num_buckets = read_size(parts.config, key, kNumDistanceBuckets, kMaxCount);
  if (num_buckets < kNumDistanceBuckets) parts.config.fail(key, "must be at least 32. Correct it.");
  RelativeBias bias{
      encoder.table("encoder.relative_attention_bias", num_buckets, encoder.num_heads)};
  for (int distance = -kMaxBucketDistance; distance <= kMaxBucketDistance; ++distance) {
    bias.buckets.push_back(bucket_of_distance(distance));
  }
  spec.relative_bias = std::move(bias);
  encoder.skip_heads({"lm_head"});
  spec.classifiers = encoder.heads_without_pooler();
  return spec;
}

}  // namespace graft
