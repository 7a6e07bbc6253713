#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "tests/support/plain_array.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

using Xyz = std::array<double, 3>;

// This is a surface as an STL file has it: each triangle has three vertices of its own.
struct TriangleSoup {
  void add(const Xyz& a, const Xyz& b, const Xyz& c) {
    for (const Xyz& corner : {a, b, c})
      vertices.insert(vertices.end(), corner.begin(), corner.end());
  }

  // Adds a sheet of quadrilaterals, whose corners `place` gives for two numbers from 0 to 1.
  void add_sheet(int rows, int columns, const std::function<Xyz(double, double)>& place) {
    const auto at = [&](double row, double column) { return place(row / rows, column / columns); };
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column) {
        add(at(row, column), at(row + 1, column), at(row + 1, column + 1));
        add(at(row, column), at(row + 1, column + 1), at(row, column + 1));
      }
    }
  }

  // Adds a box around 0. Negative `half_sides` turn it inside out.
  void add_box(const Xyz& half_sides, int cuts) {
    for (int face = 0; face < 6; ++face) {
      add_sheet(cuts, cuts, [&](double u, double v) {
        const double side = face < 3 ? 1 : -1;
        const Xyz unit = {side, side * (2 * u - 1), 2 * v - 1};
        Xyz place;
        for (int d = 0; d < 3; ++d) place[(face + d) % 3] = unit[d] * half_sides[(face + d) % 3];
        return place;
      });
    }
  }

  SignedDistance from(const ShardTensor& points, const SignedDistanceOptions& options = {}) const {
    const ShardSpec spec(points.mesh(), {vertices.size() / 3}, {Shard(0)});
    return signed_distance(from_vector(vertices, {vertices.size() / 3, 3}).to(points.device()),
                           shardtensor::arange(spec), points, options);
  }

  Values vertices;
};

ShardTensor distance_to_box(const ShardTensor& points, const Xyz& half_sides) {
  const Tensor half = from_vector(Values(half_sides.begin(), half_sides.end()), {3});
  const ShardTensor beyond = abs(points) - half.to(points.device());
  return norm(maximum(beyond, 0), -1) + minimum(max(beyond, -1), 0);
}

double worst_error(const ShardTensor& a, const Operand& b) {
  return max(abs(subtract(a, b))).item<double>();
}

// Many of these points lie on the faces, edges and corners of boxes, or in line with them.
ShardTensor lattice_in_space(const ShardSpec& spec) {
  return from_function<double>(
      spec, [](const Shape& i) { return static_cast<double>(i[static_cast<int>(i[3])] - 6) / 4; });
}

TEST_CASE("signed distances to a box are exact at its faces, edges and corners",
          "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor points = lattice_in_space(ShardSpec(mesh, {13, 13, 13, 3}, {Shard(1)}));
    const Xyz half_sides = {1, 0.5, 0.75};
    const ShardTensor expected = distance_to_box(points, half_sides);
    for (const double turn : {1, -1}) {
      TriangleSoup box;
      box.add({0, 0, 0}, {0, 0, 0}, {0, 0, 0});
      box.add({0, 0, 0}, {1, 1, 1}, {2, 2, 2});
      box.add({turn, 0.5, 0.75}, {-turn, 0.5, 0.75}, {0.3, 0.5 - 1e-16, 0.75});
      box.add_box({turn, turn * 0.5, turn * 0.75}, turn > 0 ? 1 : 5);
      const ShardTensor moving = clone(points).set_requires_grad();
      const SignedDistance found = box.from(moving);
      EXPECT_EQ(found.closest_points.spec(), points.spec());
      EXPECT(worst_error(found.distances, expected) < 1e-14);
      EXPECT(worst_error(distance_to_box(found.closest_points, half_sides), 0) < 1e-14);
      EXPECT(worst_error(norm(points - found.closest_points, -1), abs(expected)) < 1e-14);
      EXPECT(min(found.faces).item<int64_t>() >= 2);
      // The gradient is a unit vector that points outward, on the surface too.
      const ShardTensor slopes = grad(sum(found.distances), {moving})[0];
      EXPECT(worst_error(norm(slopes, -1), 1) < 1e-14);
      EXPECT(min(dot(slopes, points, -1)).item<double>() > -1e-14);

      const SignedDistance band = box.from(moving, {.max_distance = 0.3});
      const ShardTensor is_far = abs(expected) > 0.3;
      EXPECT(worst_error(band.distances, clip(expected, -0.3, 0.3)) < 1e-14);
      EXPECT(all((band.faces == -1) == is_far).item<bool>());
      EXPECT(worst_error(band.closest_points,
                         where(unsqueeze(is_far, -1), points, found.closest_points)) == 0);
      EXPECT(worst_error(grad(sum(band.distances), {moving})[0],
                         where(unsqueeze(is_far, -1), 0, slopes)) == 0);
    }
  });
}

