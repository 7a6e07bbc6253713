"""Reads files from within hosts that link an HDF5 of their own."""

import os
import re
import shlex
import struct
import subprocess
from pathlib import Path

from tests.support.programs import COMMAND, IS_SANITIZED, PATIENCE, ProgramTest

BRIDGE = os.path.abspath("tests/support/libio_bridge.so")
HOST_SOURCE = os.path.abspath("tests/shardtensor/io/hdf5_host.cc")
CACHE = Path(os.environ.get("XDG_CACHE_HOME", "")) / "shardtensor"
X = "10 20 30 40 50 60 70 80"
Y = "1 2 3 4 5 6 7 8"
LISTING = '{} g{} g/y{} x{"scale_factor":10.0,"units":"m"}'
# This classic NetCDF file has only the scalar v, which is the int 42.
CLASSIC = b"CDF\1" + struct.pack(">8i4s7i", 0, 0, 0, 0, 0, 11, 1, 1, b"v", 0, 0, 0, 4, 4, 64, 42)


def output_of(*words):
    result = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, check=False)
    return result.stdout if result.returncode == 0 else ""


class Hdf5HostsTest(ProgramTest):
    def setUp(self):
        super().setUp()
        if IS_SANITIZED:
            self.skipTest("the hosts are built without sanitizers")
        (self.folder / "classic.nc").write_bytes(CLASSIC)

    def conda_prefix(self, name):
        if not (CACHE / name / "include/hdf5.h").exists():
            self.skipTest(f"tools/test could not install {name}")
        return CACHE / name

    def hdf5_2_flags(self, environment="hdf5_2"):
        prefix = self.conda_prefix(environment)
        folders = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
        # Both the system's libraries and conda's need libcurl and libcrypto. The linker must not
        # check the system's against conda's libcurl, and the later libcrypto has to be loaded.
        mixing = ["-Wl,--allow-shlib-undefined", "-Wl,--no-as-needed", "-lcrypto"]
        return [*folders, "-lhdf5", *mixing]

    def static_flags(self):
        prefix = self.conda_prefix("hdf5_static")
        needed = ["-l:libz.so.1", "-l:libsz.so.2", "-l:libcurl.so.4", "-l:libcrypto.so.3"]
        return [f"-I{prefix}/include", prefix / "lib/libhdf5.a", *needed]

    def system_flags(self):
        """The flags of the HDF5 that shardtensor itself links."""
        for module in ("hdf5-serial", "hdf5"):
            if flags := output_of("pkg-config", "--cflags", "--libs", module):
                return shlex.split(flags)
        return self.skipTest("pkg-config does not know HDF5")

    def build(self, *flags):
        self.succeed("g++", HOST_SOURCE, "-o", "host", BRIDGE, *flags)

    def host(self, steps):
        result = self.launch("./host", *steps.split())
        lines = self.check_success(result).splitlines()
        self.assertEqual(result.stderr, "")
        return [line.strip() for line in lines]

    def check_reads(self):
        self.assertEqual(
            self.host("write open_own x g/y inspect sample read_own"),
            ["22 open", X, Y, LISTING, "30 40", "22 open, last 8"],
        )
        self.assertEqual(self.host("x"), [X])

    def check_close(self):
        self.assertEqual(
            self.host("write sample close open_own sample x read_own close sample close"),
            ["30 40", "22 open", "30 40", X, "22 open, last 8", "30 40"],
        )
        self.assertEqual(self.host("netcdfs classic close classic close"), ["netcdf:", "42", "42"])
        error, values = self.host("convert_and_close x")
        self.assertIn("H5close", error)
        self.assertEqual(values, X)
        self.assertFalse((self.folder / "a.zarr").exists())

    def check_handlers(self):
        self.host("write")
        (self.folder / "damaged.h5").write_bytes((self.folder / "a.h5").read_bytes()[:900])
        for handler in ("handler", "old_handler"):
            error, *rest = self.host(f"{handler} damaged classic x err")
            self.assertIn("check that it is whole", error)
            self.assertEqual(rest, ["42", X, "1 handled"])

    def check_everything(self, *flags):
        self.build(*flags)
        for check in (self.check_reads, self.check_close, self.check_handlers):
            with self.subTest(check.__name__):
                check()

    def test_a_host_shares_our_hdf5(self):
        self.check_everything(*self.system_flags())

    def test_a_host_links_hdf5_2(self):
        self.check_everything(*self.hdf5_2_flags())

    def test_a_host_that_is_not_position_independent_links_hdf5_2(self):
        self.check_everything("-fno-pie", "-no-pie", *self.hdf5_2_flags())

    def test_a_host_that_links_libnetcdf_gets_no_second_one(self):
        self.build(*self.hdf5_2_flags("formats"), "-lnetcdf")
        # The loader may warn that conda's libcurl is not the system's.
        value, libraries = self.succeed("./host", "classic", "netcdfs").splitlines()
        self.assertEqual(value.strip(), "42")
        self.assertRegex(libraries, r"^netcdf: \S*/formats/lib/libnetcdf\S*$")

    def test_a_host_exports_a_static_hdf5(self):
        self.check_everything("-rdynamic", *self.static_flags())

    def test_a_host_keeps_a_static_hdf5_to_itself(self):
        self.build(*self.static_flags(), "-Wl,--exclude-libs,ALL")
        self.check_reads()
        self.check_handlers()
        self.assertEqual(self.host("convert_and_close x"), ["converted", X])

    def test_a_host_leaves_to_the_linker_what_it_exports_of_a_static_hdf5(self):
        self.build(*self.static_flags())
        self.check_reads()
        self.check_handlers()

    def test_half_of_another_hdf5_is_an_error_that_names_both(self):
        # HDF5 1.8 likewise has only some of the functions that we call.
        (self.folder / "half.cc").write_text('extern "C" int H5Aread() { return 0; }')
        self.build("half.cc", "-rdynamic", *self.system_flags())
        (error,) = self.host("write x")
        self.assertRegex(error, r'two HDF5 libraries clash.*libhdf5.*"\./host"')

    def test_the_latest_format_is_read_or_blamed_on_the_old_library(self):
        self.build(*self.hdf5_2_flags())
        self.assertEqual(self.host("write_latest x z"), [X, "1i 3i 5i 7i"])
        for member in ("x", "z"):
            result = self.launch(COMMAND, "convert", "a.h5", "a.npy", f"--member={member}")
            if result.returncode != 0:
                self.check_refusal(result, ["newer format than this program's HDF5 1."])

    def test_a_format_of_the_future_is_blamed_on_the_library(self):
        self.build(*self.system_flags())
        self.host("write")
        content = bytearray((self.folder / "a.h5").read_bytes())
        # The superblock's version follows the signature.
        content[8] = 9
        (self.folder / "a.h5").write_bytes(content)
        self.refuse(COMMAND, "inspect", "a.h5", saying=["newer format", "use a later HDF5"])

    def test_every_function_that_we_call_is_checked_for_a_clash(self):
        root = Path(os.path.realpath(HOST_SOURCE)).parents[3]
        source = (root / "shardtensor/io/formats/hdf5_library.cc").read_text()
        (listed,) = re.findall(r"find_clash\(\s*(H5[^)]*)\)", source)
        needed = set(re.findall(r" U (H5\w+)", output_of("nm", "-Du", BRIDGE)))
        variables = {name for name in needed if re.fullmatch(r"H5[PT]_\w+_g", name)}
        self.assertEqual(needed - variables, set(re.findall(r"\w+", listed)))
