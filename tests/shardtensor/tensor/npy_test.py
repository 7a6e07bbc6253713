import numpy as np

from tests.support.programs import HOST, ProgramTest

CODES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


class NpyTest(ProgramTest):
    def check_round_trip(self, array, version=None):
        with open(self.folder / "in.npy", "wb") as file:
            np.lib.format.write_array(file, array, version=version)
        self.succeed(HOST, "copy", "in.npy", "out.npy")
        got = np.load(self.folder / "out.npy")
        self.assertEqual((got.shape, got.dtype), (array.shape, array.dtype.newbyteorder("=")))
        np.testing.assert_array_equal(got, array)

    def test_every_dtype_order_and_byte_order(self):
        values = np.arange(24).reshape(2, 3, 4)
        for code in CODES:
            for byte_order, order in ["<C", ">C", "<F", ">F"]:
                with self.subTest(code=code, byte_order=byte_order, order=order):
                    source = values * (1 + 2j) if code[0] == "c" else values
                    self.check_round_trip(source.astype(byte_order + code, order=order))

    def test_every_version_and_odd_shapes(self):
        for version in [(1, 0), (2, 0), (3, 0)]:
            for shape in [(), (0,), (5,), (3, 0, 2), (1,) * 16, (1100, 1000)]:
                with self.subTest(version=version, shape=shape):
                    array = np.arange(int(np.prod(shape)), dtype="f4").reshape(shape)
                    self.check_round_trip(array, version)

    def test_a_file_cut_anywhere_is_called_truncated(self):
        np.save(self.folder / "whole.npy", np.arange(4.0))
        whole = (self.folder / "whole.npy").read_bytes()
        for length in [0, 3, 7, 9, 40, 128, len(whole) - 1]:
            (self.folder / "cut.npy").write_bytes(whole[:length])
            self.refuse(HOST, "copy", "cut.npy", "out.npy", saying=["cut.npy", "truncated"])

    def test_other_files_are_told_apart(self):
        np.savez(self.folder / "a.npz", x=[1])
        np.save(self.folder / "text.npy", ["word"])
        np.save(self.folder / "record.npy", np.zeros(2, dtype="i4,f4"))
        np.save(self.folder / "deep.npy", np.zeros((1,) * 17))
        (self.folder / "a.csv").write_text("1,2,3\n4,5,6\n")
        for name, shape in [("huge.npy", (2**40, 2**40)), ("large.npy", (2**45,))]:
            with open(self.folder / name, "wb") as file:
                header = {"descr": "<f8", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
        for name, word in [
            ("a.npz", ".npz archive"),
            ("text.npy", "<U4"),
            ("record.npy", "structured"),
            ("deep.npy", "16 dimensions"),
            ("a.csv", "not a .npy"),
            ("huge.npy", "overflows"),
            ("large.npy", "truncated"),
            ("absent.npy", "No such file"),
            (".", "directory"),
        ]:
            with self.subTest(name=name):
                self.refuse(HOST, "copy", name, "out.npy", saying=["load_npy", name, word])

    def test_a_failed_save_keeps_the_old_file(self):
        np.save(self.folder / "big.npy", np.zeros(100000))
        (self.folder / "out.npy").write_text("precious")
        limited = ["bash", "-c", 'trap "" XFSZ; ulimit -f 8; exec "$@"', "bash"]
        self.refuse(*limited, HOST, "copy", "big.npy", "out.npy", saying=["save_npy", "out.npy"])
        self.assertEqual((self.folder / "out.npy").read_text(), "precious")
        self.assertEqual({path.name for path in self.folder.iterdir()}, {"big.npy", "out.npy"})
