#include <algorithm>
#include <complex>

#include "tests/shardtensor/ops/finite_differences.h"

namespace shardtensor::test {
namespace {

// The entries are in order of their rows, but not of their columns, and may repeat.
struct PlainEntries {
  PlainEntries(Random& random, int height, int width, int longest) {
    for (int row = 0; row < height; ++row) {
      for (int left = width > 0 ? random.between(0, longest) : 0; left > 0; --left) {
        rows.push_back(row);
        columns.push_back(row < width && random.chance(20) ? row : random.between(0, width - 1));
      }
      starts.push_back(std::ssize(rows));
    }
  }

  Index rows;
  Index columns;
  Index starts = {0};
};

Tensor plain_list(const Index& values) { return from_vector(values, {values.size()}); }

ShardTensor sparse_list(const Index& values, const ShardSpec& spec) {
  return from_function<int64_t>(spec, [&](const Shape& i) { return values[i[0]]; });
}

Tensor part_of_list(const Index& values, const Box& box) { return plain_list(values).slice(box); }

// Makes the matrix by one of the four factories.
SparseMatrix matrix_by_any_factory(Sweep& sweep, const PlainEntries& entries, const ShardSpec& spec,
                                   const SparseOptions& options, const ShardTensor& values) {
  const auto global = [&](const Index& list) {
    return sparse_list(list, sweep.spec({list.size()}));
  };
  const int factory = sweep.random.between(0, 3);
  if (factory < 2) {
    const ShardTensor first = global(factory == 0 ? entries.rows : entries.starts);
    return (factory == 0 ? SparseMatrix::from_coo : SparseMatrix::from_csr)(
        spec, first, global(entries.columns), values, options);
  }
  if (factory == 2) {
    const DeviceMesh& mesh = spec.mesh();
    const Box own =
        ShardSpec(mesh, values.shape(), std::vector(mesh.shape().size(), Shard(0))).local_box();
    return SparseMatrix::from_local_coo(spec, part_of_list(entries.rows, own),
                                        part_of_list(entries.columns, own),
                                        Tensor::zeros(own.shape, DType::kInt8), options)
        .with_values(values);
  }
  const Box rows = spec.local_box();
  Index starts(&entries.starts[rows.offset[0]],
               &entries.starts[rows.offset[0] + rows.shape[0]] + 1);
  const Box own = {{starts.front()}, {starts.back() - starts.front()}};
  for (int64_t& start : starts) start -= own.offset[0];
  const SparseMatrix matrix =
      SparseMatrix::from_local_csr(spec, plain_list(starts), part_of_list(entries.columns, own),
                                   Tensor::zeros(own.shape, DType::kFloat64), options);
  EXPECT_EQ(matrix.values_spec().local_box().shape, own.shape);
  return matrix.with_values(values);
}

void try_random_sparse_matrix(Sweep& sweep) {
  Random& random = sweep.random;
  const int height = random.pick<int>({0, 1, 6, 23, 23});
  const bool is_square = random.chance(50);
  const int width = is_square ? height : random.pick<int>({0, 2, 9, 31});
  PlainEntries entries(random, height, width, random.pick<int>({1, 3, 8}));
  const ShardSpec spec = sweep.spec({height, 3});
  const SparseOptions options = {is_square ? std::nullopt : std::optional(sweep.spec({width}))};
  const auto matrix_of = [&](const ShardTensor& values) {
    return matrix_by_any_factory(sweep, entries, spec, options, values);
  };

  const bool transposes = random.chance(50);
  Shape operand = random.pick<Shape>({{0}, {0}, {0, 0}, {0, 1}, {0, 2}, {0, 7}, {0, 37}});
  Shape product = operand;
  operand[0] = transposes ? height : width;
  product[0] = transposes ? width : height;
  const auto ours = [&](const Tensors& in) {
    const SparseMatrix matrix = matrix_of(in[0]);
    EXPECT_EQ(transpose(matrix).shape(), {width, height});
    return matmul(transposes ? transpose(matrix) : matrix, in[1]);
  };
  const auto plain = [&](const Arrays& in) {
    Array y(product);
    const int64_t count = product.size() > 1 ? product[1] : 1;
    for (size_t entry = 0; entry < entries.rows.size(); ++entry) {
      const int64_t to = (transposes ? entries.columns : entries.rows)[entry];
      const int64_t from = (transposes ? entries.rows : entries.columns)[entry];
      for (int64_t k = 0; k < count; ++k)
        y.values[to * count + k] += in[0].values[entry] * in[1].values[from * count + k];
    }
    return y;
  };
  sweep.expect_match({ours, plain}, {{entries.rows.size()}, operand});

  const auto plain_diagonal = [&](const Arrays& in) {
    Array y({std::min(height, width)});
    for (size_t entry = 0; entry < entries.rows.size(); ++entry) {
      if (entries.rows[entry] == entries.columns[entry])
        y.values[entries.rows[entry]] += in[0].values[entry];
    }
    return y;
  };
  sweep.expect_match(
      {[&](const Tensors& in) { return diagonal(matrix_of(in[0])); }, plain_diagonal},
      {{entries.rows.size()}});
}

TEST_CASE("sparse products and their gradients match plain loops on any layout",
          "[ranks][devices]") {
  on_ranks({1, 2, 3, 4, 6}, [](World& world) {
    Sweep sweep(world, 41);
    sweep.repeat(20, [&] { try_random_sparse_matrix(sweep); });
  });
}

// The matrix is [[v1 + v4, 0, v3], [0, 0, 0], [v2, v5, 0], [0, v0, 0]].
SparseMatrix small_sparse_matrix(const ShardTensor& values) {
  const DeviceMesh& mesh = values.mesh();
  return SparseMatrix::from_coo(ShardSpec(mesh, {4}, {Shard(0)}),
                                along(mesh, {3, 0, 2, 0, 0, 2}, DType::kUInt8),
                                along(mesh, {1, 0, 0, 2, 0, 1}, DType::kInt32), values,
                                {.columns = ShardSpec(mesh, {3}, {Shard(0)})});
}

TEST_CASE("sparse products have complex, second and forward derivatives, also in compile",
          "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor values = along(mesh, {0.5, -1, 0.25, 2, 0.75, -0.5}, DType::kFloat64);
    const ShardTensor x = along(mesh, {1, -0.5, 0.75}, DType::kFloat64);
    const SparseMatrix pattern = small_sparse_matrix(values);
    const auto step = [&](const Tensors& in) {
      const SparseMatrix matrix = pattern.with_values(in[0] * 0.5);
      return transpose(matrix)(matrix(roll(in[1], 1, 0) + 1) - 1) * diagonal(matrix);
    };
    const std::complex<double> turn(0.6, 0.3);
    expect_derivatives_match_differences(step, {values * turn, x * turn + 0.25});
    expect_derivatives_match_differences(compile(step), {values, x});
  });
}