TEST_CASE("the sign of a distance survives holes, flips, thin walls and sharp tips",
          "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor points = 3 * uniform(ShardSpec(mesh, {2000, 3}, {Shard(0)})) - 1.5;
    TriangleSoup torus;
    torus.add_sheet(64, 32, [](double u, double v) {
      const double turn = 2 * std::numbers::pi;
      const double reach = 1 + 0.4 * std::cos(turn * v);
      return Xyz{reach * std::cos(turn * u), reach * std::sin(turn * u), 0.4 * std::sin(turn * v)};
    });
    const ShardTensor expected =
        hypot(norm(slice(points, 1, 0, 2), 1) - 1, select(points, 1, 2)) - 0.4;
    EXPECT(worst_error(torus.from(points).distances, expected) < 0.005);
    for (auto corner = torus.vertices.begin(); corner < torus.vertices.begin() + 9000; corner += 9)
      std::swap_ranges(corner, corner + 3, corner + 3);
    for (int64_t face = 4000; face > 0; face -= 97)
      torus.vertices.erase(torus.vertices.begin() + 9 * face,
                           torus.vertices.begin() + 9 * face + 9);
    EXPECT(
        all((torus.from(points).distances * expected > 0) | (abs(expected) < 0.01)).item<bool>());

    // Every other box is a cavity in the one around it.
    TriangleSoup shells;
    const ShardTensor near = points / max(abs(points), 1, {.keepdims = true}) *
                             (1 + 0.006 * uniform(ShardSpec(mesh, {2000, 1}, {Shard(0)})));
    ShardTensor signs = full(expected.spec(), 1.0);
    for (int shell = 1; shell <= 4; ++shell) {
      const double half = 1 + 0.001 * shell;
      const double turned = shell % 2 == 0 ? half : -half;
      shells.add_box({turned, turned, turned}, 3 + shell);
      signs = signs * sign(distance_to_box(near, {half, half, half}));
    }
    EXPECT(all(sign(shells.from(near).distances) == signs).item<bool>());

    // Beyond a sharp tip, the normal of a nearest triangle may point away from the point.
    TriangleSoup spike;
    const std::array<Xyz, 3> base = {{{0.01, 0, -9}, {0, 0.01, -9}, {-0.01, -0.01, -9}}};
    spike.add(base[2], base[1], base[0]);
    for (int side = 0; side < 3; ++side) spike.add(base[side], base[(side + 1) % 3], {0, 0, -1.6});
    EXPECT(min(spike.from(points).distances).item<double>() > 0);
  });
}

TEST_CASE("the gradient on a surface points outward for bodies that are turned differently",
          "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    TriangleSoup bodies;
    bodies.add_box({-1, -1, -1}, 1);
    for (size_t x = 0; x < bodies.vertices.size(); x += 3) bodies.vertices[x] += 8;
    bodies.add_box({2, 2, 2}, 1);
    const ShardTensor points =
        sharded({2, 0.25, 0.5, 9, 0.25, 0.5}, ShardSpec(mesh, {2, 3}, {Shard(0)}))
            .set_requires_grad();
    EXPECT_EQ(values_in(grad(sum(bodies.from(points).distances), {points})[0]), {1, 0, 0, 1, 0, 0});
  });
}

// Returns the distance to a triangle, by narrowing down two nested convex searches.
double distance_by_search(const double* corners, const double* point) {
  const auto least = [](const auto& fn) {
    double low = 0;
    double high = 1;
    for (int round = 0; round < 36; ++round) {
      const double middle = (low + high) / 2;
      const double step = (high - low) / 64;
      fn(middle - step) < fn(middle + step) ? high = middle + step : low = middle - step;
    }
    return fn(low);
  };
  return std::sqrt(least([&](double u) {
    return least([&](double v) {
      double squared = 0;
      for (int d = 0; d < 3; ++d) {
        const double gap =
            u * corners[d] + (1 - u) * (v * corners[3 + d] + (1 - v) * corners[6 + d]) - point[d];
        squared += gap * gap;
      }
      return squared;
    });
  }));
}

