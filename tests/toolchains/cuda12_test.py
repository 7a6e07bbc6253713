"""CUDA 12 and GCC 13 build the library with its CUDA part, and without cuDNN. No GPU is needed."""

from tests.support.checkout import CACHE, QUICK_BUILD, provide, run
from tests.toolchains.builds import ToolchainTest

PREFIX = CACHE / "cuda12"
PACKAGES = """gxx_linux-64=13 cuda-version=12 cuda-nvcc cuda-cudart-dev libcublas-dev libcufft-dev
cuda-nvrtc-dev libcusolver-dev nccl libabseil mpich""".split()


class Cuda12Test(ToolchainTest):
    def test_the_cuda_part_builds_and_loads(self):
        provide("conda_install", PREFIX, *PACKAGES)
        compiler = PREFIX / "bin/x86_64-conda-linux-gnu-g++"
        env = {"CXX": compiler, "NVCC_CCBIN": compiler, "MPI_HOME": PREFIX}
        settings = [
            QUICK_BUILD,
            f"-DCMAKE_PREFIX_PATH={PREFIX}",
            f"-DCUDAToolkit_ROOT={PREFIX}",
            "-DSHARDTENSOR_AUTO=OFF",
            "-DSHARDTENSOR_CUDA=ON",
            "-DSHARDTENSOR_CUDA_ARCHS=80",
        ]
        run("cmake", "-S", "clone", "-B", "out", *settings, cwd=self.folder, **env)
        run("cmake", "--build", "out", "--parallel", 2, cwd=self.folder, **env)
        self.assertIn("release 12.", self.succeed(PREFIX / "bin/nvcc", "--version"))
        doctor = ["out/bin/shardtensor", "doctor", "--backend", "nccl"]
        result = self.launch(*doctor, env={"CUDA_VISIBLE_DEVICES": ""})
        self.assertRegex(result.stdout + result.stderr, "no NVIDIA driver|finds no GPU")
