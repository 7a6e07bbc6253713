#pragma once

// The examples that learn to predict a field share these functions.

#include <shardtensor/shardtensor.h>

#include <string>

namespace examples {

/// Returns a mesh with the axes "data" and "domain", from the values of --domain and --backend. A
/// `domain` of 0 means 2 if that divides the job, and else 1.
shardtensor::DeviceMesh data_domain_mesh(const shardtensor::World& world, int64_t domain,
                                         const std::string& backend);

/// Writes `fields`, which are [batch, kinds, rows, columns], to the .npy file `output`, and draws
/// the first of the batch in the PNG file `plot`. An empty path is skipped. Collective.
void save_test_fields(const shardtensor::ShardTensor& fields, const std::string& output,
                      const std::string& plot);

}  // namespace examples