TEST_CASE("distances to random triangles match brute force on any layout", "[ranks][devices]") {
  constexpr int64_t kFaces = 40;
  constexpr int64_t kPoints = 30;
  Random random(5);
  Values corners;
  Values places;
  for (int64_t at = 0; at < 9 * kFaces; ++at)
    corners.push_back(at % 9 < 3 ? random.between(-99, 99)
                                 : corners[at - 3] + random.between(-40, 40));
  for (int64_t at = 0; at < 3 * kPoints; ++at) places.push_back(random.between(-99, 99));
  Values expected(kPoints, HUGE_VAL);
  Values expected_faces(kPoints);
  for (int64_t point = 0; point < kPoints; ++point) {
    for (int64_t face = 0; face < kFaces; ++face) {
      const double distance = distance_by_search(&corners[9 * face], &places[3 * point]);
      if (distance < expected[point]) expected_faces[point] = static_cast<double>(face);
      expected[point] = std::min(expected[point], distance);
    }
  }
  on_ranks({1, 3, 4}, [&](World& world) {
    Sweep sweep(world, 22);
    sweep.repeat(12, [&] {
      const auto placed = [&](const Values& values, int64_t rows) {
        return from_function<double>(sweep.spec({rows, 3}),
                                     [&](const Shape& i) { return values[3 * i[0] + i[1]]; });
      };
      const ShardTensor vertices = placed(corners, 3 * kFaces);
      const ShardTensor faces = from_function<int32_t>(
          sweep.spec({kFaces, 3}), [](const Shape& i) { return 3 * i[0] + i[1]; });
      const SignedDistance found = signed_distance(vertices, faces, placed(places, kPoints));
      EXPECT_EQ(found.distances.shape(), {kPoints});
      if (!sweep.mesh().is_member()) return;
      EXPECT_EQ(values_in(found.faces), expected_faces);
      EXPECT(std::ranges::equal(values_in(abs(found.distances)), expected,
                                [](double a, double b) { return std::abs(a - b) < 1e-6; }));
    });
  });
}

TEST_CASE("a malformed surface fails on all ranks", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor vertices =
        sharded({0, 0, 0, 2, 0, 0, 0, 2, 0}, ShardSpec(mesh, {3, 3}, {Shard(0)}));
    const ShardTensor faces = along(mesh, {0, 1, 2}, DType::kInt32);
    const ShardTensor points = vertices + 1;
    EXPECT_ERROR(signed_distance(vertices, faces + 1, points), "signed_distance:", "face 0",
                 "vertex 3", "3 vertices");
    EXPECT_ERROR(signed_distance(vertices, faces - 2, points), "vertex -2");
    EXPECT_ERROR(signed_distance(1 / (2 - vertices), faces, points), "vertex 1", "inf");
    EXPECT_ERROR(signed_distance(vertices, faces, sqrt(2 - points)), "rank 1", "point", "nan");
    EXPECT_ERROR(signed_distance(vertices, faces % 2, points), "none of the 1 triangles");
    EXPECT_ERROR(signed_distance(vertices, slice(faces, 0, 1), points), "faces", "[2]");
    EXPECT_ERROR(signed_distance(vertices, vertices, points), "faces are float32");
    EXPECT_ERROR(signed_distance(slice(vertices, 1, 1), faces, points), "vertices", "[3, 2]");
    EXPECT_ERROR(signed_distance(vertices, faces, slice(points, 1, 1)), "points", "[3, 2]");
    EXPECT_ERROR(signed_distance(vertices, faces, points, {-1}), "max_distance is -1");

    const auto height = compile([&](const ShardTensor& x) {
      return 2 * signed_distance(vertices * 2, faces, x + 1).distances;
    });
    EXPECT_EQ(height(vertices).dtype(), DType::kFloat32);
    EXPECT_EQ(values_in(height(vertices)), {2, 2, 2});
    EXPECT_EQ(signed_distance(vertices, faces, select(points, 0, 0)).distances.item<float>(), 1);
  });
}

}  // namespace
}  // namespace shardtensor::test
