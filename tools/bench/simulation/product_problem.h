#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <vector>

namespace shardtensor::tools {

/// The cases of the sparse product multiply a float64 vector by a matrix of `side` cubed rows. The
/// checksum is the norm of the product.
struct ProductProblem {
  int64_t rows() const { return side * side * side; }

  const char* name;
  int64_t side;
  /// An irregular matrix is like that of a mesh of tetrahedra after renumbering: each row has 4 to
  /// 24 entries, anywhere within a band. The other kind is the 7-point Laplacian of a cube.
  bool is_irregular;
};

inline constexpr std::array<ProductProblem, 5> kProductProblems = {{
    {"sparse product, 7-point, 262144 rows", 64, false},
    {"sparse product, 7-point, 1000000 rows", 100, false},
    {"sparse product, 7-point, 9261 rows", 21, false},
    {"sparse product, irregular, 262144 rows", 64, true},
    {"sparse product, irregular, 27000 rows", 30, true},
}};

inline double product_operand(int64_t row) { return static_cast<double>(row * 7 % 101) / 101; }

/// Some rows of a problem's matrix, with global columns in ascending order.
struct ProductRows {
  ProductRows(const ProductProblem& problem, int64_t first, int64_t count) {
    for (int64_t row = first; row < first + count; ++row) {
      for (const int64_t column : columns_of(problem, row)) {
        columns.push_back(static_cast<int>(column));
        values.push_back(column == row ? 6 : -1 + product_operand(row + column) / 8);
      }
      starts.push_back(static_cast<int>(columns.size()));
    }
  }

  static std::vector<int64_t> columns_of(const ProductProblem& problem, int64_t row) {
    const int64_t side = problem.side;
    std::vector<int64_t> found = {row};
    if (problem.is_irregular) {
      std::minstd_rand random(row * row % 1000003 + 1);
      random.discard(2);
      const int64_t low = std::max<int64_t>(row - side * side, 0);
      const int64_t high = std::min(row + side * side, problem.rows());
      for (auto more = 3 + random() % 21; more > 0; --more)
        found.push_back(low + static_cast<int64_t>(random()) % (high - low));
    } else {
      for (const int64_t step : {int64_t{1}, side, side * side}) {
        if (row / step % side > 0) found.push_back(row - step);
        if (row / step % side < side - 1) found.push_back(row + step);
      }
    }
    std::ranges::sort(found);
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
  }

  std::vector<int> starts = {0};
  std::vector<int> columns;
  std::vector<double> values;
};

/// Returns how many products make up one sample of the time.
inline int product_calls(const ProductProblem& problem) {
  return static_cast<int>(std::max<int64_t>(4000000 / problem.rows(), 1));
}

}  // namespace shardtensor::tools
