// Chooses the kernels for a selection. The choice follows from shapes and limits alone and nothing
// waits for the device, so a CUDA graph can capture any of them. All give the CPU's answers.
//
//   by_size      one block for each image where the results fit in its shared memory, as a
//                detector's do, and the matrix for the rest and for `nms` of over 256 boxes
//   one_block    the same, but `nms` too takes one block wherever it fits
//   plain        the untuned matrix for everything
#include "cuda/selection_matrix.cuh"
#include "cuda/selection_one_block.cuh"
#include "cuda/selection_plain.cuh"
#include "cuda/selection_soft.cuh"
#include "cuda/variants.h"

namespace roiserve::cuda {
namespace {

// A selection that may keep every candidate cannot stop early, so one multiprocessor would compare
// every pair. Up to about here, that should still cost less than the matrix's four launches.
constexpr int64_t kMaxExhaustiveInBlock = 256;

template <class T>
bool suits_one_block(const Selection<T>& selection) {
  if (selection.max_kept > one_block::kMaxKept<T>) return false;
  if (selection_variants.is("one_block")) return true;
  const bool may_keep_all = selection.max_kept >= selection.candidates;
  return !may_keep_all || selection.candidates <= kMaxExhaustiveInBlock;
}

}  // namespace

template <class Source>
void select(const Stream& stream, const Source& source,
            const Selection<typename Source::Scalar>& selection) {
  if (selection_variants.is("plain")) return plain::select(stream, source, selection);
  if (suits_one_block(selection)) return one_block::select(stream, source, selection);
  matrix::select(stream, source, selection);
}

void soft_select(const Stream& stream, const GivenBoxes<float>& source,
                 const Selection<float>& selection, const ScoreDecay& decay) {
  launch(soft::decay_and_keep, stream, selection.images, kThreads, source, selection, decay,
         shortlist_candidates(stream, source, selection));
}

template void select(const Stream&, const GivenBoxes<float>&, const Selection<float>&);
template void select(const Stream&, const GivenBoxes<double>&, const Selection<double>&);
template void select(const Stream&, const MovedAnchors&, const Selection<float>&);
template void select(const Stream&, const PyramidAnchors&, const Selection<float>&);
template void select(const Stream&, const GridBoxes&, const Selection<float>&);

}  // namespace roiserve::cuda
