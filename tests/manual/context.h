#pragma once

// The manual's samples use these names without declaring them. The samples are compiled but never
// linked, so the names need no definitions.

#include <mpi.h>
#include <shardtensor/io.h>
#include <shardtensor/shardtensor.h>

#include <iostream>
#include <numeric>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

namespace manual {

namespace st = shardtensor;
namespace nn = st::nn;

extern int argc;
extern char** argv;
extern MPI_Comm comm;
extern st::World world;
extern st::DeviceMesh mesh;
extern st::ShardTensor a, b, c, k, u, x, y, next;
extern st::ShardTensor id, position, velocity, destination;
extern int64_t step, row, column, x0, y0, nx, ny;
extern double alpha, dt, weight;
extern float gain;
extern double* pointer;
extern st::Tensor whole, own_rows, own_counts;

extern nn::DataParallel model;
extern nn::Adam adam;
extern st::Tensor own_x, own_y;
extern std::vector<std::pair<st::Tensor, st::Tensor>> batches;
extern std::vector<nn::Sample> graphs;

st::ShardTensor ten_steps(const st::ShardTensor& field, const st::ShardTensor& conductivity);

}  // namespace manual
