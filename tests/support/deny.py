#!/usr/bin/python3
"""deny.py CALL PROGRAM [ARGS]: runs a program in which a system call fails, as in a container.

If CALL is mprotect, it fails only when it would make memory executable.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

NUMBERS = {
    "x86_64": {"memfd_create": 319, "mprotect": 10, "process_vm_readv": 310},
    "aarch64": {"memfd_create": 279, "mprotect": 226, "process_vm_readv": 270},
}
LOAD, JUMP_IF_EQUAL, JUMP_IF_SET, RETURN = 0x20, 0x15, 0x45, 0x06
THIRD_ARGUMENT, EXECUTABLE = 32, 4
FAIL, ALLOW = 0x00050000, 0x7FFF0000
SET_SECCOMP, SET_NO_NEW_PRIVILEGES, MODE_FILTER = 22, 38, 2

only_executable = [(LOAD, 0, 0, THIRD_ARGUMENT), (JUMP_IF_SET, 0, 1, EXECUTABLE)]
condition = only_executable if sys.argv[1] == "mprotect" else []
steps = [
    (LOAD, 0, 0, 0),
    (JUMP_IF_EQUAL, 0, 1 + len(condition), NUMBERS[platform.machine()][sys.argv[1]]),
    *condition,
    (RETURN, 0, 0, FAIL | errno.EPERM),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
prctl = ctypes.CDLL(None).prctl
if prctl(SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or prctl(SET_SECCOMP, MODE_FILTER, program, 0, 0):
    sys.exit("deny.py: system calls cannot be filtered here")
os.execvp(sys.argv[2], sys.argv[2:])
