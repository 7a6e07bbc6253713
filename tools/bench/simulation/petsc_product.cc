// Times MatMult, in PETSc's usual format and in its sliced one.

#include <petscmat.h>

#include "tools/bench/simulation/petsc_peer.h"
#include "tools/bench/simulation/product_problem.h"

namespace shardtensor::tools {
namespace {

void time_mat_mult(const ProductProblem& problem, const char* peer, Mat matrix) {
  Vec x = nullptr;
  Vec y = nullptr;
  check(MatCreateVecs(matrix, &x, &y));
  PetscInt first = 0;
  PetscInt end = 0;
  check(VecGetOwnershipRange(x, &first, &end));
  PetscScalar* operand = nullptr;
  check(VecGetArray(x, &operand));
  for (PetscInt row = first; row < end; ++row) operand[row - first] = product_operand(row);
  check(VecRestoreArray(x, &operand));

  const double seconds =
      median_seconds([&] { check(MatMult(matrix, x, y)); }, 11, product_calls(problem));
  double checksum = 0;
  check(VecNorm(y, NORM_2, &checksum));
  print_figures(problem.name, peer, seconds, checksum);
  for (Vec vector : {x, y}) check(VecDestroy(&vector));
}

void time_case(const std::string& name) {
  const auto* problem = std::ranges::find(kProductProblems, name, &ProductProblem::name);
  if (problem == kProductProblems.end()) return;
  auto size = static_cast<PetscInt>(problem->rows());
  PetscInt own = PETSC_DECIDE;
  PetscInt end = 0;
  check(PetscSplitOwnership(PETSC_COMM_WORLD, &own, &size));
  check(MPI_Scan(&own, &end, 1, MPIU_INT, MPI_SUM, PETSC_COMM_WORLD));
  const ProductRows rows(*problem, end - own, own);

  Mat matrix = nullptr;
  check(MatCreateMPIAIJWithArrays(PETSC_COMM_WORLD, own, own, size, size, rows.starts.data(),
                                  rows.columns.data(), rows.values.data(), &matrix));
  time_mat_mult(*problem, "PETSc", matrix);
  check(MatConvert(matrix, MATSELL, MAT_INPLACE_MATRIX, &matrix));
  time_mat_mult(*problem, "PETSc with MATSELL", matrix);
  check(MatDestroy(&matrix));
}

}  // namespace
}  // namespace shardtensor::tools

int main(int argc, char** argv) {
  return shardtensor::tools::run_peer(argc, argv, shardtensor::tools::time_case);
}
