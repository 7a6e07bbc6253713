// Times KSPCG on a DMDA, with no preconditioner, both matrix-free and assembled.

#include <petscdmda.h>
#include <petscksp.h>

#include <map>

#include "tools/bench/simulation/cg_problem.h"
#include "tools/bench/simulation/petsc_peer.h"

namespace shardtensor::tools {
namespace {

struct Grid {
  DM dm = nullptr;
  DMDALocalInfo info = {};
  // Its cells beyond the edges stay 0.
  Vec ghosted = nullptr;
};

// The ranks have slabs along the slowest dimension, as ours do.
Grid make_grid(const PoissonProblem& problem, DMBoundaryType edge) {
  Grid grid;
  const auto n = static_cast<PetscInt>(problem.side);
  check(problem.dims == 3
            ? DMDACreate3d(PETSC_COMM_WORLD, edge, edge, edge, DMDA_STENCIL_STAR, n, n, n, 1, 1,
                           PETSC_DECIDE, 1, 1, nullptr, nullptr, nullptr, &grid.dm)
            : DMDACreate2d(PETSC_COMM_WORLD, edge, edge, DMDA_STENCIL_STAR, n, n, 1, PETSC_DECIDE,
                           1, 1, nullptr, nullptr, &grid.dm));
  check(DMSetUp(grid.dm));
  check(DMDAGetLocalInfo(grid.dm, &grid.info));
  check(DMCreateLocalVector(grid.dm, &grid.ghosted));
  return grid;
}

// Calls `fn(z, y, first)` on each of this rank's rows, where `first` is its place in a global
// vector.
template <typename Fn>
void for_each_row(const DMDALocalInfo& info, Fn fn) {
  for (PetscInt z = 0; z < info.zm; ++z) {
    for (PetscInt y = 0; y < info.ym; ++y)
      fn(info.zs + z, info.ys + y, (z * info.ym + y) * info.xm);
  }
}

PetscErrorCode multiply(Mat shell, Vec x, Vec y) {
  const Grid* grid = nullptr;
  check(MatShellGetContext(shell, &grid));
  check(DMGlobalToLocal(grid->dm, x, INSERT_VALUES, grid->ghosted));
  const PetscScalar* ghosted = nullptr;
  PetscScalar* result = nullptr;
  check(VecGetArrayRead(grid->ghosted, &ghosted));
  check(VecGetArrayWrite(y, &result));
  const DMDALocalInfo info = grid->info;
  const PetscInt row = info.gxm;
  const PetscInt plane = info.gxm * info.gym;
  for_each_row(info, [&](PetscInt k, PetscInt j, PetscInt first) {
    const double* __restrict u = ghosted + (k - info.gzs) * plane + (j - info.gys) * row + 1;
    double* __restrict out = result + first;
    if (info.dim == 3) {
      for (PetscInt i = 0; i < info.xm; ++i)
        out[i] =
            6 * u[i] - u[i - 1] - u[i + 1] - u[i - row] - u[i + row] - u[i - plane] - u[i + plane];
    } else {
      for (PetscInt i = 0; i < info.xm; ++i)
        out[i] = 4 * u[i] - u[i - 1] - u[i + 1] - u[i - row] - u[i + row];
    }
  });
  check(VecRestoreArrayWrite(y, &result));
  return VecRestoreArrayRead(grid->ghosted, &ghosted);
}

Mat make_shell(Grid& grid) {
  const DMDALocalInfo& info = grid.info;
  const PetscInt own = info.xm * info.ym * info.zm;
  Mat shell = nullptr;
  check(
      MatCreateShell(PETSC_COMM_WORLD, own, own, PETSC_DETERMINE, PETSC_DETERMINE, &grid, &shell));
  check(MatShellSetOperation(shell, MATOP_MULT, reinterpret_cast<void (*)()>(multiply)));
  return shell;
}

Mat assemble(const Grid& grid) {
  const DMDALocalInfo& info = grid.info;
  Mat matrix = nullptr;
  check(DMCreateMatrix(grid.dm, &matrix));
  for_each_row(info, [&](PetscInt k, PetscInt j, PetscInt /*first*/) {
    for (PetscInt i = 0; i < info.xm; ++i) {
      const MatStencil cell = {k, j, i, 0};
      std::vector<MatStencil> columns = {cell};
      for (const MatStencil other : std::initializer_list<MatStencil>{{k, j, i - 1, 0},
                                                                      {k, j, i + 1, 0},
                                                                      {k, j - 1, i, 0},
                                                                      {k, j + 1, i, 0},
                                                                      {k - 1, j, i, 0},
                                                                      {k + 1, j, i, 0}}) {
        if (std::min({other.i, other.j, other.k}) >= 0 && other.i < info.mx && other.j < info.my &&
            other.k < info.mz)
          columns.push_back(other);
      }
      std::vector<PetscScalar> values(columns.size(), -1);
      values[0] = 2 * info.dim;
      check(MatSetValuesStencil(matrix, 1, &cell, static_cast<PetscInt>(columns.size()),
                                columns.data(), values.data(), INSERT_VALUES));
    }
  });
  check(MatAssemblyBegin(matrix, MAT_FINAL_ASSEMBLY));
  check(MatAssemblyEnd(matrix, MAT_FINAL_ASSEMBLY));
  return matrix;
}

struct Figures {
  double seconds = 0;
  double checksum = 0;
};

Figures time_solve(const PoissonProblem& problem, bool is_assembled) {
  Grid grid = make_grid(problem, is_assembled ? DM_BOUNDARY_NONE : DM_BOUNDARY_GHOSTED);
  Mat matrix = is_assembled ? assemble(grid) : make_shell(grid);
  Vec b = nullptr;
  Vec x = nullptr;
  check(DMCreateGlobalVector(grid.dm, &b));
  check(VecDuplicate(b, &x));
  PetscScalar* source = nullptr;
  check(VecGetArray(b, &source));
  for_each_row(grid.info, [&](PetscInt k, PetscInt j, PetscInt first) {
    for (PetscInt i = 0; i < grid.info.xm; ++i) source[first + i] = poisson_source(k, j, i);
  });
  check(VecRestoreArray(b, &source));

  KSP solver = nullptr;
  PC preconditioner = nullptr;
  check(KSPCreate(PETSC_COMM_WORLD, &solver));
  check(KSPSetOperators(solver, matrix, matrix));
  check(KSPSetType(solver, KSPCG));
  check(KSPGetPC(solver, &preconditioner));
  check(PCSetType(preconditioner, PCNONE));
  // With no preconditioner this is the residual's norm, and it costs no product of its own.
  check(KSPSetNormType(solver, KSP_NORM_NATURAL));
  check(KSPSetTolerances(solver, 0, 0, PETSC_DEFAULT, kPoissonIterations));
  Figures figures;
  figures.seconds =
      median_seconds([&] { check(KSPSolve(solver, b, x)); }, 5, problem.dims == 3 ? 1 : 10) /
      kPoissonIterations;
  check(VecNorm(x, NORM_2, &figures.checksum));
  for (Vec vector : {b, x, grid.ghosted}) check(VecDestroy(&vector));
  check(KSPDestroy(&solver));
  check(MatDestroy(&matrix));
  check(DMDestroy(&grid.dm));
  return figures;
}

// Our cases write the operator of one problem in several ways, so its figures are kept.
void time_case(const std::string& name) {
  static std::map<std::string, std::array<Figures, 2>> known;
  for (const PoissonProblem& problem : kPoissonProblems) {
    if (!name.starts_with(problem.name)) continue;
    if (!known.contains(problem.name))
      known[problem.name] = {time_solve(problem, false), time_solve(problem, true)};
    const auto& [matrix_free, assembled] = known[problem.name];
    print_figures(name, "matrix-free PETSc", matrix_free.seconds, matrix_free.checksum);
    print_figures(name, "assembled PETSc", assembled.seconds, assembled.checksum);
  }
}

}  // namespace
}  // namespace shardtensor::tools

int main(int argc, char** argv) {
  return shardtensor::tools::run_peer(argc, argv, shardtensor::tools::time_case);
}
