"""The recipe for Spack 1.0 or later. docs/clusters.md says how to use it."""

from spack.package import conflicts, depends_on, variant, version
from spack_repo.builtin.build_systems.cmake import CMakePackage
from spack_repo.builtin.build_systems.cuda import CudaPackage

# Each variant is the CMake option of the same name, and needs these packages.
PARTS = {
    "blosc": ["c-blosc"],
    "bz2": ["bzip2"],
    "dlpack": ["dlpack"],
    "fftw": ["fftw precision=float,double"],
    "gloo": ["gloo"],
    "hdf5": ["hdf5@1.10:", "nlohmann-json", "zlib-api"],
    "highway": ["highway"],
    "json": ["nlohmann-json"],
    "lz4": ["lz4"],
    "lzf": ["liblzf"],
    "nanoflann": ["nanoflann"],
    "netcdf": ["netcdf-c", "nlohmann-json"],
    "npz": ["libzip", "zlib-api"],
    "onednn": ["onednn@2.6:"],
    "openblas": ["openblas~ilp64"],
    "openmp": [],
    "zarr": ["nlohmann-json", "zlib-api", "zstd"],
}


class Shardtensor(CMakePackage, CudaPackage):  # type: ignore[misc]
    """A C++20 runtime for tensors sharded over the ranks of an MPI job."""

    # This version is built from a checkout, with `spack dev-build`.
    version("main")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("cmake@3.21:", type="build")
    depends_on("pkgconfig", type="build")
    depends_on("abseil-cpp cxxstd=20")
    depends_on("mpi")
    for package in ("cuda@12:", "cudnn@9:", "nccl"):
        depends_on(package, when="+cuda")
    conflicts("cuda_arch=none", when="+cuda", msg="choose the GPUs, as in cuda_arch=80")
    conflicts("+netcdf~hdf5", msg="classic NetCDF files need the HDF5 part too")
    conflicts("%gcc@:10", msg="shardtensor needs C++20")

    for part, packages in PARTS.items():
        variant(part, default=part != "gloo", description=f"Set SHARDTENSOR_{part.upper()}")
        for package in packages:
            depends_on(package, when=f"+{part}")

    def cmake_args(self) -> list[str]:
        # Libraries that happen to be on the system must stay out of the build.
        arguments = [self.define("SHARDTENSOR_AUTO", False)]
        for part in [*PARTS, "cuda"]:
            arguments.append(self.define_from_variant(f"SHARDTENSOR_{part.upper()}", part))
        if self.spec.satisfies("+cuda"):
            archs = ",".join(self.spec.variants["cuda_arch"].value)
            arguments.append(self.define("SHARDTENSOR_CUDA_ARCHS", archs))
        return arguments
