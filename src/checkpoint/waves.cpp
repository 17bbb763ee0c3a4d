#include "checkpoint/waves.hpp"

#include <algorithm>
#include <utility>

namespace lockstep::checkpoint {

Index bytes_in(const std::vector<Parcel>& parcels) {
  Index total = 0;
  for (const Parcel& parcel : parcels) total += parcel.bytes();
  return total;
}

WavePlanner::WavePlanner(const ParamLayout& layout, int rank, Index files)
    : layout_(layout), rank_(rank), planned_bytes_(layout.all_ranks()) {
  // At worst, one rank holds what all writers write in a wave.
  const Index writers = std::clamp<Index>(files, 1, layout.all_ranks());
  wave_bytes_ = std::clamp((Index{64} << 20) / writers, Index{256} << 10, Index{2} << 20);
}

void WavePlanner::add(const Item& item, bool is_replicated, Index file, int writer) {
  const Index start = std::exchange(planned_bytes_[writer], planned_bytes_[writer] + item.bytes());
  // A writer takes its elements from its own group.
  const int group = writer - layout_.owner_for(writer);
  const ParamId id = item.state.id;
  const Index whole = layout_.elements_of(id).size();
  if (writer == rank_) {
    for (const Piece& piece : layout_.pieces_of(id, whole))
      cut({&item, piece.elements, is_replicated ? writer : group + piece.owner, file}, start,
          &Wave::own);
  } else if (!is_replicated && rank_ - layout_.owner_for(rank_) == group) {
    for (const Piece& piece : layout_.pieces_of(id, whole, layout_.owner_for(rank_)))
      cut({&item, piece.elements, writer, file}, start, &Wave::for_others);
  }
}

void WavePlanner::cut(Parcel parcel, Index item_start, std::vector<Parcel> Wave::* list) {
  const Index width = size_of(parcel.item->heading.dtype);
  for (Range rest = parcel.elements; !rest.empty(); rest.begin = parcel.elements.end) {
    const Index offset =
        item_start + (rest.begin - layout_.elements_of(parcel.item->state.id).begin) * width;
    parcel.elements = piece_of(rest, ceil_div(wave_bytes_ - offset % wave_bytes_, width), 0);
    parcel.ends_item = parcel.elements.end == layout_.elements_of(parcel.item->state.id).end;
    (waves_[offset / wave_bytes_].*list).push_back(parcel);
  }
}

}  // namespace lockstep::checkpoint
