#include <cstdlib>

#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

TEST_CASE("views share storage and copies do not") {
  const Tensor x = arange({3, 4});
  const Tensor view = x.transpose(0, -1).slice(0, 1, 99, 2).slice(1, -2, 3);
  EXPECT_EQ(view.to_vector<float>(), {5, 9, 7, 11});
  EXPECT_EQ(view.strides(), {2, 4});
  CHECK(view.storage_offset() == 5);
  CHECK(view.storage_bytes() == 48);
  CHECK(!view.is_contiguous());
  const Tensor copy = view.clone();
  view.fill(-1);
  EXPECT_EQ(x.select(0, -1).to_vector<float>(), {8, -1, 10, -1});
  EXPECT_EQ(copy.to_vector<float>(), {5, 9, 7, 11});
  EXPECT_EQ(arange({2, 1, 2}).permute({2, 0, 1}).to_vector<float>(), {0, 2, 1, 3});
  CHECK(x.slice(0, 2, 1).numel() == 0);
  EXPECT_EQ(from_vector<bool>({true, false}, {2}).to_vector<bool>(), {true, false});
}

TEST_CASE("shapes and widths come from integers of any type") {
  const std::vector<int> extents = {2, 1};
  EXPECT_EQ(from_vector({1.0, 2.0}, {extents.size(), 1}).shape(), extents);
  const HaloOptions options = {.width = extents, .boundary = std::vector(2, Periodic())};
  CHECK(options.width[0].after == 2);
  CHECK(options.boundary[1].before.kind == Edge::Kind::kPeriodic);
}

TEST_CASE("borrowed memory is used in place") {
  std::vector<int> host = {0, 1, 2, 3, 4, 5};
  CHECK(borrow(host.data(), {2, 3}).data<int>() == host.data());
  EXPECT_EQ(borrow(host.data(), {2, 3}, {1, 2}).to_vector<int>(), {0, 2, 4, 1, 3, 5});
  const Tensor backwards = borrow(&host[4], {3}, {-2});
  CHECK(backwards.storage_offset() == 4);
  CHECK(backwards.storage_bytes() == 20);
  // The source and the target overlap.
  backwards.copy_from(borrow(host.data(), {3}, {2}));
  EXPECT_EQ(host, {4, 1, 2, 3, 0, 5});
}

TEST_CASE("misuse of a tensor names the values") {
  const Tensor x = arange({2, 3});
  EXPECT_ERROR(from_vector<int>({1, 2}, {3}), "from_vector", "2 values", "[3]");
  EXPECT_ERROR(x.data<double>(), "float64", "float32", "astype");
  EXPECT_ERROR(x.item<float>(), "6 elements");
  EXPECT_ERROR(x.transpose(0, 2), "transpose", "dimension 2");
  EXPECT_ERROR(x.select(1, 3), "index 3");
  EXPECT_ERROR(x.slice(0, 0, 1, 0), "step is 0");
  EXPECT_ERROR(x.slice({{1, 1}, {2, 2}}), "not within");
  EXPECT_ERROR(x.permute({0, 0}), "[0, 0]");
  EXPECT_ERROR(x.copy_from(arange({3, 2})), "[3, 2]", "[2, 3]");
  EXPECT_ERROR(Tensor().to_vector<double>(), "undefined");
  EXPECT_ERROR(borrow<float>(nullptr, {2}), "borrow");
  EXPECT_ERROR(borrow(x.data<float>(), {2, 3}, {1}), "strides [1]");
  EXPECT_ERROR(borrow(x.data<float>(), {3}, {INT64_MAX / 4}), "overflows");
}

TEST_CASE("a strided view saves as its own elements") {
  const char* folder = std::getenv("TEST_TMPDIR");
  const std::string path = std::string(folder != nullptr ? folder : "/tmp") + "/view.npy";
  save_npy(path, arange({2, 3}).transpose(0, 1));
  EXPECT_ERROR(save_npy(path, Tensor::zeros({1}, DType::kBFloat16)), "bfloat16", "astype");
  EXPECT_ERROR(save_npy(path, Tensor()), "undefined");
  EXPECT_EQ(load_npy(path).shape(), {3, 2});
  EXPECT_EQ(load_npy(path).to_vector<float>(), {0, 3, 1, 4, 2, 5});
}

}  // namespace
}  // namespace shardtensor::test