TEST_CASE("a solve with a sparse matrix has derivatives by its values", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor b = along(mesh, {1, -0.5, 0.75, 2}, DType::kFloat64);
    const ShardTensor diagonals = along(mesh, {4, 5, 6, 7}, DType::kFloat64);
    const ShardTensor couplings = along(mesh, {1, -0.5}, DType::kFloat64);
    const ShardTensor rows = along(mesh, {0, 1, 2, 3, 0, 1, 3, 2}, DType::kInt64);
    const ShardTensor columns = along(mesh, {0, 1, 2, 3, 3, 2, 0, 1}, DType::kInt64);
    const auto solution = [&](const Tensors& in) {
      const SparseMatrix matrix =
          SparseMatrix::from_coo(b.spec(), rows, columns, concatenate({in[0], in[1], in[1]}, 0));
      const auto jacobi = [inverse = 1 / diagonal(matrix)](const ShardTensor& r) {
        return inverse * r;
      };
      return cg(matrix, in[2], {.rtol = 1e-13, .preconditioner = jacobi}).x;
    };
    expect_derivatives_match_differences(solution, {diagonals, couplings, b});
  });
}

TEST_CASE("a sparse product promotes dtypes, and rounds halves once", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const DType of_matrix : {DType::kInt16, DType::kFloat16, DType::kFloat64}) {
      const SparseMatrix matrix =
          small_sparse_matrix(along(mesh, {1, 2048, 3, -1024, 1, 5}, of_matrix));
      EXPECT_EQ(diagonal(matrix).dtype(), of_matrix);
      for (const DType of_x : {DType::kUInt8, DType::kFloat16, DType::kComplex64}) {
        const ShardTensor y = matrix(along(mesh, {1, 3, 2}, of_x));
        EXPECT_EQ(y.dtype(), promote_types(of_matrix, of_x));
        EXPECT_EQ(values_in(y), {1, 0, 18, 3});
      }
    }
    // An infinity reaches only the rows that have an entry for it.
    const SparseMatrix matrix = small_sparse_matrix(along(mesh, {1, 1, 1, 1, 1, 1}));
    EXPECT_EQ(values_in(matrix(along(mesh, {1, 2, HUGE_VAL}))), {HUGE_VAL, 0, 3, 2});
  });
}

