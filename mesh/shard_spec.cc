#include "shardtensor/mesh/shard_spec.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <ostream>
#include <utility>

#include "shardtensor/base/fail.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor {
namespace {

// As in "3+3+1", with long runs as in "64*16+5".
std::string sum_text(const std::vector<int64_t>& lengths) {
  std::vector<std::string> terms;
  for (auto first = lengths.begin(); first != lengths.end();) {
    const auto last =
        std::find_if(first, lengths.end(), [&](int64_t length) { return length != *first; });
    if (last - first > 4) {
      terms.push_back(absl::StrFormat("%d*%d", last - first, *first));
    } else {
      terms.insert(terms.end(), last - first, std::to_string(*first));
    }
    first = last;
  }
  return absl::StrJoin(terms, "+");
}

}  // namespace

ShardSpec::ShardSpec(const DeviceMesh& mesh, const Shape& shape, std::vector<Placement> placements,
                     const Cuts& cuts)
    : ShardSpec(mesh, internal::Layout("ShardSpec", mesh.state().topology, shape,
                                       std::move(placements), cuts)) {}

ShardSpec::ShardSpec(DeviceMesh mesh, internal::Layout layout)
    : mesh_(std::move(mesh)),
      layout_(std::make_shared<const internal::Layout>(std::move(layout))) {}

const Shape& ShardSpec::shape() const { return layout_->shape(); }

const std::vector<Placement>& ShardSpec::placements() const { return layout_->placements(); }

Cuts ShardSpec::cuts() const {
  std::vector<std::vector<int64_t>> lengths(layout_->ndim());
  for (int dim = 0; dim < layout_->ndim(); ++dim) lengths[dim] = layout_->piece_lengths(dim);
  return lengths;
}

Box ShardSpec::box(int rank) const {
  if (const auto coordinate = layout_->topology().coordinate_of(rank)) {
    return layout_->box_at(*coordinate);
  }
  if (rank < 0 || rank >= mesh_.world().size()) {
    internal::fail_argument("box: the job has no rank %d; pass a world rank from 0 to %d", rank,
                            mesh_.world().size() - 1);
  }
  // Even a scalar's box has to be empty here.
  return internal::whole(Shape::filled(std::max(layout_->ndim(), 1), 0));
}

size_t ShardSpec::hash() const { return layout_->hash(); }

bool operator==(const ShardSpec& a, const ShardSpec& b) {
  return a.mesh_ == b.mesh_ && (a.layout_ == b.layout_ || *a.layout_ == *b.layout_);
}

std::string to_string(const ShardSpec& spec) {
  std::string text = "ShardSpec(" + to_string(spec.shape()) + ", " + to_string(spec.placements());
  for (int dim = 0; dim < spec.shape().size(); ++dim) {
    if (spec.layout().pieces(dim) == 1) continue;
    absl::StrAppendFormat(&text, ", dimension %d cut %s", dim,
                          sum_text(spec.layout().piece_lengths(dim)));
  }
  return text + ", " + to_string(spec.mesh()) + ")";
}

std::ostream& operator<<(std::ostream& out, const ShardSpec& spec) {
  return out << to_string(spec);
}

}  // namespace shardtensor
