// Each kernel against its definition in fp64, at sizes that cross every tile and vector edge.

#include <cmath>

#include "core/device_array.hpp"
#include "kernels/each_target.hpp"

namespace lockstep::test {
namespace {

void check_forms(const Backend& subject, DType dtype) {
  for (const auto [m, n, k] : std::vector<std::array<Index, 3>>{
           {1, 1, 1}, {101, 197, 5}, {6, 7, 801}, {2, 1733, 3}, {1039, 2, 3}}) {
    for (int form = 0; form < 16; ++form) {
      const MatmulCase shape{m,
                             n,
                             k,
                             (form & 1) != 0,
                             (form & 2) != 0,
                             (form & 4) != 0,
                             (form & 8) != 0 ? Ending::accumulate : Ending::none};
      EXPECT_EQ(try_matmul(subject, dtype, form % 3 == 0 ? DType::fp32 : dtype, shape), "") << form;
    }
  }
}

TEST(Matmul, MatchesInEveryForm) {
  on_each_target([](DType dtype) { check_forms(backend(), dtype); });
}

void check_bias_gradients(const Backend& subject, DType dtype) {
  for (const auto [m, n, k] : std::vector<std::array<Index, 3>>{
           {1, 1, 1}, {104, 200, 24}, {7, 9, 801}, {2, 1733, 3}, {1039, 2, 3}}) {
    for (int form = 0; form < 8; ++form) {
      const MatmulCase shape{
          .m = m,
          .n = n,
          .k = k,
          .transpose_a = true,
          .ending = (form & 1) != 0 ? Ending::accumulate : Ending::none,
          .bias_grad = (form & 2) != 0 ? BiasGradient::Source::a : BiasGradient::Source::b};
      EXPECT_EQ(try_matmul(subject, dtype, (form & 4) != 0 ? DType::fp32 : dtype, shape), "")
          << form;
    }
  }
}

TEST(Matmul, SumsABiasGradientFromEitherOperand) {
  on_each_target([](DType dtype) { check_bias_gradients(backend(), dtype); });
}

TEST(Matmul, WritesAGradientOfAnyDType) {
  on_each_target([](DType dtype) {
    for (const DType gradient : kAllDTypes) {
      for (const Ending ending : {Ending::none, Ending::accumulate}) {
        EXPECT_EQ(try_matmul(backend(), dtype, gradient,
                             {.m = 9, .n = 16, .k = 40, .transpose_a = true, .ending = ending}),
                  "");
      }
    }
  });
}

void check_epilogues(const Backend& subject, DType dtype, bool rounds_inside) {
  for (const Index n : {13, 200}) {
    for (const Ending ending :
         {Ending::none, Ending::addend, Ending::gelu, Ending::gelu_gradient}) {
      for (const bool bias : {false, true}) {
        EXPECT_EQ(try_matmul(subject, dtype, dtype,
                             {.m = 104,
                              .n = n,
                              .k = 24,
                              .transpose_b = !bias,
                              .bias = bias,
                              .ending = ending,
                              .rounds_inside = rounds_inside}),
                  "")
            << static_cast<int>(ending);
      }
    }
  }
}

TEST(Matmul, MatchesWithEveryEpilogue) {
  on_each_target([](DType dtype) { check_epilogues(backend(), dtype, false); });
}

TEST(Matmul, TakesPaddedLogitsInAllThreePlaces) {
  on_each_target([](DType dtype) {
    for (const Index vocabulary : {5, 64, 397}) {
      EXPECT_EQ(
          try_matmul(backend(), dtype, dtype,
                     {.m = 10, .n = vocabulary, .k = 16, .transpose_b = true, .padded = Padded::c}),
          "");
      EXPECT_EQ(try_matmul(backend(), dtype, dtype,
                           {.m = 10, .n = 16, .k = vocabulary, .padded = Padded::a}),
                "");
      for (const DType gradient : kAllDTypes) {
        EXPECT_EQ(try_matmul(backend(), dtype, gradient,
                             {.m = vocabulary,
                              .n = 16,
                              .k = 10,
                              .transpose_a = true,
                              .ending = Ending::accumulate,
                              .padded = Padded::a}),
                  "");
      }
    }
  });
}

TEST(Sums, ReplaceOrAccumulate) {
  on_each_target([](DType dtype) {
    for (const Index rows : {1, 9, 33, 300}) {
      for (const Index cols : {1, 40, 133}) EXPECT_EQ(try_sums(backend(), dtype, rows, cols), "");
    }
  });
}

TEST(Gelu, MatchesTheTanhFormAndKeepsNan) {
  on_each_target([](DType dtype) { EXPECT_EQ(try_gelu(backend(), dtype), ""); });
}

TEST(Nonlinearity, MatchesAndKeepsNan) {
  on_each_target([](DType dtype) { EXPECT_EQ(try_nonlinearities(backend(), dtype), ""); });
}

TEST(SquaredError, MatchesAtAnySize) {
  on_each_target([](DType dtype) {
    for (const Index size : {1, 24, 20'001})
      EXPECT_EQ(try_squared_error(backend(), dtype, size), "");
  });
}

TEST(LayerNorm, MatchesAtAnyWidth) {
  on_each_target([](DType dtype) {
    for (const bool is_rms : {false, true}) {
      for (const Index cols : {1, 7, 32, 131, 264})
        EXPECT_EQ(try_layer_norm(backend(), dtype, {5, cols, cols % 7 != 0, is_rms}), "");
      for (const Index cols : {12, 16})
        EXPECT_EQ(try_layer_norm(backend(), dtype, {70, cols, false, is_rms}), "");
    }
  });
}

TEST(LayerNorm, MatchesInRowsThatAreWiderThanABlock) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has one kernel for all widths";
  on_each_target([](DType dtype) {
    EXPECT_EQ(try_layer_norm(backend(), dtype, {2, 4104, true, dtype == DType::bf16}), "");
  });
  EXPECT_EQ(try_layer_norm(backend(), DType::bf16, {2, 4101}), "");
}

TEST(LayerNorm, CentresByItsKindAndNotByItsBias) {
  on_each_target([](DType dtype) {
    for (const bool is_rms : {false, true})
      EXPECT_EQ(try_layer_norm(backend(), dtype, {5, 24, false, is_rms, true}), "");
  });
}

TEST(SwiGlu, MatchesAtAnyWidth) {
  on_each_target([](DType dtype) {
    for (const Index width : {1, 12, 32, 131}) EXPECT_EQ(try_swiglu(backend(), dtype, width), "");
  });
}

TEST(Rotation, MatchesAtAnyEvenHeadSize) {
  on_each_target([](DType dtype) {
    for (const Index size : {2, 24, 32, 70}) EXPECT_EQ(try_rotation(backend(), dtype, size), "");
  });
}

TEST(Embedding, GathersRowsAndSumsRepeatedTokensInFp32) {
  on_each_target([](DType dtype) {
    for (const Index width : {19, 16}) EXPECT_EQ(try_embedding(backend(), dtype, width), "");
  });
}

TEST(PackedDocuments, HavePositionsFromZero) {
  on_each_target([](DType dtype) { EXPECT_EQ(try_packed_positions(backend(), dtype), ""); });
}

TEST(CrossEntropy, MatchesAndLeavesIgnoredTargetsOut) {
  on_each_target([](DType dtype) {
    EXPECT_EQ(try_cross_entropy(backend(), dtype, 261, 0), "");
    EXPECT_EQ(try_cross_entropy(backend(), dtype, 18, 6), "");
    EXPECT_EQ(try_cross_entropy(backend(), dtype, 8301, 19), "");
    // More than shared memory holds.
    if (on_gpu()) {
      EXPECT_EQ(try_cross_entropy(backend(), dtype, 60'001, 31), "");
    }
  });
}

TEST(CrossEntropy, ANonFiniteLogitReachesTheGradient) {
  on_each_target([](DType dtype) {
    for (const double bad : {kNan, kInf}) {
      Trial trial = new_trial();
      Values scores(20);
      scores[9] = bad;
      const CrossEntropyArgs args{trial.tensor(dtype, 1, 20, scores), trial.array<Token>({0}),
                                  trial.array<LossTally>({{}}), trial.array<float>({1})};
      backend().model_ops->cross_entropy(args, stream());
      EXPECT_FALSE(std::isfinite(download(stream(), args.tally, 1).front().loss));
      EXPECT_FALSE(std::isfinite(norm_of(trial.read(args.logits))));
    }
  });
}

void check_attention(const Backend& subject, DType dtype, bool rounds_inside) {
  for (const auto [seq_len, heads, size] : std::vector<std::array<Index, 3>>{
           {1, 1, 1}, {33, 3, 7}, {64, 1, 32}, {131, 2, 38}, {40, 3, 16}}) {
    EXPECT_EQ(try_attention(subject, dtype, {seq_len, heads, size, rounds_inside}), "");
  }
  EXPECT_EQ(try_attention(subject, dtype, {35, 6, 10, rounds_inside, 3}), "");
  EXPECT_EQ(try_attention(subject, dtype, {9, 2, 16, rounds_inside, 2}), "");
  // Some documents start in the middle of a tile, and so leave whole tiles of keys masked.
  EXPECT_EQ(try_attention(subject, dtype, {150, 2, 8, rounds_inside, 2, {101, 1, 2, 31, 16, 90}}),
            "");
  EXPECT_EQ(try_attention(subject, dtype, {34, 1, 7, rounds_inside, 1, {1}}), "");
  // Windows, of which one leaves whole tiles out; and dropout.
  EXPECT_EQ(try_attention(subject, dtype, {150, 1, 8, rounds_inside, 1, {}, 20}), "");
  EXPECT_EQ(try_attention(subject, dtype, {9, 1, 8, rounds_inside, 1, {}, 1}), "");
  EXPECT_EQ(try_attention(subject, dtype, {70, 4, 8, rounds_inside, 2, {45, 3}, 33, 0.2F}), "");
}

TEST(Scale, DropsWhatItsDefinitionDoes) {
  on_each_target([](DType dtype) {
    EXPECT_EQ(try_scale(backend(), dtype, 5, 0), "");
    EXPECT_EQ(try_scale(backend(), dtype, 72, 0.3F), "");
    EXPECT_EQ(try_scale(backend(), dtype, 37, 0.5F), "");
  });
}

TEST(Attention, MatchesAcrossTileEdges) {
  on_each_target([](DType dtype) { check_attention(backend(), dtype, false); });
}

TEST(FastPaths, AreAcceptedAndMatch) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU's has tests of its own";
  const Backend fast = fresh_backend();
  for (const DType dtype : kAllDTypes) {
    for (const std::string& finding :
         fast.model_ops->enable_fast_paths(dtype, fast.device->main_stream())) {
      EXPECT_NE(finding.find("did not find cuDNN"), std::string::npos) << finding;
    }
    check_epilogues(fast, dtype, true);
    check_bias_gradients(fast, dtype);
    check_attention(fast, dtype, dtype != DType::fp32);
  }
}

TEST(Bf16Pairs, MatchInMatmulsAndAttention) {
  if (on_gpu()) GTEST_SKIP() << "is the CPU's";
  for (const cpu::Arithmetic arithmetic : kinds_of_pairs()) {
    const Backend subject = cpu::make_backend(3, arithmetic);
    subject.model_ops->enable_fast_paths(DType::bf16, subject.device->main_stream());
    on_each_target([&](DType dtype) {
      if (dtype != DType::bf16) return;
      check_forms(subject, dtype);
      check_epilogues(subject, dtype, false);
      check_bias_gradients(subject, dtype);
      check_attention(subject, dtype, true);
    });
  }
}

}  // namespace
}  // namespace lockstep::test
