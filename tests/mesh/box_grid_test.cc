#include "shardtensor/mesh/box_grid.h"

#include <algorithm>
#include <random>

#include "tests/support/ranks.h"

namespace shardtensor::test {
namespace {

internal::Layout grid_of(const std::vector<Box>& boxes) {
  return internal::layout_of_boxes("test", boxes);
}

TEST_CASE("any grid of boxes, in any order of ranks, gives each rank its own") {
  std::mt19937 random(3);
  for (int trial = 0; trial < 500; ++trial) {
    Shape shape;
    std::vector<Box> boxes = {Box()};
    for (size_t dims = 1 + random() % 3; dims > 0; --dims) {
      std::vector<Box> finer;
      int64_t start = 0;
      for (size_t pieces = 1 + random() % 4; pieces > 0; --pieces) {
        const auto length = static_cast<int64_t>(random() % 4 + (pieces == 1 && start == 0));
        for (Box box : boxes) {
          box.offset.push_back(start);
          box.shape.push_back(length);
          finer.push_back(box);
        }
        start += length;
      }
      shape.push_back(start);
      boxes = finer;
    }
    boxes.resize(boxes.size() + random() % 3);
    std::ranges::shuffle(boxes, random);

    CAPTURE(trial, boxes);
    const internal::Layout layout = grid_of(boxes);
    CHECK(layout.shape() == shape);
    for (int rank = 0; rank < std::ssize(boxes); ++rank) {
      const auto place = layout.topology().coordinate_of(rank);
      CHECK((place ? layout.box_at(*place) : Box()) == boxes[rank]);
    }
  }
}

TEST_CASE("the offset of an empty box does not matter") {
  const internal::Layout layout =
      grid_of({{{0, 0}, {3, 5}}, {{99, 0}, {0, 5}}, {{3, 0}, {1, 5}}, {{2, 0}, {0, 5}}});
  CHECK(layout.shape() == Shape{4, 5});
  CHECK(layout.topology().ranks() == std::vector{0, 3, 2, 1});

  const Box left = {{0, 0}, {0, 2}};
  const Box right = {{0, 2}, {0, 2}};
  CHECK(grid_of({left, right, left, right}).topology().shape() == Shape{2, 2});
}

TEST_CASE("boxes that are no grid are refused, naming the ranks") {
  EXPECT_ERROR(grid_of({{{0}, {4}}, {{3}, {4}}}), "rank 0 has [0:4]", "rank 1 has [3:7]", "ghost");
  EXPECT_ERROR(grid_of({{{0}, {4}}, {{5}, {4}}}), "gap", "[5:9]");
  EXPECT_ERROR(grid_of({{{1}, {4}}, {{5}, {4}}}), "index 1", "from 0");
  EXPECT_ERROR(grid_of({{{0}, {4}}, {{0}, {4}}}), "so has rank 1");
  EXPECT_ERROR(grid_of({{{0}, {4}}, {{4, 0}, {4, 1}}}), "number of dimensions");
  EXPECT_ERROR(grid_of({{{-1}, {4}}}), "offset [-1]");
  EXPECT_ERROR(grid_of({{{}, {4}}}), "offset []");
  EXPECT_ERROR(grid_of({{{INT64_MAX}, {4}}}), "rank 0");
  EXPECT_ERROR(grid_of({Box(), Box()}), "no rank");
  EXPECT_ERROR(grid_of({{{0, 0}, {1, 1}}, {{0, 1}, {1, 1}}, {{1, 0}, {1, 1}}}), "[1:2, 1:2]");
  // These boxes are staggered like bricks.
  EXPECT_ERROR(grid_of({{{0, 0}, {1, 1}}, {{0, 1}, {1, 2}}, {{1, 0}, {1, 2}}, {{1, 2}, {1, 1}}}),
               "dimension 1", "cut differently");
  EXPECT_ERROR(grid_of({{{0, 0}, {2, 5}}, {{2, 0}, {2, 5}}, {{0, 0}, {0, 0}}}), "rank 2", "Box()");
}

}  // namespace
}  // namespace shardtensor::test
