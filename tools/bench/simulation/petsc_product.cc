// Times MatMult, in PETSc's usual format and in its sliced one.

#include <petscmat.h>

#include "tools/bench/simulation/petsc_peer.h"
#include "tools/bench/simulation/product_problem.h"

namespace shardtensor::tools {
namespace {

Mat assemble(const ProductRows& rows, PetscInt first, PetscInt size, MatType type) {
  const auto own = static_cast<PetscInt>(rows.starts.size() - 1);
  std::vector<PetscInt> near(own);
  std::vector<PetscInt> far(own);
  for (PetscInt row = 0; row < own; ++row) {
    for (int entry = rows.starts[row]; entry < rows.starts[row + 1]; ++entry)
      ++(rows.columns[entry] >= first && rows.columns[entry] < first + own ? near : far)[row];
  }
  Mat matrix = nullptr;
  check(MatCreate(PETSC_COMM_WORLD, &matrix));
  check(MatSetSizes(matrix, own, own, size, size));
  check(MatSetType(matrix, type));
  check(MatMPIAIJSetPreallocation(matrix, 0, near.data(), 0, far.data()));
  check(MatMPISELLSetPreallocation(matrix, 0, near.data(), 0, far.data()));
  for (PetscInt row = first; row < first + own; ++row) {
    const int* start = &rows.starts[row - first];
    check(MatSetValues(matrix, 1, &row, start[1] - *start, &rows.columns[*start],
                       &rows.values[*start], INSERT_VALUES));
  }
  check(MatAssemblyBegin(matrix, MAT_FINAL_ASSEMBLY));
  check(MatAssemblyEnd(matrix, MAT_FINAL_ASSEMBLY));
  return matrix;
}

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

  for (const auto& [peer, type] :
       {std::pair<const char*, MatType>("PETSc", MATAIJ), {"PETSc with MATSELL", MATSELL}}) {
    Mat matrix = assemble(rows, end - own, size, type);
    time_mat_mult(*problem, peer, matrix);
    check(MatDestroy(&matrix));
  }
}

}  // namespace
}  // namespace shardtensor::tools

int main(int argc, char** argv) {
  return shardtensor::tools::run_peer(argc, argv, shardtensor::tools::time_case);
}
