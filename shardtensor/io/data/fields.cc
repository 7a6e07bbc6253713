#include "shardtensor/io/data/fields.h"

#include <algorithm>

#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

class ComputedField final : public StoreNode {
 public:
  using Read = std::function<void(const Box&, const Region&)>;

  ComputedField(const Shape& shape, DType dtype, const Shape& chunks, Read read)
      : read_(std::move(read)) {
    entry_ = {.name = "", .is_array = true, .shape = shape, .dtype = dtype, .chunks = chunks};
  }

  void read(const Box& box, const Region& to) const override {
    if (!box.empty()) read_(box, to);
  }

 private:
  Read read_;
};

Field with_rows(const Field& field, int64_t count, ComputedField::Read read) {
  const StoredEntry& entry = field->entry();
  return std::make_shared<ComputedField>(with_extent(entry.shape, 0, count), entry.dtype,
                                         entry.chunks, std::move(read));
}

Box at_rows(Box box, int64_t first, int64_t count) {
  box.offset[0] = first;
  box.shape[0] = count;
  return box;
}

}  // namespace

RowWindow SampleRng::window(int64_t count, int64_t length) {
  if (count < 0 || count > length)
    fail_argument("has %d rows, and so no window of %d; ask for fewer points", length, count);
  return {count == length ? 0 : below(length), count, length};
}

Field field_of(const Tensor& tensor) {
  return std::make_shared<ComputedField>(
      tensor.shape(), tensor.dtype(), Shape(),
      [tensor](const Box& box, const Region& to) { copy(to, tensor.region().subregion(box)); });
}

Field sample_of_stack(const Field& stack, int dim, int64_t index) {
  const StoredEntry& entry = stack->entry();
  return std::make_shared<ComputedField>(
      without_dim(entry.shape, dim), entry.dtype, Shape(), [=](const Box& box, Region to) {
        to.strides = with_dim(to.strides, dim, to.bytes());
        to.shape = with_dim(to.shape, dim, 1);
        stack->read({with_dim(box.offset, dim, index), to.shape}, to);
      });
}

Field rows_of(const Field& field, const RowWindow& window) {
  return with_rows(field, window.count, [=](const Box& box, const Region& to) {
    for (int64_t done = 0; done < box.shape[0];) {
      const int64_t first = (window.start + box.offset[0] + done) % window.length;
      const int64_t count = std::min(box.shape[0] - done, window.length - first);
      field->read(at_rows(box, first, count), to.subregion(at_rows(whole(to.shape), done, count)));
      done += count;
    }
  });
}

Field rows_of(const Field& field, const std::shared_ptr<const std::vector<int64_t>>& rows) {
  constexpr int64_t kRowsPerRead = 4096;
  const int64_t per_read = field->entry().chunks.empty() ? kRowsPerRead : field->entry().chunks[0];
  return with_rows(field, std::ssize(*rows), [=](const Box& box, const Region& to) {
    const std::span wanted = std::span(*rows).subspan(box.offset[0], box.shape[0]);
    // The rows that lie in one chunk are read together.
    for (auto next = wanted.begin(); next != wanted.end();) {
      const int64_t first = *next;
      const auto end = std::lower_bound(next, wanted.end(), (first / per_read + 1) * per_read);
      const Box span = at_rows(box, first, end[-1] + 1 - first);
      const Tensor values = Tensor::empty(span.shape, to.dtype);
      field->read(span, values.region());
      for (; next != end; ++next)
        copy(to.subregion(at_rows(whole(to.shape), next - wanted.begin(), 1)),
             values.region().subregion(at_rows(whole(to.shape), *next - first, 1)));
    }
  });
}

Field with_read(const Field& field, std::function<void(const Box&, const Region&)> read) {
  const StoredEntry& entry = field->entry();
  return std::make_shared<ComputedField>(entry.shape, entry.dtype, entry.chunks, std::move(read));
}

Tensor read_whole(const StoreNode& field) {
  Tensor tensor = Tensor::empty(field.entry().shape, field.entry().dtype);
  field.read(whole(tensor.shape()), tensor.region());
  return tensor;
}

}  // namespace shardtensor::internal
