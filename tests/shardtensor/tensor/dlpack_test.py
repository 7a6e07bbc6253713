import ctypes
import gc
import sys

import numpy as np

from tests.support.programs import BRIDGE, IS_SANITIZED, ProgramTest

FRESH, USED = b"dltensor", b"used_dltensor"
DTYPES = "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()


def python_call(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


pointer_in = python_call("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
rename = python_call("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
capsule_of = python_call(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)


class Exported:
    def __init__(self, pointer):
        self.pointer = pointer

    def __dlpack__(self, **_):
        return capsule_of(self.pointer, FRESH, None)

    def __dlpack_device__(self):
        return (1, 0)


class DlpackTest(ProgramTest):
    def setUp(self):
        if IS_SANITIZED:
            self.skipTest("Python cannot load a sanitized library")
        super().setUp()
        self.bridge = ctypes.PyDLL(BRIDGE).save_and_transpose
        self.bridge.restype = ctypes.c_void_p
        self.bridge.argtypes = [ctypes.c_void_p, ctypes.c_char_p]

    def pass_through(self, array):
        """What shardtensor saw, and what NumPy makes of its transpose."""
        capsule = array.__dlpack__()
        path = self.folder / "seen.npy"
        exported = self.bridge(pointer_in(capsule, FRESH), bytes(path))
        self.assertIsNotNone(exported)
        rename(capsule, USED)
        return np.load(path), np.from_dlpack(Exported(exported))

    def test_numpy_arrays_go_both_ways_without_a_copy(self):
        for dtype in DTYPES:
            base = np.arange(60).astype(dtype).reshape(3, 4, 5)
            for array in (base, base.T, base[::-1, 1:, ::2], base[1, 2, 3, ...], base[:0]):
                with self.subTest(dtype=dtype, shape=array.shape):
                    seen, back = self.pass_through(array)
                    self.assertEqual((seen.dtype, back.dtype), (array.dtype, array.dtype))
                    np.testing.assert_array_equal(seen, array)
                    np.testing.assert_array_equal(back, array.T)
                    self.assertEqual(np.shares_memory(back, base), array.size > 0)

    def test_the_owner_lives_just_as_long_as_it_is_needed(self):
        array = np.arange(6.0)
        alone = sys.getrefcount(array)
        _, back = self.pass_through(array)
        self.assertEqual(sys.getrefcount(array), alone + 1)
        del back
        gc.collect()
        self.assertEqual(sys.getrefcount(array), alone)
