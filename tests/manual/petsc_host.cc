// petsc_test.py builds this program around the manual's two samples for PETSc, which it checks
// against PETSc's own indices. PETSc's first error ends the job.

#include <petscdmda.h>
#include <shardtensor/mpi.h>
#include <shardtensor/shardtensor.h>

#include <cstdio>

namespace st = shardtensor;

namespace {

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s is wrong\n", what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

void check_plain_vector(const st::World& world) {
  Vec vector;
  // The ranges are uneven, and that of rank 2 is empty.
  VecCreateMPI(PETSC_COMM_WORLD, (world.rank() + 1) % 3 * 2, PETSC_DETERMINE, &vector);
  VecSet(vector, 1);
  {
#include "sample_0.inc"
  }
  PetscInt first;
  PetscInt end;
  VecGetOwnershipRange(vector, &first, &end);
  for (PetscInt index = first; index < end; ++index) {
    PetscScalar value;
    VecGetValues(vector, 1, &index, &value);
    require(value == index + 1, "a cumulative sum");
  }
  VecDestroy(&vector);
}

// `ranks` has the number of ranks along x, y and z.
void check_dmda(const st::World& world, const st::Shape& ranks) {
  constexpr int kX = 7;
  constexpr int kY = 6;
  constexpr int kZ = 5;
  const auto value_at = [](int z, int y, int x) {
    return z == kZ || y == kY ? 0.0 : (z * 53 + y * y * 31 + x % kX * 7) % 101;
  };
  DM dm;
  DMDACreate3d(PETSC_COMM_WORLD, DM_BOUNDARY_PERIODIC, DM_BOUNDARY_GHOSTED, DM_BOUNDARY_GHOSTED,
               DMDA_STENCIL_STAR, kX, kY, kZ, ranks[0], ranks[1], ranks[2], 1, 1, nullptr, nullptr,
               nullptr, &dm);
  DMSetUp(dm);
  Vec global;
  Vec local;
  DMCreateGlobalVector(dm, &global);
  DMCreateLocalVector(dm, &local);
  const auto for_each_cell = [&](Vec vector, const auto& fn) {
    DMDALocalInfo own;
    DMDAGetLocalInfo(dm, &own);
    PetscScalar*** cells;
    DMDAVecGetArray(dm, vector, &cells);
    for (int z = own.zs; z < own.zs + own.zm; ++z) {
      for (int y = own.ys; y < own.ys + own.ym; ++y) {
        for (int x = own.xs; x < own.xs + own.xm; ++x) fn(cells[z][y][x], z, y, x);
      }
    }
    DMDAVecRestoreArray(dm, vector, &cells);
  };
  for_each_cell(local, [&](double& cell, int z, int y, int x) { cell = value_at(z, y, x); });
  {
#include "sample_1.inc"
  }
  for_each_cell(global, [&](double cell, int z, int y, int x) {
    require(cell == value_at(z, y, x + 1) + value_at(z, y + 1, x) + value_at(z + 1, y, x) -
                        3 * value_at(z, y, x),
            "a stencil");
  });
  VecDestroy(&global);
  VecDestroy(&local);
  DMDestroy(&dm);
}

}  // namespace

int main(int argc, char** argv) {
  PetscInitialize(&argc, &argv, nullptr, nullptr);
  PetscPushErrorHandler(PetscMPIAbortErrorHandler, nullptr);
  {
    const st::World world = st::world_from_mpi(PETSC_COMM_WORLD);
    check_plain_vector(world);
    const int size = world.size();
    for (const st::Shape& ranks : {st::Shape{size, 1, 1}, st::Shape{1, 1, size}})
      check_dmda(world, ranks);
    if (size == 4) check_dmda(world, {2, 2, 1});
  }
  return PetscFinalize();
}
