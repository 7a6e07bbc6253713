"""Both builds find the libraries that the user's paths lead to. These cases compile no source."""

import re
import shutil
from pathlib import Path

from tests.support.checkout import ROOT, run, scratch_folder
from tests.support.programs import ProgramTest

FINDER = ROOT / "tools/lib/find_library.sh"
CONFIGURE = ["cmake", "-S", ROOT, "-B", "out", "-DSHARDTENSOR_AUTO=OFF"]
MODULE = """
Name: stand-in
Description: stand-in
Version: 1
Cflags: -I{prefix}/include
Libs: -L{prefix}/lib -l{name}
"""


class LibrariesTest(ProgramTest):
    def setUp(self):
        self.folder = scratch_folder(self.addCleanup)
        self.prefix = self.folder / "site"
        for name in ("bin", "include", "lib/pkgconfig"):
            (self.prefix / name).mkdir(parents=True)

    def add_library(self, name, *link_flags):
        """Puts an empty library and its header in the prefix."""
        (self.prefix / f"include/{name}.h").touch()
        file = self.prefix / f"lib/lib{name}.so"
        flags = [f"-Wl,--no-as-needed,-soname,{file.name}", *link_flags]
        run("g++", "-shared", "-xc++", "/dev/null", "-xnone", "-o", file, *flags, cwd=self.folder)

    def check_both_builds_take_the_prefix(self, name, **env):
        run(*CONFIGURE, f"-DSHARDTENSOR_{name.upper()}=ON", cwd=self.folder, **env)
        targets = self.folder / "out/CMakeFiles"
        compiled = (targets / "shardtensor_formats.dir/flags.make").read_text()
        self.assertIn(f"{self.prefix}/include", compiled)
        linked = (targets / "shardtensor_io.dir/link.txt").read_text()
        self.assertEqual(
            re.findall(rf"\S*/lib{name}\S*", linked), [f"{self.prefix}/lib/lib{name}.so"]
        )
        report = run(FINDER, name.upper(), cwd=self.folder, **env)
        self.assertIn(f"header {self.prefix}/include/{name}.h\n", report)
        self.assertIn(f"link -L{self.prefix}/lib\n", report)

    def test_a_prefix_with_no_module_comes_before_the_distribution(self):
        self.add_library("hdf5")
        self.check_both_builds_take_the_prefix("hdf5", CMAKE_PREFIX_PATH=self.prefix)

    def test_a_module_of_the_user_comes_before_one_of_another_name(self):
        self.add_library("hdf5")
        modules = self.prefix / "lib/pkgconfig"
        (modules / "hdf5.pc").write_text(MODULE.format(prefix=self.prefix, name="hdf5"))
        self.check_both_builds_take_the_prefix("hdf5", PKG_CONFIG_PATH=modules)

    def test_a_header_without_its_library_is_passed_over(self):
        (self.prefix / "include/lz4.h").touch()
        env = {"CMAKE_PREFIX_PATH": self.prefix}
        run(*CONFIGURE, "-DSHARDTENSOR_LZ4=ON", cwd=self.folder, **env)
        flags = self.folder / "out/CMakeFiles/shardtensor_formats.dir/flags.make"
        self.assertNotIn(str(self.prefix), flags.read_text())
        self.assertNotIn(str(self.prefix), run(FINDER, "LZ4", cwd=self.folder, **env))

    def test_a_library_of_another_mpi_is_refused(self):
        self.add_library("other", "-Wl,-soname,libmpi.so.99")
        other = (self.prefix / "lib/libother.so").rename(self.prefix / "lib/libmpi.so.99")
        self.add_library("lz4", other, f"-Wl,-rpath,{other.parent}")
        refusal = {"env": {"CMAKE_PREFIX_PATH": str(self.prefix)}, "saying": ["another MPI"]}
        self.refuse(*CONFIGURE, "-DSHARDTENSOR_LZ4=ON", **refusal)
        self.refuse(FINDER, "LZ4", **refusal)

    def test_mpi_home_comes_before_other_prefixes_and_cannot_change(self):
        self.add_library("mpi")
        (self.prefix / "bin/mpicxx").symlink_to(shutil.which("false"))
        self.refuse(*CONFIGURE, "-DMPI_HOME=/absent", saying=["MPI_HOME", "bin/mpicxx"])
        home = Path(shutil.which("mpicxx")).parent.parent
        run(*CONFIGURE, f"-DMPI_HOME={home}", cwd=self.folder, CMAKE_PREFIX_PATH=self.prefix)
        self.assertNotIn(str(self.prefix), (self.folder / "out/CMakeCache.txt").read_text())
        self.refuse(*CONFIGURE, f"-DMPI_HOME={self.prefix}", saying=["MPI_HOME is now"])

    def test_options_that_cannot_hold_are_refused(self):
        self.refuse(*CONFIGURE, "-DSHARDTENSOR_NETCDF=ON", saying=["SHARDTENSOR_HDF5"])
        for name in ("HDF5", "AUTO"):
            self.refuse(*CONFIGURE, f"-DSHARDTENSOR_{name}=of", saying=[f'{name} is "of"'])

    def test_misspelt_settings_are_refused_and_can_be_corrected(self):
        self.refuse(*CONFIGURE, "-DSHARDTENSOR_FTTW=OFF", saying=["SHARDTENSOR_FTTW", "FFTW"])
        self.refuse(*CONFIGURE, "-DCMAKE_BUILD_TYPE=Relase", saying=["Relase"])
        self.succeed(*CONFIGURE, "-DCMAKE_BUILD_TYPE=Release")

    def test_the_environment_gives_an_option_its_first_value(self):
        report = self.succeed(*CONFIGURE, env={"SHARDTENSOR_LZ4": "on"})
        self.assertRegex(report, r"including SHARDTENSOR_LZ4: /\S+/liblz4\.so")
