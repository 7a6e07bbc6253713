#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NPZ

#include <absl/strings/str_replace.h>
#include <zip.h>
#include <zlib.h>

#include <random>

#include "shardtensor/io/formats/inflated_bytes.h"
#include "tests/shardtensor/io/parts.h"
#include "tests/shardtensor/io/samples.h"

namespace shardtensor::test {
namespace {

void put_zipped_files(const std::string& path, const std::map<std::string, std::string>& files) {
  zip_t* archive = zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
  for (const auto& [name, content] : files) {
    zip_source_t* source = zip_source_buffer(archive, content.data(), content.size(), 0);
    zip_set_file_compression(archive, zip_file_add(archive, name.c_str(), source, 0),
                             ZIP_CM_DEFLATE, 1);
  }
  REQUIRE(zip_close(archive) == 0);
}

TEST_CASE("a sample of a compressed .npz stack costs no more in a longer stack, in any order") {
  if (bytes_read_by_process() == 0) return skip("the kernel does not count the bytes read");
  constexpr int64_t kRowBytes = 32 << 10;
  const Scratch scratch(World::alone());
  std::mt19937 random(0);
  std::map<bool, std::vector<int64_t>> costs;
  for (const int64_t count : {75, 300}) {
    std::vector<uint8_t> values(count * kRowBytes);
    for (uint8_t& value : values) value = static_cast<uint8_t>(random() % 16);
    const Tensor stack = from_vector(values, {count, kRowBytes});
    save_npy(scratch / "x.npy", stack);
    put_zipped_files(scratch / "a.npz", {{"x.npy", scratch.get("x.npy")}});
    for (const bool shuffle : {false, true}) {
      const int64_t before = bytes_read_by_process();
      data::Loader loader(data::numpy_reader(scratch / "a.npz"),
                          {.batch_size = 1, .shuffle = shuffle});
      int64_t right = 0;
      while (const std::optional<data::Batch> batch = loader.next()) {
        const data::Sample& sample = batch->front();
        const Tensor expected = stack.select(0, sample.metadata.at("index").number<int64_t>());
        right += bytes_in(sample["x"].plain()) == bytes_in(expected) ? 1 : 0;
      }
      CHECK(right == count);
      costs[shuffle].push_back((bytes_read_by_process() - before) / count);
    }
  }
  // Inflating from the start for every sample would read 2.6 MiB for each of the longer stack's.
  CHECK(costs[true][1] < 2 * costs[true][0]);
  CHECK(std::max(costs[false][1], costs[true][1]) < 256 << 10);
}

TEST_CASE("an epoch over a compressed stack in Fortran order inflates it only once") {
  if (bytes_read_by_process() == 0) return skip("the kernel does not count the bytes read");
  constexpr int64_t kSamples = 50;
  const Scratch scratch(World::alone());
  std::mt19937 random(0);
  std::vector<uint8_t> values(kSamples * 8000);
  for (uint8_t& value : values) value = static_cast<uint8_t>(random() % 16);
  // The bytes of a row-major array are those of its transpose in Fortran order.
  const Tensor transposed = from_vector(values, {8000, kSamples});
  save_npy(scratch / "x.npy", transposed);
  const std::string file = absl::StrReplaceAll(scratch.get("x.npy").substr(0, 128),
                                               {{"False", "True "}, {"8000, 50", "50, 8000"}}) +
                           scratch.get("x.npy").substr(128);
  put_zipped_files(scratch / "a.npz", {{"x.npy", file}});
  const data::Reader reader = data::numpy_reader(scratch / "a.npz");
  REQUIRE(reader.size() == kSamples);
  const int64_t before = bytes_read_by_process();
  for (int64_t index = kSamples - 1; index >= 0; --index)
    CHECK((bytes_in(reader[index]["x"].plain()) == bytes_in(transposed.select(1, index).clone())));
  CHECK(bytes_read_by_process() - before < std::ssize(values));
}

TEST_CASE("a long deflate stream reads the same at any offset, through its temporary file too") {
  constexpr int64_t kBlockBytes = 100003;
  constexpr int64_t kBlocks = 900;
  // Each block repeats the end of the one before it, so a wrong window gives wrong bytes.
  const auto block_at = [](int64_t number) {
    std::string block;
    while (std::ssize(block) < kBlockBytes / 2) block += std::to_string(7919 * number);
    while (std::ssize(block) < kBlockBytes) block += std::to_string(7919 * (number + 1));
    return block.substr(0, kBlockBytes);
  };
  std::vector<std::byte> deflated(4 << 20);
  z_stream stream = {};
  REQUIRE(deflateInit2(&stream, 1, Z_DEFLATED, -MAX_WBITS, 8, Z_DEFAULT_STRATEGY) == Z_OK);
  stream.next_out = reinterpret_cast<Bytef*>(deflated.data());
  stream.avail_out = static_cast<uInt>(deflated.size());
  uLong crc = 0;
  for (int64_t number = 0; number < kBlocks; ++number) {
    std::string block = block_at(number);
    stream.next_in = reinterpret_cast<Bytef*>(block.data());
    stream.avail_in = kBlockBytes;
    crc = crc32(crc, stream.next_in, kBlockBytes);
    deflate(&stream, number + 1 < kBlocks ? Z_BLOCK : Z_FINISH);
  }
  deflated.resize(stream.total_out);
  REQUIRE(deflateEnd(&stream) == Z_OK);

  const std::unique_ptr<internal::ByteSource> bytes =
      internal::inflated_bytes(std::make_unique<internal::MemoryBytes>(deflated),
                               kBlocks * kBlockBytes, static_cast<uint32_t>(crc));
  std::string found(kBlockBytes, '\0');
  for (const int64_t number : {1, 0, 899, 898, 850, 3, 800, 771, 770, 769, 768, 767, 400, 899}) {
    bytes->read(number * kBlockBytes, std::as_writable_bytes(std::span(found)));
    CHECK((found == block_at(number)));
  }
  CHECK(bytes->checksum_term(0, 1) == 0);
}

TEST_CASE("every key of a .npz file is a member, even one that is no path") {
  const Scratch scratch(World::alone());
  save_npy(scratch / "x.npy", arange({3}));
  const std::string x = scratch.get("x.npy");
  put_zipped_files(scratch / "a.npz", {{"loss.npy", x}, {"loss/val.npy", x}, {"/a//b.npy", x}});
  std::vector<std::string> names;
  for (const StoredEntry& entry : inspect(scratch / "a.npz")) {
    if (entry.is_array) names.push_back(entry.name);
  }
  CHECK(names == std::vector<std::string>{"%2Fa%2F%2Fb", "loss", "loss%2Fval"});
}

TEST_CASE("a zipped Zarr store is found below other folders, and with any text in its attributes") {
  if (skips_without(OptionalPart::kZarr)) return;
  const Scratch scratch(World::alone());
  // Python writes the first for the byte 0xB0, and the second is a whole pair.
  const std::string group = R"({"zarr_format": 3, "node_type": "group",
                                "attributes": {"a": "\udcb0C\ud83d\ude00\\udcb0"}})";
  put_zipped_files(scratch / "a.zip", {{"README", "."}, {"data/s.zarr/zarr.json", group}});
  CHECK(inspect(scratch / "a.zip").at(0).attributes == "{\"a\":\"\uFFFDC😀\\\\udcb0\"}");
  put_zipped_files(scratch / "a.zip", {{"a/zarr.json", group}, {"b/zarr.json", group}});
  EXPECT_ERROR(inspect(scratch / "a.zip"), "\"a\", \"b\"", "name one");
}

TEST_CASE("a zip archive is told by its content") {
  const Scratch scratch(World::alone());
  save_npy(scratch / "x.npy", arange({3}));
  put_zipped_files(scratch / "a.zarr", {{"x.npy", scratch.get("x.npy")}});
  CHECK(inspect(scratch / "a.zarr").at(1).shape == Shape{3});
  put_zipped_files(scratch / "a.npz", {{"model/data.pkl", "."}, {"model/data/0", "."}});
  EXPECT_ERROR(inspect(scratch / "a.npz"), "PyTorch pickle", "torch.load");
  put_zipped_files(scratch / "a.npz", {{"model/data.pkl", "."}, {"model/constants.pkl", "."}});
  EXPECT_ERROR(inspect(scratch / "a.npz"), "TorchScript", "torch.jit.load");
  put_zipped_files(scratch / "a.npz", {{"run.nc", "."}});
  EXPECT_ERROR(inspect(scratch / "a.npz"), "run.nc", "unpack it");
}

}  // namespace
}  // namespace shardtensor::test

#endif