TEST_CASE("a large sparse product is right, and fetches each ghost once", "[ranks][devices]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    constexpr int kSize = 20000;
    Random random(5);
    const PlainEntries entries(random, kSize, kSize, 12);
    const ShardSpec list(mesh, {entries.rows.size()}, {Shard(0)});
    const ShardTensor x = shardtensor::arange(ShardSpec(mesh, {kSize}, {Shard(0)})) * 1.0;
    const SparseMatrix matrix = SparseMatrix::from_csr(
        x.spec(), sparse_list(entries.starts, ShardSpec(mesh, {kSize + 1}, {Shard(0)})),
        sparse_list(entries.columns, list), shardtensor::arange(list) % 7);
    Values product(kSize);
    Values transposed(kSize);
    std::vector<bool> is_ghost(kSize);
    const auto is_own = [&](int64_t row) { return row * world.size() / kSize == world.rank(); };
    for (int64_t entry = 0; entry < std::ssize(entries.rows); ++entry) {
      const int64_t row = entries.rows[entry];
      const int64_t column = entries.columns[entry];
      product[row] += static_cast<double>(entry % 7 * column);
      transposed[column] += static_cast<double>(entry % 7 * row);
      if (is_own(row) && !is_own(column)) is_ghost[column] = true;
    }
    ShardTensor y;
    EXPECT_EQ(received_in(world, [&] { y = matrix(x); }), 8 * std::ranges::count(is_ghost, true));
    EXPECT_EQ(y.spec(), x.spec());
    EXPECT_EQ(values_in(y), product);
    EXPECT_EQ(values_in(transpose(matrix)(x)), transposed);
  });
}

TEST_CASE("a malformed sparse matrix is an error on every rank", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    // On three ranks, one is outside the mesh.
    const DeviceMesh mesh(world, {std::min(world.size(), 2)}, on_backend());
    const ShardSpec spec(mesh, {4}, {Shard(0)});
    const auto list = [&](const Values& values) { return along(mesh, values, DType::kInt64); };
    const ShardTensor values = along(mesh, {1, 2, 3});
    const auto coo = [&](const Values& rows, const Values& columns) {
      return SparseMatrix::from_coo(spec, list(rows), list(columns), values);
    };
    EXPECT_ERROR(coo({0, 1, 4}, {0, 1, 2}), "from_coo", "entry 2", "row 4", "4 rows");
    EXPECT_ERROR(coo({0, 1, 2}, {0, -1, 2}), "entry 1", "column -1");
    EXPECT_ERROR(coo({0, 1}, {0, 1, 2}), "rows", "[2]", "[3]");
    EXPECT_ERROR(SparseMatrix::from_coo(spec, values, values, values), "integer dtype");
    const auto csr = [&](const Values& starts) {
      return SparseMatrix::from_csr(spec, list(starts), list({0, 1, 3}), values);
    };
    EXPECT_ERROR(csr({0, 1, 2, 3}), "from_csr", "4 elements", "need 5");
    EXPECT_ERROR(csr({1, 1, 2, 3, 3}), "row 0", "from 1", "begin at 0");
    EXPECT_ERROR(csr({0, 1, 9, 2, 3}), "row 2", "from 9 up to 2", "decrease");
    EXPECT_ERROR(csr({0, 1, 2, 2, 2}), "row 3", "number of values, 3");

    const bool is_faulty = world.rank() == mesh.size() - 1;
    const auto local_csr = [&](int64_t extra_rows, int64_t end, const Index& columns) {
      Index starts(4 / mesh.size() + 1 + (is_faulty ? extra_rows : 0));
      starts.back() = is_faulty ? end : 1;
      return SparseMatrix::from_local_csr(
          spec, plain_list(starts), plain_list(is_faulty ? columns : Index{0}), plain_list({7}));
    };
    const std::string rank = "rank " + std::to_string(mesh.size() - 1);
    EXPECT_ERROR(local_csr(1, 1, {0}), "from_local_csr", "row_starts", rank);
    EXPECT_ERROR(local_csr(0, 2, {0}), "row 3", "up to 2", "number of values, 1");
    EXPECT_ERROR(local_csr(0, 1, {0, 0}), rank, "2 columns and 1 values");
    EXPECT_ERROR(local_csr(0, 1, {40}), "column 40");

    const SparseMatrix matrix = csr({0, 1, 2, 2, 3});
    EXPECT_ERROR(matrix(values), "matmul", "[4, 4]", "[3]");
    EXPECT_ERROR(matrix.with_values(along(mesh, {1})), "with_values", "3 entries", "[1]");
    EXPECT_ERROR(SparseMatrix()(values), "undefined");
    const ShardTensor y = matrix(along(mesh, {1, 2, 3, 4}));
    if (mesh.is_member()) EXPECT_EQ(values_in(y), {1, 4, 0, 12});
  });
}

}  // namespace
}  // namespace shardtensor::test
