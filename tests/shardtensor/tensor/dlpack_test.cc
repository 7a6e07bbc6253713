#include <dlpack/dlpack.h>

#include <array>

#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

// This is another library's 2x2 tensor, which begins at the third of six floats and leaves out its
// strides.
struct Foreign {
  std::array<float, 6> values = {0, 1, 2, 3, 4, 5};
  std::array<int64_t, 2> shape = {2, 2};
  int deletions = 0;
  DLManagedTensor managed = {
      {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, 2 * sizeof(float)},
      this,
      [](DLManagedTensor* self) { ++static_cast<Foreign*>(self->manager_ctx)->deletions; }};
};

TEST_CASE("an imported tensor is deleted once, after its last view") {
  Foreign foreign;
  Tensor row = from_dlpack(&foreign.managed).select(0, 1);
  EXPECT_EQ(row.to_vector<float>(), {4, 5});
  CHECK(row.data<float>() == &foreign.values[4]);
  CHECK(foreign.deletions == 0);
  row = Tensor();
  CHECK(foreign.deletions == 1);
}

TEST_CASE("a tensor that cannot be imported stays its owner's") {
  const auto refuse = [](auto spoil, const char* words) {
    Foreign foreign;
    spoil(foreign.managed.dl_tensor);
    EXPECT_ERROR(from_dlpack(&foreign.managed), "from_dlpack", words);
    CHECK(foreign.deletions == 0);
  };
  refuse([](DLTensor& tensor) { tensor.device.device_type = kDLROCM; }, "device of type 10");
  refuse([](DLTensor& tensor) { tensor.dtype.lanes = 4; }, "4 lanes");
  refuse([](DLTensor& tensor) { tensor.dtype.bits = 8; }, "8 bits");
  refuse([](DLTensor& tensor) { tensor.ndim = 17; }, "17 dimensions");
  refuse([](DLTensor& tensor) { tensor.shape[0] = -1; }, "[-1, 2]");
  refuse([](DLTensor& tensor) { tensor.byte_offset = 1; }, "aligned");
  refuse([](DLTensor& tensor) { tensor.data = nullptr; }, "cannot hold");
  EXPECT_ERROR(from_dlpack(nullptr), "null");
  EXPECT_ERROR(to_dlpack(Tensor()), "undefined");
}

TEST_CASE("an export keeps its elements alive, and names the dtypes that NumPy lacks") {
  const int64_t before = memory_stats().bytes_in_use;
  for (const auto& [dtype, code] : {std::pair(DType::kBFloat16, 4), {DType::kBool, 6}}) {
    DLManagedTensor* managed = to_dlpack(arange({600}).astype(dtype));
    CHECK(managed->dl_tensor.dtype.code == code);
    CHECK(memory_stats().bytes_in_use == before + 600 * item_size(dtype));
    const Tensor back = from_dlpack(managed);
    CHECK(back.dtype() == dtype);
    EXPECT_EQ(back.slice(0, 0, 2).astype(DType::kInt32).to_vector<int>(), {0, 1});
  }
  CHECK(memory_stats().bytes_in_use == before);
}

}  // namespace
}  // namespace shardtensor::test
