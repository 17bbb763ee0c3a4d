// What tells a model of tokens and their positions: tables, and rotations.

#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/embedding.cpp"
#include <hwy/foreach_target.h>

#include <cstring>
#include <utility>
#include <vector>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

void embed_simd(const EmbedArgs& args, int threads) {
  const Index width = args.output.cols;
  with_type(args.output.dtype, [&]<class T>(T) {
    parallel_ranges(threads, args.output.rows, rows_per_task(width), [&](Range rows) HWY_ATTR {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const T* token = args.token_table.as<T>() + args.tokens[row] * width;
        T* output = args.output.as<T>() + row * width;
        if (!args.position_table.is_given()) {
          std::copy_n(token, width, output);
          continue;
        }
        const T* position =
            args.position_table.as<T>() + args.documents.position_of(row, args.seq_len) * width;
        for_each_vector({0, width}, [=](Index i, auto lanes) HWY_ATTR {
          lanes.put(lanes.get(token + i) + lanes.get(position + i), output + i);
        });
      }
    });
  });
}

/// Adds each row of `grads` to row entry_of(row) of the table. Sorting by entry gives each sum one
/// writer, one order and one rounding, however often a token occurs. Entry -1 is nowhere.
template <class EntryOf>
void scatter_rows(TensorView grads, const EntryOf& entry_of, GradientSlot table, int threads) {
  using Visit = std::pair<Index, Index>;  // An entry, and a row that goes there.
  thread_local std::vector<Visit> storage;
  std::vector<Visit>& visits = storage;  // The other threads must see this thread's.
  visits.resize(grads.rows);
  for (Index row = 0; row < grads.rows; ++row) visits[row] = {entry_of(row), row};
  std::ranges::sort(visits);

  const Index width = grads.cols;
  parallel_ranges(threads, table.view.rows, rows_per_task(width), [&](Range entries) HWY_ATTR {
    if (!table.accumulate) {
      const TensorView part = table.view.row_range(entries);
      std::memset(part.data, 0, part.bytes());
    }
    float* term = thread_scratch(2 * width);
    const GradientSlot total{flat_view(term + width, DType::fp32, width), true};
    auto visit = std::ranges::lower_bound(visits, Visit{entries.begin, 0});
    while (visit != visits.end() && visit->first < entries.end) {
      const Index entry = visit->first;
      std::fill_n(total.view.as<float>(), width, 0.0F);
      for (; visit != visits.end() && visit->first == entry; ++visit) {
        widen(grads, visit->second * width, width, term);
        deposit(term, total, 0, width);
      }
      deposit(total.view.as<float>(), table, entry * width, width);
    }
  });
}

void embed_backward_simd(const EmbedBackwardArgs& args, int threads) {
  const auto token_of = [&](Index row) -> Index {
    return args.tokens[row] == args.padding_token ? -1 : args.tokens[row];
  };
  const auto position_of = [&](Index row) { return args.documents.position_of(row, args.seq_len); };
  scatter_rows(args.output_grad, token_of, args.token_table_grad, threads);
  if (args.position_table_grad.view.is_given())
    scatter_rows(args.output_grad, position_of, args.position_table_grad, threads);
}

template <class T>
void rotate_row(const RotateArgs& args, Index row) {
  const Index half = args.angles.cols / 2;
  const float* cosines =
      args.angles.as<float>() + args.documents.position_of(row, args.seq_len) * args.angles.cols;
  const Vec direction = splat(args.backward ? -1 : 1);
  for (Index col = 0; col < args.vectors.cols; col += 2 * half) {
    T* head = args.vectors.as<T>() + row * args.vectors.stride() + col;
    for_each_vector({0, half}, [=](Index i, auto lanes) HWY_ATTR {
      const Vec cosine = lanes.get(cosines + i);
      const Vec sine = lanes.get(cosines + half + i) * direction;
      const Vec x = lanes.get(head + i);
      const Vec y = lanes.get(head + half + i);
      lanes.put(hn::NegMulAdd(y, sine, x * cosine), head + i);
      lanes.put(hn::MulAdd(x, sine, y * cosine), head + half + i);
    });
  }
}

void rotate_simd(const RotateArgs& args, int threads) {
  with_type(args.vectors.dtype, [&]<class T>(T) {
    parallel_ranges(threads, args.vectors.rows, rows_per_task(args.vectors.cols), [&](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) rotate_row<T>(args, row);
    });
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(embed_simd);
HWY_EXPORT(embed_backward_simd);
HWY_EXPORT(rotate_simd);

void embed(const EmbedArgs& args, int threads) { HWY_DYNAMIC_DISPATCH(embed_simd)(args, threads); }

void rotate(const RotateArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(rotate_simd)(args, threads);
}

void embed_backward(const EmbedBackwardArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(embed_backward_simd)(args, threads);
}

}  // namespace lockstep::cpu
#endif
