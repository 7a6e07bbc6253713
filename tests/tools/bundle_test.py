import os
import re
import tarfile

from tests.support.programs import ProgramTest

BUNDLE = os.path.abspath("tools/package/bundle.tar.xz")


class BundleTest(ProgramTest):
    def setUp(self):
        if not os.path.exists(BUNDLE):
            self.skipTest("this build has no CUDA part")
        super().setUp()
        with tarfile.open(BUNDLE) as archive:
            archive.extractall(self.folder / "else where")
        self.top = self.folder / "else where/shardtensor-bundle"

    def test_it_is_small_and_needs_only_the_c_and_cpp_libraries(self):
        self.assertLess(os.path.getsize(BUNDLE), 50 << 20)
        for program in (self.top / "bin").iterdir():
            listing = self.succeed("ldd", program, env={"LD_LIBRARY_PATH": str(self.top / "lib")})
            outside = set(re.findall(r"(\S+)\.so\S* => (?!.*else where)", listing))
            self.assertEqual(outside, {"libc", "libm", "libgcc_s", "libstdc++"})

    def test_its_cpu_part_passes_and_its_gpu_part_says_if_there_is_no_gpu(self):
        result = self.launch(self.top / "run", env={"CUDA_VISIBLE_DEVICES": ""})
        steps = re.findall(r"(?m)^([\w-]+) +(ok|FAILED)", result.stdout)
        cpu = [("cpu-doctor", "ok"), ("cpu-cases", "ok"), ("cpu-heat", "ok")]
        self.assertEqual(steps, [*cpu, ("gpu-doctor", "FAILED")], result.stdout)
        self.assertRegex(result.stdout, r"cases: [1-9]\d* passed, 0 failed")
        self.assertRegex(result.stdout, "cannot use cuda:0: .*(no NVIDIA driver|finds no GPU)")
        self.assertEqual(result.returncode, 1)
